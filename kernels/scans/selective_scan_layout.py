"""Two kernels around the selective scan: one lays out its input, and one sums its gradients.

Each does in one launch what would take torch several.
"""

from typing import Any

import triton
import triton.language as tl

from hopgt.kernels.launch import kernel
from hopgt.kernels.scans.packed_sequences import BLOCK, Strided, describe, find_step, store_step
from hopgt.kernels.scans.selective_scan_chunks import STEPS

SUMMED = tl.constexpr(32)  # Values of a parameter's gradient that one program adds up.
_PARTS = tl.constexpr(16)  # Parts, or states, at a time.


@kernel
def prepare(
    step_table: tl.tensor,
    cu_seqlens: tl.tensor,
    steps: tl.int64,
    length: tl.int64,
    sequences: tl.int64,
    chunks: tl.int64,
    sources: "Any",
    strides: "Any",
    copies: "Any",
    REVERSE: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Fills the table, and copies B and C as [groups, chunks, padded states, steps]."""
    position, group = (
        tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK),
        tl.program_id(1).to(tl.int64),
    )
    step = describe(position, cu_seqlens, steps, length, sequences, REVERSE)
    if group == 0:
        store_step(step_table, position, step)
    to = (group * chunks + position // STEPS) * S.padded_states * STEPS + position % STEPS
    for i in tl.static_range(len(sources)):
        start = step.row * strides[i][0] + group * strides[i][1] + step.time * strides[i][3]
        for first in range(0, S.padded_states, _PARTS):
            state = (first + tl.arange(0, _PARTS)[:, None]).to(tl.int64)
            exists = (position < steps)[None, :] & (state < S.states)
            values = tl.load(sources[i] + start[None, :] + state * strides[i][2], exists, 0)
            inside = (position < chunks * STEPS)[None, :] & (state < S.padded_states)
            tl.store(copies[i] + to[None, :] + state * STEPS, values, inside)


@kernel
def add_parts(
    step_table: tl.tensor,
    chunks: tl.int64,
    spans: tl.int64,
    parameter_parts: "Any",
    parameters: "Any",
    rows: "Any",
    coefficient_parts: "Any",
    coefficients: "Any",
    strides: "Any",
    S: tl.constexpr,
) -> None:
    """A parameter has [spans, rows, d] of parts, and B or C those of each block of channels."""
    program = tl.program_id(0).to(tl.int64)
    for i in tl.static_range(len(parameters)):
        _add_spans(parameter_parts[i], parameters[i], program, spans, rows[i], S)
    group, index = program // chunks, program % chunks
    if group < S.groups:
        step = find_step(step_table, index * STEPS + tl.arange(0, STEPS)[None, :])
        for i in tl.static_range(len(coefficients)):
            start = step.row * strides[i][0] + group * strides[i][1] + step.time * strides[i][3]
            for first in range(0, S.states, _PARTS):
                state = (first + tl.arange(0, _PARTS)[:, None]).to(tl.int64)
                at = coefficient_parts[i] + state * STEPS + tl.arange(0, STEPS)[None, :]
                total = tl.full([_PARTS, STEPS], 0, at.dtype.element_ty)
                for block in range(S.blocks_per_group):
                    part = (group * S.blocks_per_group + block) * chunks + index
                    total += tl.load(at + part * S.padded_states * STEPS, state < S.states, 0)
                inside = (state < S.states) & (step.sequence >= 0)
                tl.store(coefficients[i] + start + state * strides[i][2], total, inside)


@triton.jit
def _add_spans(
    parts: tl.tensor,
    grad: Strided,
    program: tl.tensor,
    spans: tl.tensor,
    ROWS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = ROWS * S.channels
    if program * SUMMED < SIZE:
        element = program * SUMMED + tl.arange(0, SUMMED)
        total = tl.full([_PARTS, SUMMED], 0, parts.dtype.element_ty)
        for first in range(0, spans, _PARTS):
            span = (first + tl.arange(0, _PARTS)[:, None]).to(tl.int64)
            total += tl.load(
                parts + span * SIZE + element[None, :],
                (span < spans) & (element < SIZE)[None, :],
                0,
            )
        to = element % S.channels * grad.stride0 + element // S.channels * grad.stride1
        tl.store(grad.pointer + to, tl.sum(total, 0), element < SIZE)
