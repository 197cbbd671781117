"""Mamba's convolution in Triton: the back end of hopgt/ops/scans/causal_conv.py."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hopgt.checks import accumulation_dtype
from hopgt.kernels.launch import ceil_div, kernel, launch
from hopgt.kernels.scans.packed_sequences import (
    Step,
    Strided,
    build_steps,
    find_step,
    locate,
    sigmoid,
    silu_slope,
    strided,
)

_CHANNELS, _STEPS = tl.constexpr(32), tl.constexpr(32)


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    reverse: bool,
    y: Tensor,
) -> None:
    step_table = build_steps(x, cu_seqlens, reverse)
    _launch(_forward, x, weight, step_table, reverse, strided(bias), strided(y))


def backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    reverse: bool,
    grad_y: Tensor,
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
) -> None:
    step_table = build_steps(x, cu_seqlens, reverse)
    grad_sum = torch.empty_like(x, dtype=grad_bias.dtype)
    parts = grad_bias.new_empty(_chunks(x), weight.size(1) + 1, x.size(1))
    tensors = strided(bias), strided(grad_y), strided(grad_sum), parts
    _launch(_backward_to_sum, x, weight, step_table, reverse, *tensors)
    _launch(_backward_to_input, grad_sum, weight, step_table, reverse, strided(grad_x))
    total = parts.sum(0)
    grad_weight.copy_(total[:-1].T)
    grad_bias.copy_(total[-1])


def _chunks(x: Tensor) -> int:
    return ceil_div(x.size(0) * x.size(2), _STEPS.value)


def _launch(
    function: Any, x: Tensor, weight: Tensor, step_table: Tensor, reverse: bool, *tensors: Any
) -> None:
    grid = (_chunks(x) * ceil_div(x.size(1), _CHANNELS.value),)
    real = tl.float64 if accumulation_dtype(x.dtype) == torch.float64 else tl.float32
    arguments = strided(x), strided(weight), step_table, *tensors, *weight.shape
    launch(function, grid, x.device, *arguments, -1 if reverse else 1, real)


@triton.jit
def _find_tile(
    step_table: tl.tensor, D: tl.constexpr
) -> tuple[tl.tensor, Step, tl.tensor, tl.tensor]:
    blocks: tl.constexpr = (D + _CHANNELS - 1) // _CHANNELS
    program = tl.program_id(0).to(tl.int64)
    channel = program % blocks * _CHANNELS + tl.arange(0, _CHANNELS)[:, None]
    steps = find_step(step_table, program // blocks * _STEPS + tl.arange(0, _STEPS)[None, :])
    return program // blocks, steps, channel, (channel < D) & (steps.sequence >= 0)


@triton.jit
def _filter(
    x: Strided,
    weight: Strided,
    bias: Strided,
    steps: Step,
    channel: tl.tensor,
    reach: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TOWARD: tl.constexpr,
    REAL: tl.constexpr,
) -> tl.tensor:
    """bias + Σ weight[:, −1 − lag] x[time + TOWARD · lag], over the lags up to `reach`."""
    total, pointers = tl.full([_CHANNELS, _STEPS], 0, REAL), locate(x, steps, channel)
    if bias is not None:
        total += tl.load(bias.pointer + channel * bias.stride0, channel < D, 0).to(REAL)
    for lag in range(WIDTH):
        wide_lag = tl.full([], 0, tl.int64) + lag
        tap = weight.pointer + channel * weight.stride0 + (WIDTH - 1 - wide_lag) * weight.stride1
        seen = (channel < D) & (steps.sequence >= 0) & (lag <= reach)
        values = tl.load(pointers + TOWARD * wide_lag * x.stride2, seen, 0).to(REAL)
        total += tl.load(tap, channel < D, 0).to(REAL) * values
    return total


@kernel
def _forward(
    x: Strided,
    weight: Strided,
    step_table: tl.tensor,
    bias: Strided,
    y: Strided,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    DIRECTION: tl.constexpr,
    REAL: tl.constexpr,
) -> None:
    _, steps, channel, inside = _find_tile(step_table, D)
    total = _filter(x, weight, bias, steps, channel, steps.before, D, WIDTH, -DIRECTION, REAL)
    tl.store(locate(y, steps, channel), total * sigmoid(total), inside)


@kernel
def _backward_to_sum(
    x: Strided,
    weight: Strided,
    step_table: tl.tensor,
    bias: Strided,
    grad_y: Strided,
    grad_sum: Strided,
    parts: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    DIRECTION: tl.constexpr,
    REAL: tl.constexpr,
) -> None:
    """Goes back through the SiLU. `parts` gets each chunk's share of the parameters' gradients."""
    chunk, steps, channel, inside = _find_tile(step_table, D)
    total = _filter(x, weight, bias, steps, channel, steps.before, D, WIDTH, -DIRECTION, REAL)
    grad = tl.load(locate(grad_y, steps, channel), inside, 0).to(REAL)
    grad = tl.where(inside, grad * silu_slope(total, sigmoid(total)), 0)
    tl.store(locate(grad_sum, steps, channel), grad, inside)
    part, pointers = parts + chunk * (WIDTH + 1) * D + channel, locate(x, steps, channel)
    tl.store(part + WIDTH * D, tl.sum(grad, 1)[:, None], channel < D)
    for lag in range(WIDTH):
        wide_lag, seen = tl.full([], 0, tl.int64) + lag, inside & (lag <= steps.before)
        values = tl.load(pointers - DIRECTION * wide_lag * x.stride2, seen, 0).to(REAL)
        tl.store(part + (WIDTH - 1 - wide_lag) * D, tl.sum(grad * values, 1)[:, None], channel < D)


@kernel
def _backward_to_input(
    grad_sum: Strided,
    weight: Strided,
    step_table: tl.tensor,
    grad_x: Strided,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    DIRECTION: tl.constexpr,
    REAL: tl.constexpr,
) -> None:
    _, steps, channel, inside = _find_tile(step_table, D)
    grad = _filter(grad_sum, weight, None, steps, channel, steps.after, D, WIDTH, DIRECTION, REAL)
    tl.store(locate(grad_x, steps, channel), grad, inside)
