"""The selective scan in Triton: the back end of hopgt/ops/scans/selective_scan.py.

A chunk is 16 steps, and a span is the run of chunks that one program scans. Spans are made short
enough to fill the GPU. If one can start inside a sequence, a first pass scans each span from a zero
state, and `chain` combines the results into each span's true initial state. If the batch alone
fills the GPU, spans are whole rows and one pass is enough.
"""

import math
from collections import namedtuple
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hopgt.kernels.launch import ceil_div, launch, power_of_2
from hopgt.kernels.scans.packed_sequences import BLOCK, strided
from hopgt.kernels.scans.selective_scan_backward import carry_back, differentiate
from hopgt.kernels.scans.selective_scan_chunks import STEPS, Shape
from hopgt.kernels.scans.selective_scan_forward import CHAIN_BLOCK, chain, scan
from hopgt.kernels.scans.selective_scan_layout import SUMMED, add_parts, prepare
from hopgt.ops.scans.selective_scan import ScanTensors

WARP = 32
# The interpreter's time depends on the number of operations, not their size, so it takes more
# states at once. An H100 runs about a thousand programs of backward at a time.
LANES, PROGRAMS = (4096, 1) if triton.knobs.runtime.interpret else (WARP, 4096)
ENOUGH_PROGRAMS = 1024
FEWEST_CHUNKS = 2  # In a span, so that the scratch of all spans stays about the size of `u`.

# Triton 3.6 forgets the unit strides inside a nested tuple unless a constant follows them in it.
_Tensors = namedtuple("_Tensors", [*ScanTensors._fields, "end"], defaults=[None])  # type: ignore[misc]


def forward(
    inputs: ScanTensors,
    cu_seqlens: Tensor | None,
    softplus: bool,
    reverse: bool,
    y: Tensor,
    last_state: Tensor | None,
    checkpoints: Tensor | None,
    step_table: Tensor,
    coefficients: Tensor,
) -> None:
    """Also fills `step_table` and `coefficients`, which backward reads again."""
    plan = _Plan(inputs, cu_seqlens, softplus, step_table, coefficients)
    batch, _, length = inputs.u.shape
    sizes = (
        batch * length,
        length,
        batch if cu_seqlens is None else len(cu_seqlens) - 1,
        plan.chunks,
    )
    varying = [i for i in (3, 4) if inputs[i].dim() == 4]  # type: ignore[union-attr]
    sources = _with_strides([inputs[i] for i in varying])
    copies = tuple(plan.inputs[i] for i in varying)
    grid = ceil_div(batch * length, BLOCK.value), plan.shape.groups
    launch(
        prepare,
        grid,
        y.device,
        step_table,
        cu_seqlens,
        *sizes,
        *sources,
        copies,
        reverse,
        plan.shape,
    )
    if plan.may_split_sequences:
        plan.launch(scan, None, None, None, spans=plan.spans - 1)
        plan.chain(backward=False)
    plan.launch(scan, strided(y), strided(last_state), checkpoints)


def backward(
    inputs: ScanTensors,
    cu_seqlens: Tensor | None,
    softplus: bool,
    reverse: bool,
    grad_y: Tensor,
    grad_last_state: Tensor | None,
    checkpoints: Tensor,
    step_table: Tensor,
    coefficients: Tensor,
    grads: ScanTensors,
) -> None:
    plan = _Plan(inputs, cu_seqlens, softplus, step_table, coefficients)
    upstream = strided(grad_y), strided(grad_last_state)
    parts = [None if grad is None or grad.dim() == 3 else plan.new_parts(grad) for grad in grads]
    outputs = [strided(x) if part is None else part for x, part in zip(grads, parts, strict=True)]
    plan.launch(carry_back, *upstream, _Tensors(*outputs))
    if plan.may_split_sequences:
        plan.chain(backward=True)
    plan.launch(differentiate, *upstream, checkpoints, _Tensors(*outputs))
    summed = [
        (x, part)
        for x, part in zip(grads, parts, strict=True)
        if x is not None and part is not None
    ]
    parameters, varying = (
        [pair for pair in summed if (pair[0].dim() == 4) == kind] for kind in (False, True)
    )
    S = plan.shape
    launch(
        add_parts,
        (max(ceil_div(S.channels * max(S.states, 1), SUMMED.value), S.groups * plan.chunks),),
        grad_y.device,
        *(step_table, plan.chunks, plan.spans),
        tuple(part for _, part in parameters),
        tuple(strided(x) for x, _ in parameters),
        tuple(tl.constexpr(x.shape[1:].numel()) for x, _ in parameters),
        tuple(part for _, part in varying),
        *_with_strides([x for x, _ in varying]),
        S,
    )


