"""Attention over the sets that are bitmaps, in tiles of 64 targets × 32 nodes, for one head.

A pair belongs to one hop, so a tile's scores are computed once for all hops. A tile with several
node types is computed once per type. A sweep takes 64 targets over all nodes, and may be split
between programs. A program keeps its running sums in its own slots of scratch memory, so registers
limit neither the hops nor the widths. Loops set `disable_licm` because hoisted addresses would
spill.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hopgt.kernels.launch import ceil_div, kernel, launch
from hopgt.kernels.sets.bitmaps import (
    Sizes,
    any_bit,
    bits,
    dropout_factors,
    find_bitmaps,
    load_words,
    next_type,
    words_of_any_hop,
)
from hopgt.kernels.sets.common import (
    FIRST_BITMAP_HOP,
    NO_SCORE,
    Score,
    Shape,
    exp,
    softmax_shift,
)
from hopgt.kernels.sets.products import Block, load_block, weighted_sums
from hopgt.kernels.sets.tile_scores import (
    SPAN,
    TILE,
    find_panel,
    is_tame,
    pack,
    tile_scores,
)

if TYPE_CHECKING:
    from hopgt.ops.sets.reduce_sets import Problem
    from hopgt.sets import Sets

PROGRAMS = 1024  # Sweeps are split until there are this many: about four waves on an H100,
SCRATCH_FLOATS = 2**23  # or until their slots outgrow its L2 cache.

# In Triton 3.6's interpreter, a `tl.condition` is always true.
condition = (lambda holds, **_: holds) if triton.knobs.runtime.interpret else tl.condition


@dataclass(frozen=True)
class _Tile(Shape):
    value_channels: int
    precision: str


def tile_operands(problem: "Problem", score: Score) -> tuple[Any, ...]:
    (q, k, v, att, type_emb, *_), sets, labels, settings = problem
    assert q is not None and k is not None and att is not None  # noqa: PT018
    q_panels = pack(q, att, settings.negative_slope, type_emb, labels.row_type)
    k_panels = pack(k, att, settings.negative_slope, None, None)
    # One TF32 product is finer than a bfloat16 result. Three are as fine as float32.
    # Before Hopper the single product makes forward spill.
    single = v.dtype == torch.bfloat16 and _on_hopper()
    precision = "ieee" if v.dtype == torch.float64 else "tf32" if single else "tf32x3"
    value_channels = 32 if v.size(2) > 16 and _on_hopper() else 16
    tile = _Tile(len(att), att.size(1), v.size(2), value_channels, precision)
    sizes = *sets.counts.shape, len(k), len(q_panels)
    tensors = q_panels, k_panels, v, v.stride(0), att, sets, labels.node_type, labels.seed
    return *tensors, *sizes, *settings[2:], score, tile


def tile_options() -> dict[str, int]:
    # One stage: a load that ran ahead of its iteration could overtake a store to the same slot.
    return {"num_warps": 4 if _on_hopper() else 8, "num_stages": 1}


def _on_hopper() -> bool:
    """Hopper multiplies from shared memory. Other GPUs use registers, so threads get less work."""
    interpreted = triton.knobs.runtime.interpret
    return interpreted or triton.runtime.driver.active.get_current_target().arch == 90


def split_sweeps(own: int, other: int, heads: int, floats_per_split: int) -> tuple[int, tuple[int]]:
    """Into how many programs a sweep is split, and the grid."""
    sweeps, steps = ceil_div(own, TILE.value) * heads, ceil_div(other, SPAN.value)
    most = max(min(PROGRAMS // sweeps, SCRATCH_FLOATS // max(floats_per_split, 1)), 1)
    splits = ceil_div(steps, ceil_div(steps, most))
    return splits, (sweeps * splits,)


def forward(problem: "Problem", score: Score, statistics: Tensor) -> tuple[Tensor, int, Any]:
    """Gives the runs, their spacing and their slots, for `lists.merge`."""
    (nodes, heads, width), bitmaps = problem.inputs.v.shape, len(problem.sets.bitmaps)
    splits, grid = split_sweeps(len(statistics), nodes, heads, bitmaps * heads * width)
    runs, count = problem.sets.counts.new_empty(bitmaps, 2), bitmaps * splits
    slots = statistics.new_empty(count, heads, width), statistics.new_zeros(count, heads, 2)
    arguments = *tile_operands(problem, score), splits, runs, *slots
    launch(_tiles_forward, grid, runs.device, *arguments, **tile_options())
    return runs, splits, slots


@triton.jit
def find_sweep(splits: tl.tensor, tile: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's head, its split, and the first of the 64 that it owns."""
    program = tl.program_id(0).to(tl.int64)
    of_head = program // tile.heads
    return program % tile.heads, of_head % splits, of_head // splits * TILE


