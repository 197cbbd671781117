"""The steps of all sequences of a [b, d, L] tensor, end to end, in the order of the scan.

Kernels walk it a chunk at a time, so they need not know of rows, packing or direction, and short
sequences share a program. A tile is [channels, steps].
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hopgt.kernels.launch import ceil_div, kernel, launch

_BLOCK = tl.constexpr(256)  # The steps are padded to a multiple of this, and so of every chunk.
_FIELDS = tl.constexpr(5)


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
    blocks = ceil_div(batch * length, _BLOCK.value)
    step_table = x.new_empty(blocks * _BLOCK.value, _FIELDS.value, dtype=torch.int64)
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
    position = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    real = position < steps
    token = tl.where(real, steps - 1 - position if REVERSE else position, 0)
    row = token // length
    time = token - row * length
    if cu_seqlens is None:
        sequence, lower, higher = row, time, length - 1 - time
    else:
        sequence, candidates = tl.full([_BLOCK], 0, tl.int64), sequences
        while candidates > 1:
            middle = sequence + candidates // 2
            sequence = tl.where(tl.load(cu_seqlens + middle) <= time, middle, sequence)
            candidates = candidates - candidates // 2
        lower = time - tl.load(cu_seqlens + sequence)
        higher = tl.load(cu_seqlens + sequence + 1) - 1 - time
    entry = step_table + position * _FIELDS
    tl.store(entry, row)
    tl.store(entry + 1, time)
    tl.store(entry + 2, tl.where(real, sequence, -1))
    tl.store(entry + 3, tl.where(real, higher if REVERSE else lower, 0))
    tl.store(entry + 4, tl.where(real, lower if REVERSE else higher, 0))


@triton.jit
def find_step(step_table: tl.tensor, position: tl.tensor) -> Step:
    entry = step_table + position * _FIELDS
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
    return x.pointer + (steps.row * x.stride0 + steps.time * x.stride2) + channel * x.stride1


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def silu_slope(x: tl.tensor, sigmoid_x: tl.tensor) -> tl.tensor:
    return sigmoid_x * (1 + x * (1 - sigmoid_x))
