"""A table that lists the time steps of all sequences of a [b, d, L] tensor, in scan order.

Kernels read it a chunk of steps at a time, so they need not handle rows, `cu_seqlens` or `reverse`,
and short sequences share a program. A tile is [channels, steps].
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hopgt.kernels.launch import ceil_div, kernel, launch
from hopgt.ops.scans.packing import STEP_BLOCK, STEP_FIELDS

BLOCK, FIELDS = map(tl.constexpr, (STEP_BLOCK, STEP_FIELDS))


class Strided(NamedTuple):
    """A tensor of up to three dimensions."""

    pointer: tl.tensor
    stride0: int
    stride1: int
    stride2: int


class Step(NamedTuple):
    """A row of the table of steps. Padding is sequences of one step, numbered -1."""

    row: tl.tensor
    time: tl.tensor
    sequence: tl.tensor
    before: tl.tensor  # How many steps of the sequence come earlier,
    after: tl.tensor  # and later.


def strided(x: Tensor | None) -> Strided | None:
    return None if x is None else Strided(x, *(*x.stride(), 0, 0)[:3])


def build_steps(x: Tensor, cu_seqlens: Tensor | None, reverse: bool) -> Tensor:
    batch, _, length = x.shape
    blocks = ceil_div(batch * length, BLOCK.value)
    step_table = x.new_empty(blocks * BLOCK.value, FIELDS.value, dtype=torch.int64)
    sequences = batch if cu_seqlens is None else len(cu_seqlens) - 1
    sizes = batch * length, length, sequences
    launch(_build, (blocks,), x.device, step_table, cu_seqlens, *sizes, reverse)
    return step_table


@kernel
def _build(
    step_table: tl.tensor,
    cu_seqlens: tl.tensor,
    steps: tl.int64,
    length: tl.int64,
    sequences: tl.int64,
    REVERSE: tl.constexpr,
) -> None:
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    store_step(
        step_table, position, describe(position, cu_seqlens, steps, length, sequences, REVERSE)
    )


@triton.jit
def describe(
    position: tl.tensor,
    cu_seqlens: tl.tensor,
    steps: tl.tensor,
    length: tl.tensor,
    sequences: tl.tensor,
    REVERSE: tl.constexpr,
) -> Step:
    real = position < steps
    token = tl.where(real, steps - 1 - position if REVERSE else position, 0)
    row = token // length
    time = token - row * length
    if cu_seqlens is None:
        sequence, lower, higher = row, time, length - 1 - time
    else:
        sequence, candidates = tl.full([BLOCK], 0, tl.int64), sequences
        while candidates > 1:
            middle = sequence + candidates // 2
            sequence = tl.where(tl.load(cu_seqlens + middle) <= time, middle, sequence)
            candidates = candidates - candidates // 2
        lower = time - tl.load(cu_seqlens + sequence)
        higher = tl.load(cu_seqlens + sequence + 1) - 1 - time
    before, after = higher if REVERSE else lower, lower if REVERSE else higher
    return Step(
        row, time, tl.where(real, sequence, -1), tl.where(real, before, 0), tl.where(real, after, 0)
    )


@triton.jit
def store_step(step_table: tl.tensor, position: tl.tensor, step: Step) -> None:
    for field in tl.static_range(FIELDS):
        tl.store(step_table + position * FIELDS + field, step[field])


@triton.jit
def find_step(step_table: tl.tensor, position: tl.tensor) -> Step:
    entry = step_table + position * FIELDS
    return Step(
        tl.load(entry),
        tl.load(entry + 1),
        tl.load(entry + 2),
        tl.load(entry + 3),
        tl.load(entry + 4),
    )


@triton.jit
def locate(x: Strided, steps: Step, channel: tl.tensor) -> tl.tensor:
    """The pointers of a tile of a [b, d, L]. `channel` is int64."""
    # The hint lays the threads along time, unless channels are adjacent. It allows no wider
    # access, since nothing is known of the offsets' alignment.
    of_step = tl.max_contiguous(steps.row * x.stride0 + steps.time * x.stride2, [1, 2])
    return x.pointer + of_step + channel * x.stride1


@triton.jit
def only_if(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """`mask & condition`, which the interpreter gets wrong for a scalar condition."""
    return mask & (tl.full(mask.shape, 0, tl.int32) < tl.where(condition, 1, 0))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def silu_slope(x: tl.tensor, sigmoid_x: tl.tensor) -> tl.tensor:
    return sigmoid_x * (1 + x * (1 - sigmoid_x))
