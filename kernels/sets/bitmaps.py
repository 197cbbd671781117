"""Reads the bitmaps of hop sets for a tile: an int64 word for each target, with a bit per node."""

from typing import TYPE_CHECKING, NamedTuple

import triton
import triton.language as tl

from hopgt.kernels.sets.common import FIRST_BITMAP_HOP, is_bitmap, is_kept, random_stream

if TYPE_CHECKING:
    from hopgt.sets import Sets


class Sizes(NamedTuple):
    rows: tl.tensor
    hops: tl.tensor
    nodes: tl.tensor
    types: tl.tensor


@triton.jit
def find_bitmaps(sets: "Sets", row: tl.tensor, hop: tl.tensor, sizes: Sizes) -> tl.tensor:
    """Each row's bitmap, or -1."""
    owner, exists = row * sizes.hops + hop, row < sizes.rows
    count, start = tl.load(sets.counts + owner, exists, 0), tl.load(sets.starts + owner, exists, 0)
    return tl.where(is_bitmap(count, hop, sizes.nodes), start, -1)


@triton.jit
def load_words(sets: "Sets", bitmap: tl.tensor, first_node: tl.tensor, sizes: Sizes) -> tl.tensor:
    """Bit 0 is `first_node`. The bits past the tile mean nothing."""
    word = bitmap * ((sizes.nodes + 63) >> 6) + (first_node >> 6)
    return tl.load(sets.bitmaps + word, bitmap >= 0, 0) >> (first_node & 63)


@triton.jit
def words_of_any_hop(
    sets: "Sets", row: tl.tensor, first_node: tl.tensor, sizes: Sizes
) -> tl.tensor:
    words = tl.full(row.shape, 0, tl.int64)
    for hop in range(FIRST_BITMAP_HOP, sizes.hops):
        words |= load_words(sets, find_bitmaps(sets, row, hop, sizes), first_node, sizes)
    return words


@triton.jit
def next_type(
    node_type: tl.tensor, first_node: tl.tensor, after: tl.tensor, sizes: Sizes, NODES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The nodes' lowest type above `after`, or `sizes.types`; and a word that marks its nodes."""
    if node_type is None:
        found, word = after + 1, tl.full([], -1 if NODES == 64 else 2**32 - 1, tl.int64)
    else:
        bit = tl.arange(0, NODES).to(tl.int64)
        types = tl.load(node_type + first_node + bit, first_node + bit < sizes.nodes, -1)
        found = tl.min(tl.where(types > after, types, sizes.types))
        word = tl.sum((types == found).to(tl.int64) << bit)
    return found, word


@triton.jit
def any_bit(words: tl.tensor) -> tl.tensor:
    return tl.max((words != 0).to(tl.int32)) > 0


@triton.jit
def of_rows(vector: tl.tensor, BY_ROWS: tl.constexpr) -> tl.tensor:
    """Spreads a value per row over a tile."""
    return vector[:, None] if BY_ROWS else vector[None, :]


@triton.jit
def bits(words: tl.tensor, BY_ROWS: tl.constexpr) -> tl.tensor:
    """bool [64 rows, 32 nodes], or else [64 nodes, 32 rows]."""
    if BY_ROWS:
        # In the matrix layout, `bit & 6` is the same for all of a thread's columns and the rest of
        # `bit` is a constant. So this is one shift, and tests against immediates.
        bit = tl.arange(0, 32)[None, :]
        marked = (words.to(tl.int32)[:, None] >> (bit & 6)) & (1 << (bit & 25))
    else:
        marked = (of_rows(words, False) >> tl.arange(0, 64)[:, None]).to(tl.int32) & 1
    return marked != 0


@triton.jit
def dropout_factors(
    seed: tl.tensor,
    row: tl.tensor,
    node: tl.tensor,
    head: tl.tensor,
    drop_below: tl.tensor,
    scale: tl.tensor,
    BY_ROWS: tl.constexpr,
) -> tl.tensor:
    factors = 1.0
    if seed is not None:
        stream = of_rows(random_stream(seed, row, head), BY_ROWS)
        factors = tl.where(is_kept(stream, of_rows(node, not BY_ROWS), drop_below), scale, 0.0)
    return factors
