"""The selective scan's backward kernels.

They carry `g`, the gradient of the state, from the last chunk to the first. No two programs write
to the same place: each leaves a partial sum (a "part"), and `add_parts` adds those up.
"""

# Tuples grow by concatenation here, since Triton cannot unpack into one.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment, var-annotated"

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from hopgt.kernels.launch import kernel
from hopgt.kernels.scans.packed_sequences import Strided, find_step, only_if, sigmoid, silu_slope
from hopgt.kernels.scans.selective_scan_chunks import (
    LOG2_E,
    STEPS,
    Chunk,
    Program,
    Rows,
    States,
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
from hopgt.kernels.scans.selective_scan_forward import store_decays

if TYPE_CHECKING:
    from hopgt.ops.scans.selective_scan import ScanTensors


@kernel
def carry_back(
    inputs: "ScanTensors",
    step_table: tl.tensor,
    carries: tl.tensor,
    chunks: tl.int64,
    span_chunks: tl.int64,
    S: tl.constexpr,
    grad_y: Strided,
    grad_last_state: Strided,
    grads: "ScanTensors",
) -> None:
    """The first pass: `g` at the start of each span, if it were zero at the span's end.

    It also clears the parts that `differentiate` adds to, which has no registers to spare for that.
    """
    real: tl.constexpr = carries.dtype.element_ty
    program = find_program(chunks, span_chunks, S)
    part = program.span * S.states * S.channels
    for first in range(0, S.states, S.block_states):
        at = find_states(first, program, S)
        tl.store(grads.A + part + at.offset, 0, at.inside)
        if S.constant_b:
            tl.store(grads.B + part + at.offset, 0, at.inside)
        if S.constant_c:
            tl.store(grads.C + part + at.offset, 0, at.inside)
    entry = find_step(step_table, program.first_chunk * STEPS)
    if entry.before == 0:
        return
    closing = program.first_chunk * STEPS + entry.after
    end_chunk = tl.minimum(program.end_chunk, closing // STEPS + 1)
    carry = carries + program.span * 2 * S.states * S.channels
    elapsed = tl.full([1, S.block_channels], 0, real)

    for done in range(end_chunk - program.first_chunk):
        index = end_chunk - 1 - done
        chunk = find_chunk(step_table, index, program)
        size, _ = step_sizes(inputs, chunk, program, S, real)
        sizes, d_outs = unstack(size), unstack(_before_gate(grad_y, inputs.z, chunk, real))
        elapsed = add_rows(elapsed, sizes)
        for first in range(0, S.states, S.block_states):
            at = find_states(first, program, S)
            rate, g = (
                load_parameter(inputs.A, at, real) * LOG2_E,
                tl.load(carry + at.offset, only_if(at.inside, done > 0), 0),
            )
            offset = coefficient_offset(program.block // S.blocks_per_group, index, chunks, at, S)
            c = load_coefficients(inputs.C, offset, at, S.constant_c, real)
            for t in tl.static_range(STEPS - 1, -1, -1):
                closes = (chunk.closes & (1 << t)) != 0
                g = restart(g, closes, grad_last_state, step_table, index * STEPS + t, at)
                g = (g + d_outs[t] * c[t]) * tl.exp2(sizes[t] * rate)
            overwrite(carry + at.offset, g, at.inside)
        tl.debug_barrier()
    store_decays(inputs.A, carry, elapsed, closing >= program.end_chunk * STEPS, program, S)


@kernel
def differentiate(
    inputs: "ScanTensors",
    step_table: tl.tensor,
    carries: tl.tensor,
    chunks: tl.int64,
    span_chunks: tl.int64,
    S: tl.constexpr,
    grad_y: Strided,
    grad_last_state: Strided,
    checkpoints: tl.tensor,
    grads: "ScanTensors",
) -> None:
    """In `grads`, a parameter has a part for each span, and a B or C that varies with time
    has a part for each block of channels.
    """
    real: tl.constexpr = carries.dtype.element_ty
    program = find_program(chunks, span_chunks, S)
    carry = carries + (program.span + 1) * 2 * S.states * S.channels
    part = program.span * S.states * S.channels
    d_skip = tl.full([1, S.block_channels], 0, real)
    d_bias = d_skip

    for done in range(program.end_chunk - program.first_chunk):
        index = program.end_chunk - 1 - done
        chunk = find_chunk(step_table, index, program)
        size, _ = step_sizes(inputs, chunk, program, S, real)
        sizes, drives = unstack(size), unstack(size * load_tile(inputs.u, chunk, real))
        d_outs = unstack(_before_gate(grad_y, inputs.z, chunk, real))
        sums = repeat(tl.full([S.block_states, S.block_channels], 0, real))
        d_drives, d_sizes = sums, sums

        for first in range(0, S.states, S.block_states):
            at = find_states(first, program, S)
            a = load_parameter(inputs.A, at, real)
            rate, g = a * LOG2_E, tl.load(carry + at.offset, at.inside, 0)
            h = tl.load(checkpoints + index * S.states * S.channels + at.offset, at.inside, 0)
            d_a_so_far = tl.load(grads.A + part + at.offset, at.inside, 0)
            offset = coefficient_offset(program.block // S.blocks_per_group, index, chunks, at, S)
            own_offset = coefficient_offset(program.block, index, chunks, at, S)
            b = load_coefficients(inputs.B, offset, at, S.constant_b, real)
            c = load_coefficients(inputs.C, offset, at, S.constant_c, real)

            decays, decayed, new_sums, d_c = (), (), (), ()
            for t in tl.static_range(STEPS):
                opens = (chunk.opens & (1 << t)) != 0
                h = restart(h, opens, inputs.initial_state, step_table, index * STEPS + t, at)
                decay = tl.exp2(sizes[t] * rate)
                decays, decayed = decays + (decay,), decayed + (decay * h,)
                h = decayed[t] + drives[t] * b[t]
                new_sums, d_c = new_sums + (sums[t] + h * c[t],), d_c + (h * d_outs[t],)
            _store_terms(grads.C, d_c, part, own_offset, at, S.constant_c)

            d_a, new_d_drives, new_d_sizes, d_b = tl.full(g.shape, 0, real), (), (), ()
            for t in tl.static_range(STEPS - 1, -1, -1):
                closes = (chunk.closes & (1 << t)) != 0
                g = restart(g, closes, grad_last_state, step_table, index * STEPS + t, at)
                g += d_outs[t] * c[t]
                d_exponent = g * decayed[t]
                d_a += d_exponent * sizes[t]
                new_d_sizes = (d_sizes[t] + d_exponent * a,) + new_d_sizes
                new_d_drives, d_b = (d_drives[t] + g * b[t],) + new_d_drives, (g * drives[t],) + d_b
                g *= decays[t]
                if grads.initial_state is not None:  # noqa: SIM102  # Settled when compiling.
                    if (chunk.opens & (1 << t)) != 0:
                        pointers, mask = locate_state(
                            grads.initial_state, step_table, index * STEPS + t, at
                        )
                        tl.store(pointers, g, mask)
            _store_terms(grads.B, d_b, part, own_offset, at, S.constant_b)
            overwrite(carry + at.offset, g, at.inside)
            tl.store(grads.A + part + at.offset, d_a_so_far + d_a, at.inside)
            sums, d_drives, d_sizes = new_sums, new_d_drives, new_d_sizes
        tl.debug_barrier()

        totals = tl.sum(stack(sums), 0), tl.sum(stack(d_drives), 0), tl.sum(stack(d_sizes), 0)
        terms = _finish_chunk(inputs, grad_y, grads, step_table, index, program, totals, S)
        d_skip, d_bias = add_rows(d_skip, unstack(terms[0])), add_rows(d_bias, unstack(terms[1]))

    column, exists = program.span * S.channels + program.channel[None, :], program.exists[None, :]
    if inputs.D is not None:
        tl.store(grads.D + column, d_skip, exists)
    if inputs.delta_bias is not None:
        tl.store(grads.delta_bias + column, d_bias, exists)


@triton.jit
def _before_gate(grad_y: Strided, z: Strided, chunk: Chunk, REAL: tl.constexpr) -> tl.tensor:
    grad = load_tile(grad_y, chunk, REAL)
    if z is not None:
        gate = load_tile(z, chunk, REAL)
        grad *= gate * sigmoid(gate)
    return grad


@triton.jit
def _store_terms(
    parts: tl.tensor,
    terms: "Rows",
    part: tl.tensor,
    offset: tl.tensor,
    at: States,
    CONSTANT: tl.constexpr,
) -> None:
    """Of the gradient of B or C: a sum over the steps for a constant, else over channels."""
    if CONSTANT:
        pointers = parts + part + at.offset
        overwrite(
            pointers,
            add_rows(tl.load(pointers, at.inside, 0), terms),
            at.inside,
        )
    else:
        tl.store(parts + offset + tl.arange(0, STEPS)[None, :], tl.sum(stack(terms), 1))


@triton.jit
def _finish_chunk(
    inputs: "ScanTensors",
    grad_y: Strided,
    grads: "ScanTensors",
    step_table: tl.tensor,
    index: tl.tensor,
    program: Program,
    totals: "tuple[tl.tensor, ...]",
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores the gradients of `u`, `delta` and `z`, and returns terms of those of `D` and the bias.

    It loads the chunk again, since the loop over the states had no registers to keep it in.
    """
    y, d_drive, d_size = totals
    real: tl.constexpr = y.dtype
    chunk = find_chunk(step_table, index, program)
    u, d_out = load_tile(inputs.u, chunk, real), load_tile(grad_y, chunk, real)
    if inputs.z is not None:
        if inputs.D is not None:
            y += load_column(inputs.D, program, real) * u
        z = load_tile(inputs.z, chunk, real)
        store_tile(grads.z, chunk, d_out * silu_slope(z, sigmoid(z)) * y)
        d_out *= z * sigmoid(z)
    tl.debug_barrier()  # Keeps the compiler from loading everything at once, which spills.
    chunk = find_chunk(step_table, index, program)
    size, slope = step_sizes(inputs, chunk, program, S, real, FOR_DECAY=False)
    d_delta, d_u = tl.where(chunk.inside, (d_size + d_drive * u) * slope, 0), d_drive * size
    store_tile(grads.delta, chunk, d_delta)
    if inputs.D is not None:
        d_u += load_column(inputs.D, program, real) * d_out
    store_tile(grads.u, chunk, d_u)
    return d_out * u, d_delta
