"""Helpers for the kernels of Mamba-2's scan: locating a chunk, loading it, and its decays."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from hopgt.kernels.scans.packed_sequences import Strided, only_if
from hopgt.ops.scans.ssd_scan import CHUNK as _CHUNK
from hopgt.reference.ssd_scan import NO_MEMORY as _NO_MEMORY

CHUNK = tl.constexpr(_CHUNK)
NO_MEMORY = tl.constexpr(_NO_MEMORY)


@dataclass(frozen=True)
class Shape:
    """What a kernel is compiled for."""

    heads: int
    groups: int
    p: int
    n: int
    steps: int  # Of a tile: a chunk's, or fewer where all sequences are short.
    block: int  # Of p and of n.
    precision: str


class Chunk(NamedTuple):
    sequence: tl.tensor
    head: tl.tensor
    row: tl.tensor
    time: tl.tensor  # Of its first step.
    begin: tl.tensor  # These two are its sequence's.
    end: tl.tensor
    slot: tl.tensor  # Of the state before it, unless it is the first. The next holds that after it.


@triton.jit
def chunk_of(
    sequence: tl.tensor,
    head: tl.tensor,
    number: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.tensor,
) -> Chunk:
    row, begin, end = sequence, sequence * 0, length
    if cu_seqlens is not None:
        row, begin, end = begin, tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    time = begin + number * CHUNK
    return Chunk(sequence, head, row, time, begin, end, (row * length + time) // CHUNK)


@triton.jit
def find_chunk(
    cu_seqlens: tl.tensor, length: tl.tensor, sequences: tl.tensor, S: tl.constexpr
) -> Chunk:
    """Packed sequence i has its chunks from cu_seqlens[i] // CHUNK + i on, so some are empty."""
    program = tl.program_id(0).to(tl.int64)
    index = program // S.heads
    if cu_seqlens is None:
        sequence = index // ((length + CHUNK - 1) // CHUNK)
        number = index % ((length + CHUNK - 1) // CHUNK)
    else:
        sequence, candidates = index * 0, sequences
        while candidates > 1:
            middle = sequence + candidates // 2
            sequence = tl.where(
                tl.load(cu_seqlens + middle) // CHUNK + middle <= index, middle, sequence
            )
            candidates -= candidates // 2
        number = index - tl.load(cu_seqlens + sequence) // CHUNK - sequence
    return chunk_of(sequence, program % S.heads, number, cu_seqlens, length)


@triton.jit
def locate_steps(
    x: Strided, chunk: Chunk, index: tl.tensor, S: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """The pointers and the mask of each step, in a [b, L, ...] at one head or group."""
    time = chunk.time + tl.arange(0, S.steps)
    return (
        x.pointer + chunk.row * x.stride0 + index * x.stride2 + time * x.stride1,
        time < chunk.end,
    )


@triton.jit
def load_steps(x: Strided, chunk: Chunk, S: tl.constexpr) -> tl.tensor:
    pointers, mask = locate_steps(x, chunk, chunk.head, S)
    return tl.load(pointers, mask, 0)


@triton.jit
def store_steps(x: Strided, chunk: Chunk, values: tl.tensor, S: tl.constexpr) -> None:
    pointers, mask = locate_steps(x, chunk, chunk.head, S)
    tl.store(pointers, values, mask)


@triton.jit
def locate_tile(
    x: Strided,
    chunk: Chunk,
    index: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    S: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    pointers, mask = locate_steps(x, chunk, index, S)
    column = first + tl.arange(0, S.block)[None, :]
    return pointers[:, None] + column, mask[:, None] & (column < WIDTH)


@triton.jit
def load_values(
    x: Strided, chunk: Chunk, first: tl.tensor, REAL: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """[steps, block] of a [b, L, heads, p]."""
    pointers, mask = locate_tile(x, chunk, chunk.head, first, S.p, S)
    return tl.load(pointers, mask, 0).to(REAL)


@triton.jit
def load_coefficients(
    x: Strided, chunk: Chunk, first: tl.tensor, REAL: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """[steps, block] of a [b, L, groups, n]."""
    pointers, mask = locate_tile(x, chunk, chunk.head // (S.heads // S.groups), first, S.n, S)
    return tl.load(pointers, mask, 0).to(REAL)


@triton.jit
def store_tile(
    x: Strided,
    chunk: Chunk,
    first: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
    S: tl.constexpr,
) -> None:
    pointers, mask = locate_tile(x, chunk, chunk.head, first, WIDTH, S)
    tl.store(pointers, values, mask)


class Block(NamedTuple):
    """[block, block] of one head's state, with n along the rows."""

    state: tl.tensor
    channel: tl.tensor
    inside: tl.tensor


@triton.jit
def block_at(first_state: tl.tensor, first_channel: tl.tensor, S: tl.constexpr) -> Block:
    state = first_state + tl.arange(0, S.block)[:, None]
    channel = first_channel + tl.arange(0, S.block)[None, :]
    return Block(state, channel, (state < S.n) & (channel < S.p))


@triton.jit
def in_slots(
    slots: tl.tensor, slot: tl.tensor, head: tl.tensor, at: Block, S: tl.constexpr
) -> tl.tensor:
    return slots + (slot * S.heads + head) * S.n * S.p + (at.state * S.p + at.channel)


@triton.jit
def in_boundary(x: Strided, chunk: Chunk, at: Block) -> tl.tensor:
    """Of a [sequences, heads, p, n]."""
    return (
        x.pointer
        + chunk.sequence * x.stride0
        + chunk.head * x.stride1
        + at.channel.to(tl.int64) * x.stride2
        + at.state
    )


@triton.jit
def load_state(
    slots: tl.tensor,
    boundary: Strided,
    chunk: Chunk,
    at: Block,
    AFTER: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Before or after the chunk. At that end of a sequence it is `boundary`, or zero for None."""
    is_inner = chunk.time + CHUNK < chunk.end if AFTER else chunk.time > chunk.begin
    state = tl.load(
        in_slots(slots, chunk.slot + AFTER, chunk.head, at, S), only_if(at.inside, is_inner), 0
    )
    if boundary is not None:
        state += tl.load(in_boundary(boundary, chunk, at), only_if(at.inside, is_inner == 0), 0).to(
            state.dtype
        )
    return state


class Decays(NamedTuple):
    """The running sum of the logarithms is in float64, so that its differences stay exact."""

    sums: tl.tensor
    total: tl.tensor
    from_start: tl.tensor
    to_end: tl.tensor


@triton.jit
def load_decays(log_decay: Strided, chunk: Chunk, S: tl.constexpr) -> Decays:
    logs = load_steps(log_decay, chunk, S)
    wide = tl.where(logs < NO_MEMORY, NO_MEMORY, logs).to(tl.float64)
    sums, total = tl.cumsum(wide, 0), tl.sum(wide, 0)
    return Decays(sums, total, tl.exp(sums).to(logs.dtype), tl.exp(total - sums).to(logs.dtype))


@triton.jit
def decayed(matrix: tl.tensor, decays: Decays, S: tl.constexpr) -> tl.tensor:
    """Element (t, s) times the decay from step s to step t, and zero where s is later."""
    step, high = tl.arange(0, S.steps), decays.sums.to(matrix.dtype)
    low = (decays.sums - high.to(tl.float64)).to(matrix.dtype)
    gaps = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    return tl.where(step[:, None] >= step[None, :], matrix * tl.exp(gaps), 0)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.dot(left, right, total, input_precision=S.precision, out_dtype=left.dtype)


@triton.jit
def mixing_of(B: Strided, C: Strided, chunk: Chunk, decays: Decays, S: tl.constexpr) -> tl.tensor:
    """The [steps, steps] matrix that maps a chunk's inputs Δ x to its outputs."""
    real: tl.constexpr = decays.to_end.dtype
    overlaps = tl.full([S.steps, S.steps], 0, real)
    for first in range(0, S.n, S.block):
        b = load_coefficients(B, chunk, first, real, S)
        overlaps = product(load_coefficients(C, chunk, first, real, S), b.T, overlaps, S)
    return decayed(overlaps, decays, S)
