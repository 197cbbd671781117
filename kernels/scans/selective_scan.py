"""The selective scan in Triton: the back end of hopgt/ops/scans/selective_scan.py.

The packed steps are cut into spans until the programs fill the chip. Where a cut may fall inside a
sequence, a first pass finds what each span hands on from zero, and a short one chains those.
"""

from collections import namedtuple
from typing import Any

import torch.nn.functional as F
import triton
from torch import Tensor

from hopgt.checks import accumulation_dtype
from hopgt.kernels.launch import ceil_div, launch, power_of_2
from hopgt.kernels.scans.packed_sequences import build_steps, strided
from hopgt.kernels.scans.selective_scan_backward import carry_back, differentiate
from hopgt.kernels.scans.selective_scan_chunks import STEPS, Shape
from hopgt.kernels.scans.selective_scan_forward import CHAIN_BLOCK, chain, scan
from hopgt.ops.scans.selective_scan import ScanTensors

WARP = 32
# The interpreter's time goes by operations, whatever their size, so it takes more states at once.
# An H100 holds about a thousand programs of backward at a time.
LANES, PROGRAMS = (4096, 1) if triton.knobs.runtime.interpret else (WARP, 4096)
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
) -> None:
    plan = _Plan(inputs, cu_seqlens, softplus, reverse)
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
    grads: ScanTensors,
) -> None:
    plan = _Plan(inputs, cu_seqlens, softplus, reverse)
    upstream = strided(grad_y), strided(grad_last_state)
    if plan.may_split_sequences:
        plan.launch(carry_back, *upstream)
        plan.chain(backward=True)
    parts = [None if grad is None or grad.dim() == 3 else plan.new_parts(grad) for grad in grads]
    outputs = [strided(x) if part is None else part for x, part in zip(grads, parts, strict=True)]
    plan.launch(differentiate, *upstream, checkpoints, _Tensors(*outputs))
    for grad, part in zip(grads, parts, strict=True):
        if grad is not None and part is not None:
            grad.copy_(plan.add_parts(part, grad))


class _Plan:
    def __init__(
        self, inputs: ScanTensors, cu_seqlens: Tensor | None, softplus: bool, reverse: bool
    ) -> None:
        batch, channels, length = inputs.u.shape
        self.shape, self.reverse = _shape(inputs, softplus), reverse
        self.blocks = self.shape.groups * self.shape.blocks_per_group
        self.chunks = ceil_div(batch * length, STEPS.value)
        self.span_chunks = max(ceil_div(self.chunks * self.blocks, PROGRAMS), FEWEST_CHUNKS)
        self.spans = ceil_div(self.chunks, self.span_chunks)
        whole_rows = cu_seqlens is None and self.span_chunks * STEPS.value % length == 0
        self.may_split_sequences = self.spans > 1 and not whole_rows

        self.dtype = accumulation_dtype(inputs.u.dtype)
        self.step_table = build_steps(inputs.u, cu_seqlens, reverse)
        sizes = self.spans + 1, 2, self.shape.states, channels
        self.carries = inputs.u.new_zeros(sizes, dtype=self.dtype)
        self.inputs = _Tensors(
            *(self._by_chunk(x) if x is not None and x.dim() == 4 else strided(x) for x in inputs)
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

    def _by_chunk(self, x: Tensor) -> Tensor:
        """B or C as [groups, chunks, padded states, steps], which the kernels read with no mask."""
        x = x.permute(1, 2, 0, 3).flatten(2)
        padding = 0, -x.size(2) % STEPS.value, 0, self.shape.padded_states - self.shape.states
        x = x.flip(2) if self.reverse else x
        x = (F.pad(x, padding) if any(padding) else x).unflatten(2, (self.chunks, STEPS.value))
        return self.carries.new_empty(x.transpose(1, 2).shape).copy_(x.transpose(1, 2))

    def new_parts(self, grad: Tensor) -> Tensor:
        if grad.dim() < 4:
            return self.carries.new_zeros(self.spans, *reversed(grad.shape))
        sizes = self.shape.blocks_per_group, self.chunks, self.shape.padded_states, STEPS.value
        return self.carries.new_empty(self.shape.groups, *sizes)

    def add_parts(self, parts: Tensor, grad: Tensor) -> Tensor:
        if grad.dim() < 4:
            return parts.sum(0).t()
        batch, _, states, length = grad.shape
        total = parts.sum(1).transpose(1, 2).flatten(2)[:, :states, : batch * length]
        total = total.flip(2) if self.reverse else total
        return total.unflatten(2, (batch, length)).permute(2, 0, 1, 3)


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
        padded_states=ceil_div(states, block_states) * block_states,
        constant_b=inputs.B.dim() == 2,
        constant_c=inputs.C.dim() == 2,
        softplus=softplus,
    )
