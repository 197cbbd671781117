"""The backward pass of tiles.py: one launch for the gradient of q, and one for k and v.

A single launch would save a quarter of the arithmetic. But it would need either atomics, whose
order varies, or a copy of a gradient for each program.
"""

from typing import TYPE_CHECKING, Any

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
    of_rows,
    words_of_any_hop,
)
from hopgt.kernels.sets.common import FIRST_BITMAP_HOP, Score, accumulate, exp
from hopgt.kernels.sets.products import Block, load_block, row_products, weighted_sums
from hopgt.kernels.sets.tile_scores import (
    SPAN,
    TILE,
    add_score_gradients,
    in_matrix_layout,
    tile_scores,
)
from hopgt.kernels.sets.tiles import (
    condition,
    find_sides,
    find_sweep,
    split_sweeps,
    tile_operands,
    tile_options,
)

if TYPE_CHECKING:
    from hopgt.ops.sets.reduce_sets import Problem
    from hopgt.sets import Sets


def backward(problem: "Problem", score: Score, z: Tensor, softmax: Tensor, dz: Tensor) -> list[Any]:
    """The bitmaps' share of the gradients of `q`, `k`, `v`, `att` and `type_emb`."""
    q, k, v, att, type_emb, *_ = problem.inputs
    assert q is not None and k is not None and att is not None  # noqa: PT018
    heads, num_types = len(att), 1 if type_emb is None else type_emb.size(1)
    operands = *tile_operands(problem, score), softmax, dz, (z * dz).sum(-1)
    row_splits, row_grid = split_sweeps(len(q), len(k), heads, q.numel() * num_types)
    node_splits, node_grid = split_sweeps(len(k), len(q), heads, k.numel() + v.numel())
    datt = z.new_zeros((row_grid[0] + node_grid[0]) // heads, *att.shape)

    dq = z.new_zeros(row_splits, len(q), num_types, *att.shape)
    arguments: tuple[Any, ...] = row_splits, dq, None, datt, 0, True
    launch(_tiles_backward, row_grid, z.device, *operands, *arguments, **tile_options())
    dk, dv = z.new_zeros(node_splits, *k.shape), z.new_zeros(node_splits, *v.shape)
    arguments = node_splits, dk, dv, datt, row_grid[0], False
    launch(_tiles_backward, node_grid, z.device, *operands, *arguments, **tile_options())

    dq, dk, dv = (x[0] if len(x) == 1 else x.sum(0) for x in (dq, dk, dv))
    if type_emb is None:
        return [dq[:, 0], dk, dv, datt.sum(0), None]
    dtype, width = z.new_empty(type_emb.shape), dq[0].numel()
    grid = (len(dtype) * ceil_div(width, _SUMMED_CHANNELS.value),)
    launch(_sum_by_type, grid, z.device, dq, problem.labels.row_type, dtype, len(dq), width)
    return [dq.sum(1), dk, dv, datt.sum(0), dtype]


_SUMMED_ROWS = tl.constexpr(256)
_SUMMED_CHANNELS = tl.constexpr(8)


@kernel
def _sum_by_type(
    rows: tl.tensor, row_type: tl.tensor, sums: tl.tensor, num_rows: tl.int64, width: tl.int64
) -> None:
    """torch's `index_add_` is not deterministic on a GPU."""
    index, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(width, _SUMMED_CHANNELS)
    channel = index % blocks * _SUMMED_CHANNELS + tl.arange(0, _SUMMED_CHANNELS)
    total = tl.full([_SUMMED_ROWS, _SUMMED_CHANNELS], 0, sums.dtype.element_ty)
    for first in range(0, num_rows, _SUMMED_ROWS):
        row = first + tl.arange(0, _SUMMED_ROWS).to(tl.int64)
        chosen = tl.load(row_type + row, row < num_rows, -1) == index // blocks
        inside = chosen[:, None] & (channel < width)[None, :]
        total += tl.load(rows + row[:, None] * width + channel[None, :], inside, 0)
    tl.store(sums + index // blocks * width + channel, tl.sum(total, 0), channel < width)


@triton.jit
def _add_to_dv(weights: tl.tensor, dresults: Block, dv: Block, tile: tl.constexpr) -> None:
    weights = in_matrix_layout(weights)  # Or Triton computes them again for each product's layout.
    for first in tl.range(0, tile.value_width, tile.value_channels, disable_licm=True):
        channel = first + tl.arange(0, tile.value_channels)[None, :]
        sums = weighted_sums(weights, load_block(dresults, channel, weights.dtype, tile), tile)
        inside = dv.exists[:, None] & (channel < tile.value_width)
        accumulate(dv.first[:, None] + channel, sums, inside)


@kernel
def _tiles_backward(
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
    softmax: tl.tensor,
    dz: tl.tensor,
    z_dot_dz: tl.tensor,
    splits: tl.int64,
    dside: tl.tensor,
    dv: tl.tensor,
    datt: tl.tensor,
    first_program: tl.int64,
    BY_ROWS: tl.constexpr,
) -> None:
    """A program owns 64 rows, with `dside` for dq, or else 64 nodes, with it for dk."""
    real: tl.constexpr = q_panels.dtype.element_ty
    ROWS: tl.constexpr = TILE if BY_ROWS else SPAN
    NODES: tl.constexpr = SPAN if BY_ROWS else TILE
    slope, scale = tl.full([], negative_slope, real), tl.full([], kept_scale, real)
    sizes = Sizes(num_rows, num_hops, num_nodes, num_types)
    head, split, first_own = find_sweep(splits, tile)
    att += head * tile.width
    datt += (first_program + tl.program_id(0).to(tl.int64)) * tile.width

    steps = tl.cdiv(tl.cdiv(num_nodes if BY_ROWS else num_rows, SPAN) - split, splits)
    for step in tl.range(steps, disable_licm=True):
        first_other = (split + step * splits) * SPAN
        first_row = first_own if BY_ROWS else first_other
        first_node = first_other if BY_ROWS else first_own
        row, node = first_row + tl.arange(0, ROWS), first_node + tl.arange(0, NODES)
        values = Block(v + node * v_stride + head * tile.value_width, node < num_nodes)
        in_any_hop = words_of_any_hop(sets, row, first_node, sizes)
        kind, of_kind = next_type(node_type, first_node, tl.full([], -1, tl.int64), sizes, NODES)
        while condition(kind < num_types, disable_licm=True):
            present = in_any_hop & of_kind
            if any_bit(present):
                own, other, tame = find_sides(
                    q_panels, k_panels, kind, head, first_row, first_node, sizes, tile, BY_ROWS
                )
                if BY_ROWS:
                    own_row, exists = (split * num_rows + row) * num_types + kind, row < num_rows
                else:
                    own_row, exists = split * num_nodes + node, node < num_nodes
                own_row = own_row * tile.heads + head
                # Hop by hop, the score of each member is replaced by its weight, then its gradient.
                pairs = tile_scores(own, other, tame, att, slope, score, tile, BY_ROWS)
                for hop in tl.range(FIRST_BITMAP_HOP, num_hops, disable_licm=True):
                    # What depends on `present` is computed once for a row, and handed to the
                    # threads. Otherwise, by nodes, each would repeat it for its eight rows.
                    words = load_words(sets, find_bitmaps(sets, row, hop, sizes), first_node, sizes)
                    words &= of_kind if BY_ROWS else present
                    if any_bit(words):
                        place, live = (row * num_hops + hop) * tile.heads + head, words != 0
                        dresults = Block(dz + place * tile.value_width, row < num_rows)
                        highest = of_rows(tl.load(softmax + 2 * place, live, 0), BY_ROWS)
                        share = of_rows(1 / tl.load(softmax + 2 * place + 1, live, 1), BY_ROWS)
                        member, weights = bits(words, BY_ROWS), exp(pairs - highest) * share
                        pairs = tl.where(member, weights, pairs)
                        dropout = dropout_factors(
                            seed, tl.where(live, row, 0), node, head, drop_below, scale, BY_ROWS
                        )
                        if BY_ROWS:
                            dweights = row_products(dresults, values, real, tile)
                        else:
                            dvalues = Block(dv + own_row * tile.value_width, exists)
                            marked = tl.where(member, pairs * dropout, -1.0)
                            _add_to_dv(marked, dresults, dvalues, tile)
                            dweights = row_products(values, dresults, real, tile)
                        mean = of_rows(tl.load(z_dot_dz + place, live, 0), BY_ROWS)
                        # Where one member has all the weight, the difference is only rounding.
                        dscores = tl.where(pairs == 1, 0.0, pairs) * (dweights * dropout - mean)
                        pairs = tl.where(member, dscores, pairs)
                pairs = tl.where(bits(present, BY_ROWS), pairs, 0.0)
                dside_rows = dside + own_row * tile.width
                add_score_gradients(
                    pairs,
                    tame,
                    own,
                    other,
                    att,
                    slope,
                    dside_rows,
                    exists,
                    datt,
                    score,
                    tile,
                    BY_ROWS,
                )
            kind, of_kind = next_type(node_type, first_node, kind, sizes, NODES)
