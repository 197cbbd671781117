"""A linear layer over many rows and few features, for which torch's BLAS is slow on some CPUs."""

from typing import Any

import torch
from torch import Tensor

from hopgt import _native
from hopgt.ops.backend import backend_for
from hopgt.ops.dispatch import differentiable

FEWEST_ROWS = 512
"""Fewer do not repay the call."""

FEATURES = range(4, 513)
"""On either side. Fewer leave the vectors empty, and more would have to be packed for the cache."""


def _beats_torch() -> bool:
    return _native.cpu.matmul_beats_mkl() and torch.backends.mkl.is_available()


def has_kernel(x: Tensor, weight: Tensor) -> bool:
    """Whether `linear` takes these, and gains."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and weight.is_cpu
        and x.dtype is weight.dtype is torch.float32
        and x.layout is weight.layout is torch.strided
        and x.dim() == 2
        and x.size(0) >= FEWEST_ROWS
        and x.size(1) == weight.size(1)
        and all(size in FEATURES for size in weight.shape)
        and not torch.is_autocast_enabled("cpu")
        and _beats_torch()
        and backend_for("edge_attention", x.device) == "native"
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, where `has_kernel(x, weight)`."""
    wanted = weight.shape[:1], x.dtype, x.device
    if bias is not None and (bias.shape, bias.dtype, bias.device) != wanted:
        return torch.nn.functional.linear(x, weight, bias)
    return _matmul(x, weight.T, bias, "native")


def _new_output(a: Tensor, b: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))


@torch.library.custom_op("hopgt::matmul", mutates_args=())
def _matmul_operator(a: Tensor, b: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    out = _new_output(a, b, bias, backend)
    bias = None if bias is None else bias.contiguous()
    _native.cpu.matmul(a, b.contiguous(), bias, out, torch.get_num_threads())
    return out


_matmul_operator.register_fake(_new_output)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    (a, b, *_), (needs_a, needs_b, *_) = inputs, ctx.needs_input_grad
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    needs_a, needs_b, needs_bias, _ = ctx.needs_input_grad
    return (
        _matmul(grad, b.T, None, "native") if needs_a else None,
        _weight_gradient(a, grad) if needs_b else None,
        grad.sum(0) if needs_bias else None,
        None,
    )


def _weight_gradient(a: Tensor, grad: Tensor) -> Tensor:
    """aᵀ · grad, in the order that has the longer or the contiguous rows on the right."""
    if a.is_contiguous() and a.size(1) >= grad.size(1):
        return _matmul(grad.T, a, None, "native").T
    return _matmul(a.T, grad, None, "native")


_matmul = differentiable(_matmul_operator, _save, _differentiate)
