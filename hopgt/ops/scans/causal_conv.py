"""The convolution that precedes the scan in a Mamba block."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from hopgt import _native, reference
from hopgt.checks import Checks, accumulation_dtype
from hopgt.ops.backend import backend_for
from hopgt.ops.dispatch import differentiable, direct
from hopgt.ops.scans.packing import check_offsets, count_sequences, kernel_offsets


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
) -> Tensor:
    """`y_t = silu(bias + Σ_lag weight[:, −1 − lag] x_{t − lag})`, within each sequence.

    It runs on the back end of `selective_scan`.

    Args:
        x: `[b, d, L]`, with any strides.
        weight: `[d, width]`.
        bias: `[d]`.
        cu_seqlens: as in `selective_scan`.
        reverse: whether to read `x_{t + lag}` instead, as if each sequence were flipped.

    Returns:
        `y`, with the shape, dtype and memory order of `x`.
    """
    checks = Checks("causal_conv")
    checks.floats("x", x, ["b", "d", "L"])
    checks.floats("weight", weight, [x.shape[1], "width"], like=x)
    if weight.shape[1] == 0:
        raise ValueError(checks.message("weight", "to have a width of at least 1", 0))
    if bias is not None:
        checks.floats("bias", bias, [x.shape[1]], like=x)
    count_sequences(checks, cu_seqlens, x.shape[0])
    backend = backend_for("selective_scan", x.device)
    if backend == "reference":
        check_offsets("causal_conv", cu_seqlens, x.shape[2])
        return reference.causal_conv(x, weight, bias, cu_seqlens=cu_seqlens, reverse=reverse)
    return _forward(x, weight, bias, kernel_offsets(cu_seqlens), bool(reverse), backend)


@torch.library.custom_op("hopgt::causal_conv", mutates_args=())
def _forward_operator(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    reverse: bool,
    backend: str,
) -> Tensor:
    check_offsets("causal_conv", cu_seqlens, x.shape[2])
    y = torch.empty_like(x)
    if x.numel():
        arguments = (x, weight, bias, cu_seqlens, reverse, y)
        if backend == "triton":
            import_module("hopgt.kernels.scans.causal_conv").forward(*arguments)
        else:
            _native.cpu.causal_conv_forward(*arguments, torch.get_num_threads())
    return y


@_forward_operator.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


def _new_gradients(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the parameters are at least float32, since autograd narrows them as needed."""
    dtype = accumulation_dtype(x.dtype)
    grad_weight = x.new_zeros(weight.shape, dtype=dtype)
    return torch.empty_like(x), grad_weight, x.new_zeros(x.shape[1], dtype=dtype)


@torch.library.custom_op("hopgt::causal_conv_backward", mutates_args=())
def _backward_operator(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    reverse: bool,
    grad_y: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    grads = _new_gradients(x, weight)
    if x.numel():
        arguments = (x, weight, bias, cu_seqlens, reverse, grad_y, *grads)
        if backend == "triton":
            import_module("hopgt.kernels.scans.causal_conv").backward(*arguments)
        else:
            _native.cpu.causal_conv_backward(*arguments, torch.get_num_threads())
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.reverse, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, cu_seqlens = ctx.saved_tensors
    *grads, grad_bias = _backward(x, weight, bias, cu_seqlens, ctx.reverse, grad_y, ctx.backend)
    return *grads, None if bias is None else grad_bias, None, None, None


_backward_operator.register_fake(_new_gradients)
_forward = differentiable(_forward_operator, _save, _differentiate)
_backward = direct(_backward_operator)