def _with_strides(tensors: list[Any]) -> tuple[Any, ...]:
    return tuple(tensors), tuple(x.stride() for x in tensors)


class _Plan:
    def __init__(
        self,
        inputs: ScanTensors,
        cu_seqlens: Tensor | None,
        softplus: bool,
        step_table: Tensor,
        coefficients: Tensor,
    ) -> None:
        batch, channels, length = inputs.u.shape
        self.shape, self.step_table = _shape(inputs, softplus), step_table
        self.blocks = self.shape.groups * self.shape.blocks_per_group
        self.chunks = ceil_div(batch * length, STEPS.value)
        self.span_chunks = max(ceil_div(self.chunks * self.blocks, PROGRAMS), FEWEST_CHUNKS)
        period = math.lcm(length, STEPS.value) // STEPS.value  # Chunks that end where a row does.
        if cu_seqlens is None and self.chunks // period * self.blocks >= ENOUGH_PROGRAMS:
            self.span_chunks = ceil_div(self.span_chunks, period) * period
        self.spans = ceil_div(self.chunks, self.span_chunks)
        whole_rows = cu_seqlens is None and self.span_chunks % period == 0
        self.may_split_sequences = self.spans > 1 and not whole_rows
        # A span that begins a sequence drops what it reads here, so nothing is cleared.
        self.carries = coefficients.new_empty(self.spans + 1, 2, self.shape.states, channels)
        copies = iter(coefficients)
        self.inputs = _Tensors(
            *(next(copies) if x is not None and x.dim() == 4 else strided(x) for x in inputs)
        )

    def launch(self, function: Any, *tensors: Any, spans: int | None = None) -> None:
        grid = ((spans or self.spans) * self.blocks,)
        shared = (
            self.inputs,
            self.step_table,
            self.carries,
            self.chunks,
            self.span_chunks,
            self.shape,
        )
        launch(function, grid, self.carries.device, *shared, *tensors, num_warps=1)

    def chain(self, backward: bool) -> None:
        size = self.shape.states * self.shape.channels
        grid, device = (ceil_div(size, CHAIN_BLOCK.value),), self.carries.device
        launch(chain, grid, device, self.carries, self.spans, size, backward, num_warps=2)

    def new_parts(self, grad: Tensor) -> Tensor:
        if grad.dim() < 4:
            return self.carries.new_empty(self.spans, *reversed(grad.shape))
        sizes = self.shape.blocks_per_group, self.chunks, self.shape.padded_states, STEPS.value
        return self.carries.new_empty(self.shape.groups, *sizes)


def _shape(inputs: ScanTensors, softplus: bool) -> Shape:
    channels, states = inputs.A.shape
    groups = max(x.size(1) if x.dim() == 4 else 1 for x in (inputs.B, inputs.C))
    block_channels = min(power_of_2(channels // groups), WARP)
    block_states = min(power_of_2(states), LANES // block_channels)
    return Shape(
        channels,
        groups,
        states,
        block_channels,
        block_states,
        blocks_per_group=ceil_div(channels // groups, block_channels),
        padded_states=power_of_2(states),
        constant_b=inputs.B.dim() == 2,
        constant_c=inputs.C.dim() == 2,
        softplus=softplus,
    )
