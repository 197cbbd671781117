"""The traversal of lists: which pairs a program takes, and what it loads for each.

A group is the pairs of one set or, in backward, of one source node. A tile is [groups, steps,
heads, channels], where `steps` counts a group's pairs that are taken at once. A program is usually
one warp with one group. A long group is cut into pieces. Each piece leaves its result in a slot of
scratch memory, and a second kernel merges the slots in order.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hopgt.kernels.launch import ceil_div, power_of_2
from hopgt.kernels.sets.common import Score, Shape, State, is_kept, random_stream

if TYPE_CHECKING:
    from hopgt.ops.sets.reduce_sets import Labels, Problem
    from hopgt.reference.pairs import Inputs

PIECE = 256  # Pairs in a piece. It bounds a program's time, and each piece needs one slot.
CHUNK = 128  # Aggregation has no heads, so it treats this many channels as one.
# The interpreter's time depends on the number of operations, so it takes larger tiles.
TILE_FLOATS, MOST_STEPS = (2**17, 32) if triton.knobs.runtime.interpret else (512, 8)


@dataclass(frozen=True)
class Tile(Shape):
    """What a kernel is compiled for. None of it depends on the graph."""

    policy: str
    row_width: int  # Of `v`. Its last chunk may be short.
    features: int
    statistics: int  # In a row: two for each head, a total for each channel, or none.
    self_loops: bool
    has_hops: bool
    has_score: bool
    piece: int
    groups: int
    steps: int
    block_heads: int
    channels: int
    value_channels: int

    def blocks(self) -> int:
        return ceil_div(self.heads, self.block_heads)

    def options(self) -> dict[str, int]:
        """Left to choose its own limit on registers, the assembler may spill to stay below it."""
        warps = min(max(max(self.channels, self.value_channels) // 256, 1), 16)
        return {"num_warps": warps, "maxnreg": min(2048 // warps, 255)}


def tile_of(problem: "Problem", statistics: Tensor) -> Tile:
    inputs, settings = problem.inputs, problem.settings
    _, heads, value_width = inputs.v.shape
    row_width, width = heads * value_width, 1 if inputs.q is None else inputs.q.size(2)
    if inputs.q is None:
        heads, value_width = ceil_div(row_width, CHUNK), min(row_width, CHUNK)
    channels, value_channels = power_of_2(width), power_of_2(value_width)
    widest = max(channels, value_channels)
    # An edge's own rows take registers too.
    floats = TILE_FLOATS // (2 if inputs.edge_emb is not None or inputs.type_emb is not None else 1)
    block_heads = min(power_of_2(heads), max(floats // 2 // widest, 1))
    steps = min(max(floats // (block_heads * widest), 1), MOST_STEPS)
    groups = min(max(floats // (steps * block_heads * widest), 1), 128 if steps > 8 else 4)
    return Tile(
        heads,
        width,
        value_width,
        settings.policy,
        row_width,
        features=0 if inputs.edge_attr is None else inputs.edge_attr.size(1),
        statistics=statistics.shape[2:].numel(),
        self_loops=settings.loops >= 0,
        has_hops=problem.sets.bitmaps is not None,
        has_score=inputs.q is not None,
        piece=PIECE,
        groups=groups,
        steps=steps,
        block_heads=block_heads,
        channels=channels,
        value_channels=value_channels,
    )


class Walk(NamedTuple):
    """Groups of entries. Each entry names the other end of a pair."""

    counts: Any
    starts: Any
    others: Any
    ids: Any  # Each entry's edge. Without them, its position.
    # For bitmaps, these two replace the four above: every group has an entry for each of the other
    # side, which is live where its bit is set.
    bitmaps: Any = None
    owners: Any = None  # The set of each bitmap.


class Sizes(NamedTuple):
    groups: tl.tensor
    slots: tl.tensor
    entries: tl.tensor  # In all groups; for bitmaps, in each.
    hops: tl.tensor
    nodes: tl.tensor
    types: tl.tensor
    loops: tl.tensor


def operands(
    problem: "Problem", walk: Walk, tile: Tile, by_source: bool
) -> tuple[tuple[Any, ...], int, Tensor]:
    """The first arguments of a kernel, its number of items, and `runs`, which the kernel fills.

    `runs[slot]` is (group, its number of slots) where a group's slots begin, and else (any, 0).
    """
    inputs, sets, labels, settings = problem
    if walk.bitmaps is None:
        groups, entries = walk.counts.numel(), len(walk.others)
        slots = ceil_div(entries, tile.piece) if entries > tile.piece else 0
    else:
        sides = len(walk.bitmaps), len(inputs.v)
        (groups, entries), slots = sides[::-1] if by_source else sides, 0
    strides = tuple(0 if x is None else x.stride(0) for x in inputs[:3])
    types = 1 if inputs.type_emb is None else inputs.type_emb.size(1)
    sizes = groups, slots, entries, sets.counts.size(1), len(inputs.v), types, settings.loops
    runs = sets.counts.new_empty(max(slots, 1), 2)
    return (
        (inputs, strides, walk, labels, runs, *sizes, *settings[2:]),
        slots + groups,
        runs[:slots],
    )


class Pieces(NamedTuple):
    """Each is [groups, 1, 1, 1]."""

    item: tl.tensor
    group: tl.tensor
    begin: tl.tensor
    size: tl.tensor  # With the new self-loop, which comes last.
    has_loop: tl.tensor
    is_first: tl.tensor  # Whether it is, or begins, its group.
    to_slot: tl.tensor  # The result goes to the slot `item`,
    to_group: tl.tensor  # or is the group's.


@triton.jit
def find_pieces(
    walk: Walk, runs: tl.tensor, first: tl.tensor, sizes: Sizes, tile: tl.constexpr
) -> Pieces:
    """Needs no plan from the host. The items are the slots and then the groups. Slot i looks for
    the group that holds entry i · piece, and takes a share of it if that group is long.
    """
    item = first + tl.arange(0, tile.groups)[:, None, None, None]
    is_slot, group = item < sizes.slots, tl.maximum(item - sizes.slots, 0)
    exists = group < sizes.groups
    if walk.bitmaps is not None:
        pieces = Pieces(
            item,
            group,
            item * 0,
            tl.where(exists, sizes.entries, 0),
            is_slot,
            exists,
            is_slot,
            exists,
        )
    else:
        # Triton 3.6 cannot compile this search inside an `if`.
        found, span = item * 0, tl.where(first < sizes.slots, sizes.groups, 1)
        while span > 1:
            middle = found + span // 2
            found = tl.where(tl.load(walk.starts + middle) <= item * tile.piece, middle, found)
            span -= span // 2
        group = tl.where(is_slot, found, group)
        start = tl.load(walk.starts + group, exists, 0)
        end = start + tl.load(walk.counts + group, exists, 0)
        leader = start // tile.piece + 1  # It also takes the entries before its own.
        is_long = end > (leader + 1) * tile.piece
        to_slot, to_group = is_slot & is_long & (item >= leader), exists & ~is_slot & ~is_long
        is_first = to_group | (to_slot & (item == leader))
        begin = tl.where(is_first, start, item * tile.piece)
        end = tl.where(is_slot, tl.minimum(end, (item + 1) * tile.piece), end)
        has_loop = is_first & (group < sizes.loops)
        size = tl.where(to_slot | to_group, end - begin, 0) + has_loop
        if (first < sizes.slots) & (tl.program_id(1) == 0):
            last = (start + tl.load(walk.counts + group, is_slot, 0) - 1) // tile.piece
            tl.store(runs + 2 * item, group, is_slot)
            tl.store(runs + 2 * item + 1, tl.where(is_first, last - item + 1, 0), is_slot)
        pieces = Pieces(item, group, begin, size, has_loop, is_first, to_slot, to_group)
    return pieces


class Pairs(NamedTuple):
    """The own side has one step, and its mask says whether the piece has any entry."""

    set: tl.tensor
    set_mask: tl.tensor
    member: tl.tensor
    member_mask: tl.tensor
    edge: tl.tensor
    live: tl.tensor


@triton.jit
def find_pairs(
    walk: Walk,
    pieces: Pieces,
    done: tl.tensor,
    sizes: Sizes,
    tile: tl.constexpr,
    BY_SOURCE: tl.constexpr,
) -> Pairs:
    step = done + tl.arange(0, tile.steps)[None, :, None, None]
    live, edge, own = step < pieces.size, pieces.begin + step, pieces.group
    if walk.bitmaps is not None:
        bitmap = edge if BY_SOURCE else own
        node = own if BY_SOURCE else edge
        word = tl.load(walk.bitmaps + bitmap * ((sizes.nodes + 63) >> 6) + (node >> 6), live, 0)
        live &= (word >> (node & 63)) & 1 != 0
        other = tl.load(walk.owners + edge, live, 0) if BY_SOURCE else edge
        own = own if BY_SOURCE else tl.load(walk.owners + own, pieces.to_group, 0)
    else:
        is_given = step < pieces.size - pieces.has_loop.to(tl.int64) if tile.self_loops else live
        other = tl.load(walk.others + edge, is_given, 0).to(tl.int64)
        if walk.ids is not None:
            edge = tl.load(walk.ids + edge, is_given, 0).to(tl.int64)
        if tile.self_loops:
            live &= ~is_given | (other != own)
            other, edge = (
                tl.where(is_given, other, own),
                tl.where(is_given, edge, sizes.entries + own),
            )
    if BY_SOURCE:
        pairs = Pairs(other, live, own, pieces.size > 0, edge, live)
    else:
        pairs = Pairs(own, pieces.size > 0, other, live, edge, live)
    return pairs


@triton.jit
def heads_of(tile: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) * tile.block_heads + tl.arange(0, tile.block_heads)[None, None, :, None]


@triton.jit
def key_columns(tile: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """The offsets in a row of `q` or `k`, and their mask."""
    head, channel = heads_of(tile), tl.arange(0, tile.channels)[None, None, None, :]
    return head * tile.width + channel, (head < tile.heads) & (channel < tile.width)


@triton.jit
def value_columns(tile: tl.constexpr) -> "tuple[tl.tensor, ...]":
    channel = tl.arange(0, tile.value_channels)[None, None, None, :]
    column = heads_of(tile) * tile.value_width + channel
    return column, (column < tile.row_width) & (channel < tile.value_width)


@triton.jit
def load_rows(
    rows: tl.tensor, mask: tl.tensor, columns: "tuple[tl.tensor, ...]", REAL: tl.constexpr
) -> tl.tensor:
    return tl.load(rows + columns[0], mask & columns[1], 0).to(REAL)


@triton.jit
def store_rows(
    rows: tl.tensor, values: tl.tensor, mask: tl.tensor, columns: "tuple[tl.tensor, ...]"
) -> None:
    tl.store(rows + columns[0], values, mask & columns[1])


class Settings(NamedTuple):
    slope: tl.tensor
    drop_below: tl.tensor
    kept_scale: tl.tensor


class Member(NamedTuple):
    """All that is read for a pair. What its call lacks is a placeholder."""

    state: State
    q: tl.tensor
    key: tl.tensor
    att: tl.tensor
    v: tl.tensor  # Before `factor`.
    factor: tl.tensor  # Dropout's, or the edge's weight.
    type_row: tl.tensor
    edge_row: tl.tensor  # Negative where a pair has none.


@triton.jit
def load_member(
    inputs: "Inputs",
    strides: "tuple[tl.tensor, ...]",
    labels: "Labels",
    pairs: Pairs,
    sizes: Sizes,
    settings: Settings,
    score: Score,
    tile: tl.constexpr,
) -> Member:
    real: tl.constexpr = settings.slope.dtype
    row, live = pairs.set // sizes.hops if tile.has_hops else pairs.set, pairs.live
    v = load_rows(
        inputs.v + pairs.member * strides[2], pairs.member_mask, value_columns(tile), real
    )
    one = tl.full([tile.groups, tile.steps, tile.block_heads, 1], 1, real)
    q, key, att, level, factor, type_row, edge_row = one, one, one, one, one, row, pairs.edge
    if inputs.weight is not None:
        factor = tl.load(inputs.weight + pairs.edge, live, 0).to(real)
    if inputs.q is not None:
        columns, WIDTH = key_columns(tile), tile.heads * tile.width
        q = load_rows(inputs.q + row * strides[0], pairs.set_mask, columns, real)
        key = load_rows(inputs.k + pairs.member * strides[1], pairs.member_mask, columns, real)
        att = tl.load(inputs.att + columns[0], columns[1], 0).to(real)
        if inputs.type_emb is not None:
            type_row = tl.load(labels.row_type + row, pairs.set_mask, 0) * sizes.types
            type_row += tl.load(labels.node_type + pairs.member, pairs.member_mask, 0)
            key += load_rows(inputs.type_emb + type_row * WIDTH, live, columns, real)
        if inputs.edge_emb is not None:
            if inputs.edge_attr is not None:
                e = tl.full([tile.groups, tile.steps, tile.block_heads, tile.channels], 0, real)
                for feature in range(tile.features):
                    share = tl.load(
                        inputs.edge_attr + pairs.edge * tile.features + feature, live, 0
                    )
                    basis = tl.load(inputs.edge_emb + feature * WIDTH + columns[0], columns[1], 0)
                    e += share.to(real) * basis.to(real)
            else:
                if labels.edge_type is not None:
                    edge_row = tl.load(labels.edge_type + pairs.edge, live, -1)
                e = load_rows(
                    inputs.edge_emb + edge_row * WIDTH, live & (edge_row >= 0), columns, real
                )
            key += e
            if tile.policy == "dot":
                v += e
        level = tl.sum(score.term(q, key, att, settings.slope), 3, keep_dims=True)
        if labels.seed is not None:
            stream = random_stream(labels.seed, row, heads_of(tile))
            kept = is_kept(
                stream, pairs.member if tile.has_hops else pairs.edge, settings.drop_below
            )
            factor = tl.where(kept, settings.kept_scale, 0.0)
    return Member(State(level, one, v * factor), q, key, att, v, factor, type_row, edge_row)


@triton.jit
def store_statistics(row: tl.tensor, state: State, mask: tl.tensor, tile: tl.constexpr) -> None:
    if tile.policy == "max" or tile.policy == "min":
        store_rows(row, state.total, mask, value_columns(tile))
    elif tile.statistics:
        head = heads_of(tile)
        tl.store(row + 2 * head, state.level, mask & (head < tile.heads))
        tl.store(row + 2 * head + 1, state.total, mask & (head < tile.heads))


@triton.jit
def load_statistics(
    row: tl.tensor, count: tl.tensor, mask: tl.tensor, tile: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """The level and the total. `count` is the total of a reduction that keeps none."""
    head = heads_of(tile)
    level = tl.full([row.shape[0], row.shape[1], tile.block_heads, 1], 1, row.dtype.element_ty)
    if tile.policy == "max" or tile.policy == "min":
        total = load_rows(row, mask, value_columns(tile), level.dtype)
    elif tile.statistics:
        level = tl.load(row + 2 * head, mask & (head < tile.heads), 0)
        total = tl.load(row + 2 * head + 1, mask & (head < tile.heads), 1)
    else:
        total = level * count.to(level.dtype)
    return level, total
