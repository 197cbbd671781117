"""Mamba-2's scan in Triton: the back end of hopgt/ops/scans/ssd_scan.py.

Forward and backward each have two launches. The first runs along each sequence and stores the state
between chunks. The second then computes all chunks in parallel. csrc/cpu/scans/ssd_scan has the
same formulas.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from hopgt.kernels.launch import ceil_div, kernel, launch, power_of_2
from hopgt.kernels.scans.packed_sequences import Strided, only_if, strided
from hopgt.kernels.scans.ssd_scan_chunks import (
    CHUNK,
    Shape,
    block_at,
    chunk_of,
    decayed,
    find_chunk,
    in_boundary,
    in_slots,
    load_coefficients,
    load_decays,
    load_state,
    load_steps,
    load_values,
    mixing_of,
    product,
    store_steps,
    store_tile,
)
from hopgt.reference.ssd_scan import SsdTensors


def forward(
    inputs: SsdTensors,
    cu_seqlens: Tensor | None,
    y: Tensor,
    final: Tensor | None,
    checkpoints: Tensor | None,
) -> None:
    plan = _Plan(inputs, cu_seqlens)
    slots = plan.new_slots() if checkpoints is None else checkpoints
    plan.carry(inputs.x, inputs.size, inputs.B, inputs.initial, final, slots)
    plan.by_chunk(_output, plan.blocks(plan.shape.p), slots, strided(y), num_warps=4)


def backward(
    inputs: SsdTensors,
    cu_seqlens: Tensor | None,
    dy: Tensor,
    dfinal: Tensor | None,
    checkpoints: Tensor,
    grads: SsdTensors,
) -> None:
    """In `grads`, B and C have a part for each head, and D for each step."""
    plan = _Plan(inputs, cu_seqlens)
    dslots = plan.new_slots()
    plan.carry(dy, None, inputs.C, dfinal, grads.initial, dslots)
    outputs = map(strided, (dy, dfinal, *grads[:6]))
    plan.by_chunk(_differentiate, 1, checkpoints, dslots, *outputs, num_warps=8)


class _Plan:
    def __init__(self, inputs: SsdTensors, cu_seqlens: Tensor | None) -> None:
        self.inputs, self.cu_seqlens = inputs, cu_seqlens
        (self.batch, self.length, heads, p), (groups, n) = inputs.x.shape, inputs.B.shape[2:]
        self.sequences = self.batch if cu_seqlens is None else len(cu_seqlens) - 1
        precision = {torch.float64: "ieee", torch.bfloat16: "tf32"}.get(inputs.x.dtype, "tf32x3")
        steps = min(max(power_of_2(self.length), 16), CHUNK.value)
        self.shape = Shape(heads, groups, p, n, steps, 16 if max(p, n) <= 16 else 32, precision)

    def blocks(self, width: int) -> int:
        return ceil_div(width, self.shape.block)

    def new_slots(self) -> Tensor:
        slots = self.batch * self.length // CHUNK.value + 1 if self.length > CHUNK.value else 1
        return self.inputs.size.new_empty(slots, self.shape.heads, self.shape.n, self.shape.p)

    def carry(
        self, values: Tensor, size: Any, coefficients: Tensor, first: Any, last: Any, slots: Tensor
    ) -> None:
        if last is not None or self.length > CHUNK.value:
            grid = (
                self.sequences * self.shape.heads,
                self.blocks(self.shape.n),
                self.blocks(self.shape.p),
            )
            tensors = map(strided, (values, size, self.inputs.log_decay, coefficients, first, last))
            launch(
                _carry,
                grid,
                slots.device,
                *tensors,
                slots,
                self.cu_seqlens,
                self.length,
                self.shape,
                num_stages=1,
            )

    def by_chunk(self, function: Any, blocks: int, *rest: Any, num_warps: int) -> None:
        chunks = self.batch * ceil_div(self.length, CHUNK.value)
        if self.cu_seqlens is not None:
            chunks = self.length // CHUNK.value + self.sequences
        shared = (
            *map(strided, self.inputs),
            self.cu_seqlens,
            self.length,
            self.sequences,
            self.shape,
        )
        grid, options = (
            (chunks * self.shape.heads, blocks),
            {"num_warps": num_warps, "num_stages": 1, "maxnreg": 255},
        )
        launch(function, grid, self.inputs.x.device, *shared, *rest, **options)


@kernel
def _carry(
    values: Strided,
    size: Strided,
    log_decay: Strided,
    coefficients: Strided,
    first: Strided,
    last: Strided,
    slots: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.int64,
    S: tl.constexpr,
) -> None:
    """Without `size`, it carries the states' gradients, from the last chunk to the first."""
    real: tl.constexpr = slots.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    whole = chunk_of(program // S.heads, program % S.heads, 0, cu_seqlens, length)
    first_state, first_channel = tl.program_id(1) * S.block, tl.program_id(2) * S.block
    at, state = block_at(first_state, first_channel, S), tl.full([S.block, S.block], 0, real)
    if first is not None:
        state = tl.load(in_boundary(first, whole, at), at.inside, 0).to(real)
    chunks = (whole.end - whole.begin + CHUNK - 1) // CHUNK
    for done in range(chunks - 1 if last is None else chunks):
        number = chunks - 1 - done if size is None else done
        chunk = chunk_of(whole.sequence, whole.head, number, cu_seqlens, length)
        decays = load_decays(log_decay, chunk, S)
        weight = decays.from_start if size is None else decays.to_end * load_steps(size, chunk, S)
        sent = weight[:, None] * load_values(values, chunk, first_channel, real, S)
        left = load_coefficients(coefficients, chunk, first_state, real, S).T
        total = tl.exp(decays.total)
        high = total.to(real)
        added = product(left, sent, tl.full([S.block, S.block], 0, real), S)
        state = high * state + ((total - high.to(tl.float64)).to(real) * state + added)
        slot = chunk.slot if size is None else chunk.slot + 1
        tl.store(
            in_slots(slots, slot, chunk.head, at, S), state, only_if(at.inside, done < chunks - 1)
        )
    if last is not None:
        tl.store(in_boundary(last, whole, at), state, at.inside)


@kernel
def _output(
    x: Strided,
    size: Strided,
    log_decay: Strided,
    B: Strided,
    C: Strided,
    D: Strided,
    initial: Strided,
    cu_seqlens: tl.tensor,
    length: tl.int64,
    sequences: tl.int64,
    S: tl.constexpr,
    slots: tl.tensor,
    y: Strided,
) -> None:
    real: tl.constexpr = slots.dtype.element_ty
    chunk, channel = find_chunk(cu_seqlens, length, sequences, S), tl.program_id(1) * S.block
    if chunk.time >= chunk.end:
        return
    decays, out = load_decays(log_decay, chunk, S), tl.full([S.steps, S.block], 0, real)
    for first in range(0, S.n, S.block):
        state = load_state(slots, initial, chunk, block_at(first, channel, S), False, S)
        out = product(load_coefficients(C, chunk, first, real, S), state, out, S)
    mixing, values = mixing_of(B, C, chunk, decays, S), load_values(x, chunk, channel, real, S)
    out *= decays.from_start[:, None]
    if D is not None:
        out += tl.load(D.pointer + chunk.head).to(real) * values
    out = product(mixing, load_steps(size, chunk, S)[:, None] * values, out, S)
    store_tile(y, chunk, channel, out, S.p, S)


@kernel
def _differentiate(
    x: Strided,
    size: Strided,
    log_decay: Strided,
    B: Strided,
    C: Strided,
    D: Strided,
    initial: Strided,
    cu_seqlens: tl.tensor,
    length: tl.int64,
    sequences: tl.int64,
    S: tl.constexpr,
    slots: tl.tensor,
    dslots: tl.tensor,
    dy: Strided,
    dfinal: Strided,
    dx: Strided,
    dsize: Strided,
    dlog_decay: Strided,
    dB: Strided,
    dC: Strided,
    dD: Strided,
) -> None:
    real: tl.constexpr = slots.dtype.element_ty
    chunk = find_chunk(cu_seqlens, length, sequences, S)
    if chunk.time >= chunk.end:
        return
    decays, sizes = load_decays(log_decay, chunk, S), load_steps(size, chunk, S)
    mixing, zeros = mixing_of(B, C, chunk, decays, S), tl.full([S.steps, S.block], 0, real)
    of_size = tl.full([S.steps], 0, real)
    of_skip, leaving, entering = of_size, of_size, of_size  # The last two are paths' sums.

    for channel in range(0, S.p, S.block):
        ddrive = zeros
        for first in range(0, S.n, S.block):
            after = load_state(dslots, dfinal, chunk, block_at(first, channel, S), True, S)
            ddrive = product(load_coefficients(B, chunk, first, real, S), after, ddrive, S)
        values, upstream = (
            load_values(x, chunk, channel, real, S),
            load_values(dy, chunk, channel, real, S),
        )
        ddrive *= decays.to_end[:, None]
        leaving += tl.sum(ddrive * values, 1)
        ddrive = product(mixing.T, upstream, ddrive, S)
        of_size += tl.sum(ddrive * values, 1)
        ddrive *= sizes[:, None]
        if D is not None:
            of_skip += tl.sum(upstream * values, 1)
            ddrive += tl.load(D.pointer + chunk.head).to(real) * upstream
        store_tile(dx, chunk, channel, ddrive, S.p, S)
    store_steps(dsize, chunk, of_size, S)
    if D is not None:
        store_steps(dD, chunk, of_skip, S)

    dmixing = tl.full([S.steps, S.steps], 0, real)
    for channel in range(0, S.p, S.block):
        drive = sizes[:, None] * load_values(x, chunk, channel, real, S)
        dmixing = product(load_values(dy, chunk, channel, real, S), drive.T, dmixing, S)
    step = tl.arange(0, S.steps)
    by_source = tl.cumsum(dmixing * mixing, 0, reverse=True) + (leaving * sizes)[None, :]
    paths = tl.sum(tl.where(step[None, :] < step[:, None], by_source, 0), 1)
    doverlaps, across = decayed(dmixing, decays, S), tl.full([S.block], 0, real)

    for first in range(0, S.n, S.block):
        of_b, of_c = zeros, zeros
        for channel in range(0, S.p, S.block):
            at = block_at(first, channel, S)
            before = load_state(slots, initial, chunk, at, False, S)
            after = load_state(dslots, dfinal, chunk, at, True, S)
            across += tl.sum(before * after, 1)
            of_c = product(load_values(dy, chunk, channel, real, S), before.T, of_c, S)
            of_b = product(load_values(x, chunk, channel, real, S), after.T, of_b, S)
        c = load_coefficients(C, chunk, first, real, S)
        of_c *= decays.from_start[:, None]
        entering += tl.sum(of_c * c, 1)
        of_b = product(doverlaps.T, c, of_b * (decays.to_end * sizes)[:, None], S)
        store_tile(dB, chunk, first, of_b, S.n, S)
        of_c = product(doverlaps, load_coefficients(B, chunk, first, real, S), of_c, S)
        store_tile(dC, chunk, first, of_c, S.n, S)
    paths += tl.cumsum(entering, 0, reverse=True) + tl.exp(decays.total).to(real) * tl.sum(
        across, 0
    )
    store_steps(dlog_decay, chunk, paths, S)
