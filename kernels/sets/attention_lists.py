"""Attention over the sets that are lists. Tiles are [lanes, channels]; a lane is (piece, head)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hopgt.kernels.launch import ceil_div, kernel, launch, power_of_2
from hopgt.kernels.sets.attention_common import (
    NO_SCORE,
    Shape,
    exp,
    is_kept,
    leaky,
    random_stream,
    softmax_shift,
)
from hopgt.kernels.sets.attention_pieces import PIECE, Pieces, find_pieces, merge_softmaxes
from hopgt.sets import Sets

if TYPE_CHECKING:
    from hopgt.ops.sets.set_attention import Inputs, Labels, Problem

# Eight floats a thread. With fewer lanes than threads, Triton loads each lane's indices straight
# into the threads that use them, not through shared memory.
# The interpreter's time goes by operations, whatever their size, so it takes more lanes.
TILE_FLOATS, MOST_LANES = (2**15, 512) if triton.knobs.runtime.interpret else (512, 32)


@dataclass(frozen=True)
class _Tile(Shape):
    lanes: int
    channels: int
    value_channels: int
    sign_words: int


def list_tile(problem: "Problem") -> tuple[_Tile, int]:
    """The tile, and its number of warps."""
    (_, heads, width), value_width = problem.inputs.q.shape, problem.inputs.v.size(2)
    channels, value_channels = power_of_2(width), power_of_2(value_width)
    widest = max(channels, value_channels)
    lanes = min(max(TILE_FLOATS // widest, 1), MOST_LANES)
    tile = _Tile(heads, width, value_width, lanes, channels, value_channels, ceil_div(channels, 32))
    return tile, min(max(widest // 256, 2), 16)


def list_grid(sets: Sets, tile: _Tile) -> tuple[Tensor, tuple[int]]:
    """An empty `runs`, and the grid."""
    runs = sets.counts.new_empty(ceil_div(len(sets.members), PIECE.value), 2)
    return runs, (ceil_div((len(runs) + sets.counts.numel()) * tile.heads, tile.lanes),)


def list_operands(problem: "Problem", runs: Tensor) -> tuple[Any, ...]:
    inputs, sets, labels, settings = problem
    strides = tuple(x.stride(0) for x in inputs[:3])
    num_types = 1 if inputs.type_emb is None else inputs.type_emb.size(1)
    sizes = *sets.counts.shape, len(inputs.k), len(runs), num_types
    return inputs, strides, sets, labels, runs, *sizes, *settings


def forward(problem: "Problem", z: Tensor, softmax: Tensor) -> None:
    """Writes zeros for the bitmaps."""
    tile, warps = list_tile(problem)
    runs, grid = list_grid(problem.sets, tile)
    slots = z.new_empty(len(runs), *z.shape[2:]), z.new_empty(len(runs), tile.heads, 2)
    arguments = *list_operands(problem, runs), z, softmax, *slots, tile
    launch(_lists_forward, grid, z.device, *arguments, num_warps=warps)
    merge_softmaxes(runs, 1, *slots, z, softmax)


@triton.jit
def load_rows(
    first: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    """[lanes, CHANNELS], at least float32, and zero outside the live rows."""
    channel = tl.arange(0, CHANNELS)[None, :]
    rows = tl.load(first[:, None] + channel, live[:, None] & (channel < WIDTH), 0)
    return rows if rows.dtype == tl.float64 else rows.to(tl.float32)


@triton.jit
def store_rows(first: tl.tensor, rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    channel = tl.arange(0, rows.shape[1])[None, :]
    tl.store(first[:, None] + channel, rows, live[:, None] & (channel < WIDTH))


@triton.jit
def load_head(
    tensor: tl.tensor, offset: tl.tensor, head: tl.tensor, live: tl.tensor, tile: tl.constexpr
) -> tl.tensor:
    return load_rows(tensor + offset + head * tile.width, live, tile.width, tile.channels)


class _Row(NamedTuple):
    """What stays the same along a piece."""

    q: tl.tensor
    att: tl.tensor
    first_type_pair: tl.tensor
    is_direct: tl.tensor
    first_edge: tl.tensor
    stream: tl.tensor


@triton.jit
def load_row(
    inputs: "Inputs",
    strides: "tuple[tl.tensor, ...]",
    sets: "Sets",
    labels: "Labels",
    pieces: Pieces,
    num_hops: tl.tensor,
    num_types: tl.tensor,
    tile: tl.constexpr,
) -> _Row:
    row, live = pieces.owner // num_hops, pieces.size > 0
    is_direct = live & (pieces.owner - row * num_hops == tl.minimum(num_hops - 1, 1))
    first_type_pair, first_edge, stream = row, row, row  # Each is unused unless set below.
    if labels.row_type is not None:
        first_type_pair = tl.load(labels.row_type + row, live, 0) * num_types
    if labels.edge_starts is not None:
        skipped = pieces.begin - tl.load(sets.starts + pieces.owner, is_direct, 0)
        first_edge = tl.load(labels.edge_starts + row, is_direct, 0) + skipped
    if labels.seed is not None:
        stream = random_stream(labels.seed, row, pieces.head)
    q = load_head(inputs.q, row * strides[0], pieces.head, live, tile)
    att = load_head(inputs.att, 0, pieces.head, live, tile)
    return _Row(q, att, first_type_pair, is_direct, first_edge, stream)


class _Entry(NamedTuple):
    member: tl.tensor
    type_pair: tl.tensor
    edge_row: tl.tensor
    x: tl.tensor  # q + k + e
    score: tl.tensor
    v: tl.tensor
    scale: tl.tensor  # of dropout


@triton.jit
def load_entry(
    inputs: "Inputs",
    strides: "tuple[tl.tensor, ...]",
    sets: "Sets",
    labels: "Labels",
    pieces: Pieces,
    row: _Row,
    step: tl.tensor,
    slope: tl.tensor,
    drop_below: tl.tensor,
    kept_scale: tl.tensor,
    tile: tl.constexpr,
) -> _Entry:
    live, head = step < pieces.size, pieces.head
    member = tl.load(sets.members + pieces.begin + step, live, 0).to(tl.int64)
    first_value = inputs.v + member * strides[2] + head * tile.value_width
    v = load_rows(first_value, live, tile.value_width, tile.value_channels)
    x = row.q + load_head(inputs.k, member * strides[1], head, live, tile)

    identity, type_pair, edge_row = member, member, member
    if labels.edge_ids is not None:
        identity = tl.load(labels.edge_ids + row.first_edge + step, live, 0)
    if inputs.type_emb is not None:
        type_pair = row.first_type_pair + tl.load(labels.node_type + member, live, 0)
        e = load_head(inputs.type_emb, type_pair * (tile.heads * tile.width), head, live, tile)
    if inputs.edge_emb is not None:
        has_edge, edge_row = live & row.is_direct, identity
        if labels.edge_type is not None:
            edge_row = tl.load(labels.edge_type + row.first_edge + step, has_edge, 0)
        edge = load_head(
            inputs.edge_emb, edge_row * (tile.heads * tile.width), head, has_edge, tile
        )
        x += edge if inputs.type_emb is None else e + edge
    elif inputs.type_emb is not None:
        x += e

    score = tl.where(live, tl.sum(row.att * leaky(x, x, slope), 1), NO_SCORE)
    scale = tl.full(score.shape, 1, score.dtype)
    if labels.seed is not None:
        scale = tl.where(is_kept(row.stream, identity, drop_below), kept_scale, 0.0)
    return _Entry(member, type_pair, edge_row, x, score, v, scale)


@kernel
def _lists_forward(
    inputs: "Inputs",
    strides: "tuple[tl.tensor, ...]",
    sets: "Sets",
    labels: "Labels",
    runs: tl.tensor,
    num_rows: tl.int64,
    num_hops: tl.int64,
    num_nodes: tl.int64,
    num_slots: tl.int64,
    num_types: tl.int64,
    negative_slope: tl.float64,
    drop_below: tl.int64,
    kept_scale: tl.float64,
    z: tl.tensor,
    softmax: tl.tensor,
    slot_values: tl.tensor,
    slot_statistics: tl.tensor,
    tile: tl.constexpr,
) -> None:
    real: tl.constexpr = z.dtype.element_ty
    slope, kept = tl.full([], negative_slope, real), tl.full([], kept_scale, real)
    pieces = find_pieces(
        sets, runs, num_rows, num_hops, num_nodes, num_slots, tile.heads, tile.lanes
    )
    row = load_row(inputs, strides, sets, labels, pieces, num_hops, num_types, tile)
    highest = tl.full([tile.lanes], NO_SCORE, real)
    total = tl.full([tile.lanes], 0, real)
    weighted = tl.full([tile.lanes, tile.value_channels], 0, real)
    for step in range(tl.max(pieces.size)):
        entry = load_entry(
            inputs, strides, sets, labels, pieces, row, step, slope, drop_below, kept, tile
        )
        before, highest = highest, tl.maximum(highest, entry.score)
        shift = softmax_shift(highest)
        decay, weight = exp(before - shift), exp(entry.score - shift)
        total = total * decay + weight
        weighted = weighted * decay[:, None] + (weight * entry.scale)[:, None] * entry.v

    place, stored = pieces.owner * tile.heads + pieces.head, pieces.to_set | pieces.to_slot
    weighted /= tl.where(pieces.to_set & (pieces.size > 0), total, 1.0)[:, None]
    store_rows(z + place * tile.value_width, weighted, pieces.to_set, tile.value_width)
    first_value = slot_values + pieces.lane * tile.value_width
    store_rows(first_value, weighted, pieces.to_slot, tile.value_width)
    pair = tl.where(pieces.to_set, softmax + 2 * place, slot_statistics + 2 * pieces.lane)
    tl.store(pair, highest, stored)
    tl.store(pair + 1, total, stored)