@triton.jit
def find_sides(
    q_panels: tl.tensor,
    k_panels: tl.tensor,
    kind: tl.tensor,
    head: tl.tensor,
    first_row: tl.tensor,
    first_node: tl.tensor,
    sizes: Sizes,
    tile: tl.constexpr,
    BY_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first arguments of `tile_scores`."""
    q_index = (kind * tile.heads + head) * tl.cdiv(sizes.rows, TILE) + first_row // TILE
    q = find_panel(q_panels, q_index, tile.width)
    k = find_panel(k_panels, head * tl.cdiv(sizes.nodes, TILE) + first_node // TILE, tile.width)
    half = (first_node if BY_ROWS else first_row) // SPAN % 2
    own = (q if BY_ROWS else k) + tl.arange(0, TILE)
    other = (k if BY_ROWS else q) + half * SPAN + tl.arange(0, SPAN)
    return own, other, is_tame(q, k, tile.width)


@triton.jit
def _add_to_slots(
    scores: tl.tensor,
    words: tl.tensor,
    dropout: tl.tensor,
    values: Block,
    statistics: tl.tensor,
    sums: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """A step of the online softmax. The last two tensors point into each row's slot."""
    live, member = words != 0, bits(words, True)
    total = tl.load(statistics + 1, live, 0)
    before = tl.where(total == 0, NO_SCORE, tl.load(statistics, live, 0))
    masked = tl.where(member, scores, NO_SCORE)
    highest = tl.maximum(before, tl.max(masked, 1))
    shift = softmax_shift(highest)
    decay, weights = exp(before - shift), exp(masked - shift[:, None])
    new_total = total * decay + tl.sum(weights, 1)
    weights = tl.where(member, weights * dropout, -1.0)
    for first in tl.range(0, tile.value_width, tile.value_channels, disable_licm=True):
        channel = first + tl.arange(0, tile.value_channels)[None, :]
        added = weighted_sums(weights, load_block(values, channel, scores.dtype, tile), tile)
        inside = live[:, None] & (channel < tile.value_width)
        earlier = tl.load(sums[:, None] + channel, inside & (total != 0)[:, None], 0)
        tl.store(sums[:, None] + channel, earlier * decay[:, None] + added, inside)
    tl.debug_barrier()  # Several threads read a row's statistics, and one writes them.
    tl.store(statistics, highest, live)
    tl.store(statistics + 1, new_total, live)
    tl.debug_barrier()  # The next tile reads what this one wrote.


@kernel
def _tiles_forward(
    q_panels: tl.tensor,
    k_panels: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    att: tl.tensor,
    sets: "Sets",
    node_type: tl.tensor,
    seed: tl.tensor,
    num_rows: tl.int64,
    num_hops: tl.int64,
    num_nodes: tl.int64,
    num_types: tl.int64,
    negative_slope: tl.float64,
    drop_below: tl.int64,
    kept_scale: tl.float64,
    score: Score,
    tile: tl.constexpr,
    splits: tl.int64,
    runs: tl.tensor,
    slot_values: tl.tensor,
    slot_statistics: tl.tensor,
) -> None:
    real: tl.constexpr = q_panels.dtype.element_ty
    slope, scale = tl.full([], negative_slope, real), tl.full([], kept_scale, real)
    sizes = Sizes(num_rows, num_hops, num_nodes, num_types)
    head, split, first_row = find_sweep(splits, tile)
    row = first_row + tl.arange(0, TILE)
    att += head * tile.width
    if (head == 0) & (split == 0):
        for hop in range(FIRST_BITMAP_HOP, num_hops):
            run = find_bitmaps(sets, row, hop, sizes)
            tl.store(runs + 2 * run, row * num_hops + hop, run >= 0)
            tl.store(runs + 2 * run + 1, splits, run >= 0)

    for step in tl.range(tl.cdiv(tl.cdiv(num_nodes, SPAN) - split, splits), disable_licm=True):
        first_node = (split + step * splits) * SPAN
        node = first_node + tl.arange(0, SPAN)
        values = Block(v + node * v_stride + head * tile.value_width, node < num_nodes)
        in_any_hop = words_of_any_hop(sets, row, first_node, sizes)
        kind, of_kind = next_type(node_type, first_node, tl.full([], -1, tl.int64), sizes, SPAN)
        while condition(kind < num_types, disable_licm=True):
            if any_bit(in_any_hop & of_kind):
                own, other, tame = find_sides(
                    q_panels, k_panels, kind, head, first_row, first_node, sizes, tile, True
                )
                scores = tile_scores(own, other, tame, att, slope, score, tile, True)
                for hop in tl.range(FIRST_BITMAP_HOP, num_hops, disable_licm=True):
                    bitmap = find_bitmaps(sets, row, hop, sizes)
                    words = load_words(sets, bitmap, first_node, sizes) & of_kind
                    if any_bit(words):
                        slot = (bitmap * splits + split) * tile.heads + head
                        statistics = slot_statistics + 2 * slot
                        sums = slot_values + slot * tile.value_width
                        dropout = dropout_factors(seed, row, node, head, drop_below, scale, True)
                        _add_to_slots(scores, words, dropout, values, statistics, sums, tile)
            kind, of_kind = next_type(node_type, first_node, kind, sizes, SPAN)
