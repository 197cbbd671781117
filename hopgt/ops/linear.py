"""A linear layer over many rows and few features, for which torch's BLAS is slow on some CPUs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Differentiable, Tensors
from hopgt.tracing import is_recorded

FEWEST_ROWS = 512
"""Fewer do not repay the call."""

FEATURES = range(4, 513)
"""On either side. Fewer leave the vectors empty, and more would have to be packed for the cache."""


def _beats_torch() -> bool:
    return _native.cpu.matmul_beats_mkl() and torch.backends.mkl.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, on hopgt's kernel where that gains."""
    if not _gains(_Arguments(x, weight, bias)):
        return torch.nn.functional.linear(x, weight, bias)
    if x.dim() == 2:
        return _operator(_Arguments(x, weight, bias))[0]
    return _operator(_Arguments(x.flatten(0, -2), weight, bias))[0].unflatten(0, x.shape[:-1])


class _Arguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None


def _gains(a: _Arguments) -> bool:
    # A recorded program keeps torch's product, since it may run on another machine.
    return (
        not is_recorded()
        and type(a.x) in (Tensor, torch.nn.Parameter)
        and a.x.dim() >= 2
        and a.x.numel() >= FEWEST_ROWS * a.x.size(-1)
        and all(t is None or (t.is_cpu and t.dtype is torch.float32) for t in a)
        and a.x.layout is a.weight.layout is torch.strided
        and a.weight.shape[1:] == a.x.shape[-1:]
        and (a.bias is None or a.bias.shape == a.weight.shape[:1])
        and all(size in FEATURES for size in a.weight.shape)
        and not torch.is_autocast_enabled("cpu")
        and _beats_torch()
        and backend_for("edge_attention", a.x.device) == "native"
    )


def _reference(a: _Arguments) -> Tensors:
    return [torch.nn.functional.linear(*a)]


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    out = a.new_empty((a.shape[0], b.shape[1]))
    bias = None if bias is None else bias.contiguous()
    _native.cpu.matmul(a, b.contiguous(), bias, out, torch.get_num_threads())
    return out


def _backward(a: _Arguments, upstream: Tensors, saved: Tensors, needs: Sequence[bool]) -> Tensors:
    (grad,), (needs_x, needs_weight, needs_bias) = upstream, needs
    return (
        _matmul(grad, a.weight) if needs_x else None,
        _weight_gradient(a.x, grad) if needs_weight else None,
        grad.sum(0) if needs_bias else None,
    )


def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """gradᵀ · x, in the order that has the longer or the contiguous rows on the right."""
    if x.is_contiguous() and x.size(1) >= grad.size(1):
        return _matmul(grad.T, x)
    return _matmul(x.T, grad).T.contiguous()


_operator = Differentiable(
    "linear",
    _Arguments,
    inputs=3,
    kernel=lambda a, training: [_matmul(a.x, a.weight.T, a.bias)],
    fake=lambda a, training: [a.x.new_empty((a.x.shape[0], a.weight.shape[0]))],
    reference=_reference,
    backward=_backward,
    flops=lambda a: 2 * a.x.shape[0] * a.weight.numel(),
)
