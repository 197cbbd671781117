"""The selective scan's forward kernels.

`carries` is [spans + 1, 2, n, d]. For each boundary between spans it holds the state there, and the
total decay over the span that led to it.
"""

# Tuples grow by concatenation here, since Triton cannot unpack into one.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment, var-annotated"

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from hopgt.kernels.launch import kernel
from hopgt.kernels.scans.packed_sequences import Strided, find_step, only_if, sigmoid
from hopgt.kernels.scans.selective_scan_chunks import (
    CUT,
    LOG2_E,
    STEPS,
    Program,
    add_rows,
    coefficient_offset,
    find_chunk,
    find_program,
    find_states,
    load_coefficients,
    load_column,
    load_parameter,
    load_tile,
    locate_state,
    overwrite,
    repeat,
    restart,
    stack,
    step_sizes,
    store_tile,
    unstack,
)

if TYPE_CHECKING:
    from hopgt.ops.scans.selective_scan import ScanTensors

CHAIN_BLOCK = tl.constexpr(64)
_CHAINED_SPANS = tl.constexpr(16)  # Loaded together, since the chain waits for memory alone.


@kernel
def scan(
    inputs: "ScanTensors",
    step_table: tl.tensor,
    carries: tl.tensor,
    chunks: tl.int64,
    span_chunks: tl.int64,
    S: tl.constexpr,
    y: Strided,
    last_state: Strided,
    checkpoints: tl.tensor,
) -> None:
    """Without `y` this is the first pass, which finds each span's last state from a zero start."""
    real: tl.constexpr = carries.dtype.element_ty
    program = find_program(chunks, span_chunks, S)
    first_chunk, cut = program.first_chunk, program.span
    if y is None:
        handed = find_step(step_table, program.end_chunk * STEPS).before
        if handed == 0:
            return
        opening = program.end_chunk * STEPS - handed
        first_chunk, cut = tl.maximum(first_chunk, opening // STEPS), cut + 1
    carry = carries + cut * 2 * S.states * S.channels
    elapsed = tl.full([1, S.block_channels], 0, real)

    for index in range(first_chunk, program.end_chunk):
        chunk = find_chunk(step_table, index, program)
        u = load_tile(inputs.u, chunk, real)
        size, _ = step_sizes(inputs, chunk, program, S, real)
        sizes, drives = unstack(size), unstack(size * u)
        if y is None:
            elapsed = add_rows(elapsed, sizes)
        sums = repeat(tl.full([S.block_states, S.block_channels], 0, real))
        for first in range(0, S.states, S.block_states):
            at = find_states(first, program, S)
            rate, h = (
                load_parameter(inputs.A, at, real) * LOG2_E,
                tl.load(
                    carry + at.offset,
                    at.inside if y is not None else only_if(at.inside, index > first_chunk),
                    0,
                ),
            )
            offset = coefficient_offset(program.block // S.blocks_per_group, index, chunks, at, S)
            b = load_coefficients(inputs.B, offset, at, S.constant_b, real)
            c = load_coefficients(inputs.C, offset, at, S.constant_c, real)
            before, new_sums = h, ()
            for t in tl.static_range(STEPS):
                position = index * STEPS + t
                h = restart(
                    h, (chunk.opens & (1 << t)) != 0, inputs.initial_state, step_table, position, at
                )
                h = tl.exp2(sizes[t] * rate) * h + drives[t] * b[t]
                new_sums = new_sums + (sums[t] + h * c[t],)
                if last_state is not None:  # noqa: SIM102  # This one is settled when compiling.
                    if (chunk.closes & (1 << t)) != 0:
                        pointers, mask = locate_state(last_state, step_table, position, at)
                        tl.store(pointers, h, mask)
            sums = new_sums
            overwrite(carry + at.offset, h, at.inside)
            if checkpoints is not None:
                checkpoint = checkpoints + tl.cast(index, tl.int64) * S.states * S.channels
                tl.store(checkpoint + at.offset, before, at.inside)
        tl.debug_barrier()

        if y is not None:
            # Loading the chunk again is cheaper than keeping it in registers.
            chunk, out = find_chunk(step_table, index, program), tl.sum(stack(sums), 0)
            if inputs.D is not None:
                out += load_column(inputs.D, program, real) * load_tile(inputs.u, chunk, real)
            if inputs.z is not None:
                z = load_tile(inputs.z, chunk, real)
                out *= z * sigmoid(z)
            store_tile(y, chunk, out)

    if y is None:
        store_decays(inputs.A, carry, elapsed, opening < program.first_chunk * STEPS, program, S)


@triton.jit
def store_decays(
    A: Strided,
    carry: tl.tensor,
    elapsed: tl.tensor,
    unbroken: tl.tensor,
    program: Program,
    S: tl.constexpr,
) -> None:
    for first in range(0, S.states, S.block_states):
        at = find_states(first, program, S)
        exponent = elapsed * load_parameter(A, at, elapsed.dtype)
        # A growth can overflow while its product with the state does not, as when the state is
        # zero. So a large one is stored as minus its cube root.
        root = tl.exp(tl.minimum(exponent / 3, 700.0 if exponent.dtype == tl.float64 else 85.0))
        decay = tl.where(exponent > 80, -root, tl.exp(exponent))
        tl.store(
            carry + S.states * S.channels + at.offset, tl.where(unbroken, decay, CUT), at.inside
        )


@kernel
def chain(carries: tl.tensor, spans: tl.int64, SIZE: tl.constexpr, BACKWARD: tl.constexpr) -> None:
    """Turns the first pass's states into true ones: each gains the previous one, decayed."""
    element = tl.program_id(0).to(tl.int64) * CHAIN_BLOCK + tl.arange(0, CHAIN_BLOCK)
    value = tl.full([CHAIN_BLOCK], 0, carries.dtype.element_ty)
    for first in range(1, spans, _CHAINED_SPANS):
        loaded = ()
        for i in tl.static_range(_CHAINED_SPANS):
            cut = tl.cast(spans - first - i if BACKWARD else first + i, tl.int64)
            pointers = carries + cut * 2 * SIZE + element
            mask = element < tl.where(first + i < spans, SIZE, 0)
            own, decay = tl.load(pointers, mask, 0), tl.load(pointers + SIZE, mask, 0)
            loaded = loaded + ((pointers, mask, own, decay),)
        tl.debug_barrier()
        for i in tl.static_range(_CHAINED_SPANS):
            pointers, mask, own, decay = loaded[i]
            share = tl.where(decay < 0, -decay * value * decay * decay, decay * value)
            value = tl.where(decay == CUT, own, own + share)
            tl.store(pointers, value, mask)
