"""Types and helpers shared by the kernels for lists (lists.py) and for bitmaps (tiles.py)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from hopgt import sets

FIRST_BITMAP_HOP = tl.constexpr(sets.FIRST_BITMAP_HOP)
NO_SCORE = tl.constexpr(float("-inf"))


@dataclass(frozen=True)
class Shape:
    """The sizes that a kernel is compiled for. None depends on the graph."""

    heads: int
    width: int
    value_width: int


class Score(NamedTuple):
    """A policy of the softmax. scores/dot.py shows what its functions take and give."""

    term: Any
    gradients: Any
    tile: Any
    tile_gradient: Any


class Reduction(NamedTuple):
    """A policy of the list kernels. reductions/sum.py shows what its functions take and give."""

    start: Any
    merge: Any
    fold: Any
    finish: Any
    gradients: Any


class State(NamedTuple):
    """The running result of a reduction over some members.

    For a softmax, `level` is the highest score, `total` the sum of the weights, and `value` the
    weighted sum. A single member has its score, 1 and its values.
    """

    level: tl.tensor
    total: tl.tensor
    value: tl.tensor


@triton.jit
def accumulate(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """For memory that only this program touches, so the order of the sum is fixed.

    An atomic is used because, unlike a load and a store, nothing waits for it.
    """
    tl.atomic_add(pointers, values, mask, sem="relaxed")


@triton.jit
def is_bitmap(count: tl.tensor, hop: tl.tensor, num_nodes: tl.tensor) -> tl.tensor:
    return (count > num_nodes // 32) & (hop >= FIRST_BITMAP_HOP)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Two instructions, where `tl.exp` adds three for results below 1e-38."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def softmax_shift(highest: tl.tensor) -> tl.tensor:
    """What to subtract from scores, so that those of -inf get no weight and give no NaN."""
    return tl.where(highest == NO_SCORE, 0.0, highest)


@triton.jit
def random_stream(seed_pointer: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """hopgt/reference/random.py defines the hash."""
    seed = tl.load(seed_pointer)
    of_row = _mix(seed.to(tl.uint32) ^ row.to(tl.uint32))
    return _mix(of_row + (seed >> 32).to(tl.uint32) + head.to(tl.uint32))


@triton.jit
def is_kept(stream: tl.tensor, member: tl.tensor, drop_below: tl.tensor) -> tl.tensor:
    return _mix(member.to(tl.uint32) * 0x9E3779B1 + stream) >= drop_below.to(tl.uint32)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
