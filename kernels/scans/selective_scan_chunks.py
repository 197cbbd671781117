"""Loads, stores and arithmetic that the selective scan's kernels share.

A program is one warp. It scans a span of chunks for a block of channels, one channel per thread. It
loads a chunk into one register per step, and then loops over the n states, so registers limit
neither n nor the span. Between chunks the states stay in the program's own scratch memory. With
fewer than 32 channels, the warp takes several states at once.
"""

# Tuples grow by concatenation here, since Triton cannot unpack into one.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment, var-annotated"

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import triton
import triton.language as tl

from hopgt.kernels.scans.packed_sequences import Step, Strided, find_step, locate
from hopgt.ops.scans.selective_scan import CHUNK

if TYPE_CHECKING:
    from hopgt.ops.scans.selective_scan import ScanTensors

STEPS = tl.constexpr(CHUNK["triton"])
LEVELS = tl.constexpr(CHUNK["triton"].bit_length() - 1)
LOG2_E = tl.constexpr(1.4426950408889634)
CUT = tl.constexpr(-1.0)  # The decay over a span in which a sequence starts or ends.

Rows = tuple[tl.tensor, ...]
"""A tensor for each step of a chunk."""


@dataclass(frozen=True)
class Shape:
    """What a kernel is compiled for. None of it depends on the batch or the lengths."""

    channels: int
    groups: int
    states: int
    block_channels: int
    block_states: int
    blocks_per_group: int
    padded_states: int
    constant_b: bool
    constant_c: bool
    softplus: bool


class Program(NamedTuple):
    span: tl.tensor
    block: tl.tensor
    channel: tl.tensor  # [block_channels]
    exists: tl.tensor
    first_chunk: tl.tensor
    end_chunk: tl.tensor


class Chunk(NamedTuple):
    steps: Step
    channel: tl.tensor
    inside: tl.tensor  # The mask of a tile.
    opens: tl.tensor  # A bit for each step that is its sequence's first,
    closes: tl.tensor  # or last.


class States(NamedTuple):
    """Some states of a program's channels: [block_states, block_channels]."""

    state: tl.tensor
    channel: tl.tensor
    inside: tl.tensor
    offset: tl.tensor  # In an [n, d].


