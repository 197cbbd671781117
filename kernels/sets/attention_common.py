"""What the list kernels and the tile kernels of attention share."""

from dataclasses import dataclass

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


@triton.jit
def is_bitmap(count: tl.tensor, hop: tl.tensor, num_nodes: tl.tensor) -> tl.tensor:
    return (count > num_nodes // 32) & (hop >= FIRST_BITMAP_HOP)


@triton.jit
def leaky(x: tl.tensor, of_positive: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """`of_positive` times the derivative of leaky_relu at `x`."""
    return tl.where(x > 0, of_positive, of_positive * slope)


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
