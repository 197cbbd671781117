"""The convolution that precedes the scan in a Mamba block."""

from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from hopgt import _native, reference
from hopgt.checks import Checks, accumulation_dtype
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Differentiable, Tensors
from hopgt.ops.scans.packing import checked_offsets, count_sequences, own_offsets


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
) -> Tensor:
    """`y_t = silu(bias + Σ_lag weight[:, −1 − lag] x_{t − lag})`, within each sequence.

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
    backend = backend_for("causal_conv", x.device)
    arguments = _Arguments(x, weight, bias, own_offsets(cu_seqlens), bool(reverse), backend)
    return (_reference if backend == "reference" else _operator)(arguments)[0]


class _Arguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    cu_seqlens: Tensor | None
    reverse: bool
    backend: str

    def offsets(self) -> Tensor | None:
        return checked_offsets("causal_conv", self.cu_seqlens, self.x.shape[2])


def _reference(a: _Arguments) -> Tensors:
    return [reference.causal_conv(a.x, a.weight, a.bias, cu_seqlens=a.offsets(), reverse=a.reverse)]


def _launch(direction: str, a: _Arguments, *tensors: Tensor) -> None:
    arguments = a.x, a.weight, a.bias, a.offsets(), a.reverse, *tensors
    if a.x.numel() and a.backend == "triton":
        getattr(import_module("hopgt.kernels.scans.causal_conv"), direction)(*arguments)
    elif a.x.numel():
        getattr(_native.cpu, f"causal_conv_{direction}")(*arguments, torch.get_num_threads())


def _forward(a: _Arguments, training: bool) -> Tensors:
    y = torch.empty_like(a.x)
    _launch("forward", a, y)
    return [y]


def _backward(a: _Arguments, upstream: Tensors, saved: Tensors, needs: Sequence[bool]) -> Tensors:
    grad_x, dtype = torch.empty_like(a.x), accumulation_dtype(a.x.dtype)
    grad_weight = a.x.new_zeros(a.weight.shape, dtype=dtype)
    grad_bias = a.x.new_zeros(a.x.shape[1], dtype=dtype)
    _launch("backward", a, upstream[0], grad_x, grad_weight, grad_bias)
    grad_weight = torch.empty_like(a.weight).copy_(grad_weight)
    return grad_x, grad_weight, None if a.bias is None else grad_bias.to(a.bias.dtype)


_operator = Differentiable(
    "causal_conv",
    _Arguments,
    inputs=3,
    kernel=_forward,
    fake=lambda a, training: [torch.empty_like(a.x)],
    reference=_reference,
    backward=_backward,
    fake_gradient=torch.empty_like,
    flops=lambda a: 2 * a.x.numel() * a.weight.shape[1],
)