@triton.jit
def find_program(chunks: tl.tensor, span_chunks: tl.tensor, S: tl.constexpr) -> Program:
    index = tl.program_id(0).to(tl.int64)
    span, block = index // (S.groups * S.blocks_per_group), index % (S.groups * S.blocks_per_group)
    in_group = block % S.blocks_per_group * S.block_channels + tl.arange(0, S.block_channels)
    channel = block // S.blocks_per_group * (S.channels // S.groups) + in_group
    end = tl.minimum((span + 1) * span_chunks, chunks)
    return Program(span, block, channel, in_group < S.channels // S.groups, span * span_chunks, end)


@triton.jit
def find_chunk(step_table: tl.tensor, index: tl.tensor, program: Program) -> Chunk:
    step = tl.arange(0, STEPS)
    steps = find_step(step_table, index * STEPS + step[None, :])
    line = find_step(step_table, index * STEPS + step)
    opens = tl.sum((line.before == 0).to(tl.int32) << step)
    closes = tl.sum((line.after == 0).to(tl.int32) << step)
    inside = program.exists[:, None] & (steps.sequence >= 0)
    # The compiler cannot know that this is zero. It would otherwise compute every tensor's offset
    # of every channel before the loop over the chunks, and spill them.
    zero = (find_step(step_table, index * STEPS).row >> 63) * 1024
    return Chunk(steps, program.channel[:, None] + zero, inside, opens, closes)


@triton.jit
def find_states(first: tl.tensor, program: Program, S: tl.constexpr) -> States:
    state, channel = (
        first + tl.arange(0, S.block_states)[:, None].to(tl.int64),
        program.channel[None, :],
    )
    inside = (state < S.states) & program.exists[None, :]
    return States(state, channel, inside, state * S.channels + channel)


@triton.jit
def load_tile(x: Strided, chunk: Chunk, REAL: tl.constexpr) -> tl.tensor:
    return tl.load(locate(x, chunk.steps, chunk.channel), chunk.inside, 0).to(REAL)


@triton.jit
def store_tile(x: Strided, chunk: Chunk, values: tl.tensor) -> None:
    tl.store(locate(x, chunk.steps, chunk.channel), values, chunk.inside)


@triton.jit
def load_column(x: Strided, program: Program, REAL: tl.constexpr) -> tl.tensor:
    """Loads the program's channels of a [d] tensor."""
    return tl.load(x.pointer + program.channel * x.stride0, program.exists, 0).to(REAL)[:, None]


@triton.jit
def load_parameter(x: Strided, at: States, REAL: tl.constexpr) -> tl.tensor:
    """Loads some states of a [d, n] tensor."""
    return tl.load(x.pointer + at.channel * x.stride0 + at.state * x.stride1, at.inside, 0).to(REAL)


@triton.jit
def locate_state(
    x: Strided, step_table: tl.tensor, position: tl.tensor, at: States
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers and the mask, in a [sequences, d, n], of the sequence at `position`."""
    sequence = find_step(step_table, position + tl.full([1, 1], 0, tl.int64)).sequence
    offset = sequence * x.stride0 + at.channel * x.stride1 + at.state * x.stride2
    return x.pointer + offset, at.inside & (sequence >= 0)


@triton.jit
def restart(
    value: tl.tensor,
    when: tl.tensor,
    x: Strided,
    step_table: tl.tensor,
    position: tl.tensor,
    at: States,
) -> tl.tensor:
    """`value`, or if `when` is true, the sequence's entry of `x` (zero if `x` is None)."""
    if x is None:
        value = tl.where(when, 0, value)
    elif when:
        pointers, mask = locate_state(x, step_table, position, at)
        value = tl.load(pointers, mask, 0).to(value.dtype)
    return value


@triton.jit
def step_sizes(
    inputs: "ScanTensors",
    chunk: Chunk,
    program: Program,
    S: tl.constexpr,
    REAL: tl.constexpr,
    FOR_DECAY: tl.constexpr = True,
) -> tuple[tl.tensor, tl.tensor]:
    """Δ and its derivative by `delta`. FOR_DECAY spends registers on a more exact exponential."""
    size, slope = load_tile(inputs.delta, chunk, REAL), tl.full([], 1, REAL)
    if inputs.delta_bias is not None:
        size += load_column(inputs.delta_bias, program, REAL)
    if S.softplus:
        size, slope = softplus(size, FOR_DECAY)
    return size, slope


@triton.jit
def softplus(x: tl.tensor, FOR_DECAY: tl.constexpr = True) -> tuple[tl.tensor, tl.tensor]:
    """The softplus and its derivative."""
    power = _exp(-tl.abs(x)) if FOR_DECAY else tl.exp(-tl.abs(x))
    soft = tl.where(x > 0, x, 0) + _log1p(power)
    slope = tl.where(x > 20, 1, tl.where(x > 0, 1, power) / (1 + power))
    return tl.where(x > 20, x, soft), slope


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """For x ≤ 0. `tl.exp` rounds x · log2(e), and a fast decay magnifies that error in Δ."""
    if x.dtype == tl.float64:
        power = tl.exp(x)
    else:
        x = tl.where(x < -200, -200, x)
        exponent = x * LOG2_E
        # What the rounding lost, with ln(2) in two parts.
        rest = tl.fma(exponent, 1.904654299957768e-9, tl.fma(exponent, -0.6931471824645996, x))
        power = tl.exp2(exponent)
        power = tl.fma(power, rest, power)
    return power


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """For x in [0, 1], as the series of 2 atanh(s), where s is at most 1/3."""
    terms: tl.constexpr = 17 if x.dtype == tl.float64 else 7
    s, total = x / (2 + x), tl.full([], 0, x.dtype)
    for k in tl.static_range(terms - 1, -1, -1):
        total = total * (s * s) + tl.full([], 2 / (2 * k + 1), x.dtype)
    return s * total


@triton.jit
def coefficient_offset(
    slot: tl.tensor, index: tl.tensor, chunks: tl.tensor, at: States, S: tl.constexpr
) -> tl.tensor:
    """The offset into a tensor of [slots, chunks, padded states, steps]."""
    return ((slot * chunks + index) * S.padded_states + at.state) * STEPS


@triton.jit
def load_coefficients(
    x: "Strided | tl.tensor",
    offset: tl.tensor,
    at: States,
    CONSTANT: tl.constexpr,
    REAL: tl.constexpr,
) -> "Rows":
    """Loads B or C for each step of a chunk."""
    if CONSTANT:
        rows = repeat(load_parameter(x, at, REAL))
    else:
        rows = ()
        for t in tl.static_range(STEPS):
            rows = rows + (tl.load(x + offset + t),)
    return rows


@triton.jit
def overwrite(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """For memory that this program reads too. Another thread may read what one thread writes."""
    tl.debug_barrier()
    tl.store(pointers, values, mask)


@triton.jit
def repeat(x: tl.tensor) -> "Rows":
    rows = ()
    for _ in tl.static_range(STEPS):
        rows = rows + (x,)
    return rows


@triton.jit
def add_rows(total: tl.tensor, rows: "Rows") -> tl.tensor:
    """Unlike a sum along a tile, this needs no exchange between threads."""
    for t in tl.static_range(STEPS):
        total += rows[t]
    return total


@triton.jit
def unstack(tile: tl.tensor) -> "Rows":
    """[channels, steps] to a [1, channels] for each step."""
    parts = (tile[None, :, :],)
    for level in tl.static_range(LEVELS):
        even, odd = (), ()
        for i in tl.static_range(1 << level):
            pair = tl.split(tl.reshape(parts[i], [1, tile.shape[0], STEPS >> (level + 1), 2]))
            even, odd = even + (pair[0],), odd + (pair[1],)
        parts = even + odd
    rows = ()
    for t in tl.static_range(STEPS):
        rows = rows + (tl.reshape(parts[t], [1, tile.shape[0]]),)
    return rows


@triton.jit
def stack(rows: "Rows") -> tl.tensor:
    """Joins a tensor for each step into one of [states, channels, steps]."""
    parts = rows
    for level in tl.static_range(1, LEVELS + 1):
        joined = ()
        for i in tl.static_range(STEPS >> level):
            joined = joined + (tl.join(parts[i], parts[i + (STEPS >> level)]),)
        parts = joined
    return tl.reshape(parts[0], [rows[0].shape[0], rows[0].shape[1], STEPS])
