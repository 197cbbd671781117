"""The forward pass over sets stored as lists, and the kernel that merges a long set's pieces."""

from typing import TYPE_CHECKING, Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hopgt.kernels.launch import ceil_div, kernel, launch
from hopgt.kernels.sets.common import Reduction, Score, State
from hopgt.kernels.sets.walk import (
    Settings,
    Sizes,
    Tile,
    Walk,
    find_pairs,
    find_pieces,
    load_member,
    load_rows,
    load_statistics,
    operands,
    store_rows,
    store_statistics,
    value_columns,
)

if TYPE_CHECKING:
    from hopgt.ops.sets.reduce_sets import Labels, Problem
    from hopgt.reference.pairs import Inputs


class Outputs(NamedTuple):
    z: Any  # For backward, or None.
    bias: Any
    bias_stride: Any  # Between sets.
    result: Any


def forward(
    problem: "Problem",
    walk: Walk,
    policies: tuple[Any, Any],
    tile: Tile,
    statistics: Tensor,
    outputs: Outputs,
) -> None:
    arguments, items, runs = operands(problem, walk, tile, by_source=False)
    slots = new_slots(statistics, len(runs), tile)
    grid = ceil_div(items, tile.groups), tile.blocks()
    rest = statistics, *outputs, *slots, *policies, tile
    launch(_lists_forward, grid, runs.device, *arguments, *rest, **tile.options())
    merge(runs, 1, slots, problem.sets.counts, policies[1], tile, statistics, outputs)


def new_slots(statistics: Tensor, count: int, tile: Tile) -> tuple[Tensor, Tensor]:
    return statistics.new_empty(count, tile.row_width), statistics.new_empty(count, tile.statistics)


def merge(
    runs: Tensor,
    spacing: int,
    slots: tuple[Tensor, Tensor],
    counts: Tensor,
    reduction: Any,
    tile: Tile,
    statistics: Tensor,
    outputs: Outputs,
) -> None:
    """The slots of `runs[i]` begin at `i · spacing`. A softmax skips those of total 0."""
    arguments = runs, spacing, *slots, counts, statistics, *outputs, reduction, tile
    launch(_merge, (len(runs), tile.blocks()), runs.device, *arguments, **tile.options())


@triton.jit
def _finish(
    state: State,
    place: tl.tensor,
    has_members: tl.tensor,
    mask: tl.tensor,
    statistics: tl.tensor,
    outputs: Outputs,
    reduction: Reduction,
    tile: tl.constexpr,
) -> None:
    z, columns = tl.where(has_members, reduction.finish(state, tile), 0), value_columns(tile)
    store_statistics(statistics + place * tile.statistics, state, mask, tile)
    if outputs.z is not None:
        store_rows(outputs.z + place * tile.row_width, z, mask, columns)
    if outputs.bias is not None:
        z += load_rows(outputs.bias + place * outputs.bias_stride, mask, columns, z.dtype)
    store_rows(outputs.result + place * tile.row_width, z, mask, columns)


@triton.jit
def _no_members(
    GROUPS: tl.constexpr, reduction: Reduction, REAL: tl.constexpr, tile: tl.constexpr
) -> State:
    zero = tl.full([GROUPS, tile.steps, tile.block_heads, 1], 0, REAL)
    values = tl.full([GROUPS, tile.steps, tile.block_heads, tile.value_channels], 0, REAL)
    return reduction.start(State(zero, zero, values), zero != 0, tile)


@kernel
def _lists_forward(
    inputs: "Inputs",
    strides: "tuple[tl.tensor, ...]",
    walk: Walk,
    labels: "Labels",
    runs: tl.tensor,
    num_groups: tl.int64,
    num_slots: tl.int64,
    num_entries: tl.int64,
    num_hops: tl.int64,
    num_nodes: tl.int64,
    num_types: tl.int64,
    num_loops: tl.int64,
    negative_slope: tl.float64,
    drop_below: tl.int64,
    kept_scale: tl.float64,
    statistics: tl.tensor,
    z: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    result: tl.tensor,
    slot_values: tl.tensor,
    slot_statistics: tl.tensor,
    score: Score,
    reduction: Reduction,
    tile: tl.constexpr,
) -> None:
    real: tl.constexpr = statistics.dtype.element_ty
    sizes = Sizes(num_groups, num_slots, num_entries, num_hops, num_nodes, num_types, num_loops)
    settings = Settings(
        tl.full([], negative_slope, real), drop_below, tl.full([], kept_scale, real)
    )
    pieces = find_pieces(walk, runs, tl.program_id(0).to(tl.int64) * tile.groups, sizes, tile)
    state = _no_members(tile.groups, reduction, real, tile)
    for done in range(0, tl.max(pieces.size), tile.steps):
        pairs = find_pairs(walk, pieces, done, sizes, tile, False)
        member = load_member(inputs, strides, labels, pairs, sizes, settings, score, tile)
        state = reduction.merge(state, reduction.start(member.state, pairs.live, tile))
    state, place = reduction.fold(state), pieces.group
    if walk.bitmaps is not None:
        place = tl.load(walk.owners + place, pieces.to_group, 0)
    outputs = Outputs(z, bias, bias_stride, result)
    _finish(state, place, pieces.size > 0, pieces.to_group, statistics, outputs, reduction, tile)
    store_statistics(slot_statistics + pieces.item * tile.statistics, state, pieces.to_slot, tile)
    store_rows(
        slot_values + pieces.item * tile.row_width, state.value, pieces.to_slot, value_columns(tile)
    )


@kernel
def _merge(
    runs: tl.tensor,
    spacing: tl.int64,
    slot_values: tl.tensor,
    slot_statistics: tl.tensor,
    counts: tl.tensor,
    statistics: tl.tensor,
    z: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    result: tl.tensor,
    reduction: Reduction,
    tile: tl.constexpr,
) -> None:
    real: tl.constexpr = statistics.dtype.element_ty
    run = tl.program_id(0).to(tl.int64)
    owner, length = tl.load(runs + 2 * run), tl.load(runs + 2 * run + 1)
    if length > 0:
        state, count = _no_members(1, reduction, real, tile), tl.load(counts + owner)
        for done in range(0, length, tile.steps):
            step = done + tl.arange(0, tile.steps)[None, :, None, None]
            slot, live = run * spacing + step, step < length
            # A sum's slots keep no total, so the first stands for all members.
            row = slot_statistics + slot * tile.statistics
            level, total = load_statistics(row, tl.where(step == 0, count, 0), live, tile)
            if tile.has_score:
                live = live & (total != 0)
            values = load_rows(slot_values + slot * tile.row_width, live, value_columns(tile), real)
            if tile.policy == "min":  # `start` negates them once more.
                values = -values
            state = reduction.merge(state, reduction.start(State(level, total, values), live, tile))
        place, outputs = (
            tl.full([1, 1, 1, 1], 0, tl.int64) + owner,
            Outputs(z, bias, bias_stride, result),
        )
        _finish(
            reduction.fold(state),
            place,
            place >= 0,
            place >= 0,
            statistics,
            outputs,
            reduction,
            tile,
        )
