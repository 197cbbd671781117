"""A matrix product with one weight for each run of rows, as R-GCN has one for each relation."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hopgt.ops import linear
from hopgt.ops.registry import Differentiable, Tensors


def segment_matmul(x: Tensor, weight: Tensor, bounds: Tensor) -> Tensor:
    """y[bounds[r] : bounds[r + 1]] = x[the same] · block_diag(weight[r]).

    Args:
        x: [rows, blocks · inputs].
        weight: [runs, blocks, inputs, outputs], in the dtype of `x`.
        bounds: int64 [runs + 1] on the CPU, from 0 to the number of rows.
    """
    return _operator(_Arguments(x, weight, bounds))[0]


class _Arguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bounds: Tensor

    def runs(self) -> Iterator[tuple[int, slice]]:
        runs = enumerate(pairwise(self.bounds.tolist()))
        return ((run, slice(begin, end)) for run, (begin, end) in runs if begin < end)

    def by_block(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (self.weight.shape[1], -1)).transpose(0, 1)


def _reference(a: _Arguments) -> Tensors:
    parts = [
        (a.by_block(a.x[rows]) @ a.weight[run]).transpose(0, 1).flatten(1) for run, rows in a.runs()
    ]
    nothing = a.x[:0, :1] * a.weight[:0, :, 0].flatten(1)
    return [torch.cat([nothing, *parts])]


def _new_output(a: _Arguments, training: bool) -> Tensors:
    return [a.x.new_empty((a.x.shape[0], a.weight.shape[1] * a.weight.shape[3]))]


def _gains(x: Tensor, weight: Tensor) -> bool:
    """For one run, whose `weight` is [blocks, inputs, outputs]."""
    return (
        len(weight) == 1 and weight.numel() > 0 and linear.suits_kernel(x) and linear.has_kernel()
    )


def _multiply(a: _Arguments, x: Tensor, weight: Tensor, out: Tensor) -> None:
    if _gains(x, weight):
        linear.matmul(x, weight[0], out=out)
    else:
        a.by_block(out).copy_(a.by_block(x) @ weight)


def _forward(a: _Arguments, training: bool) -> Tensors:
    (y,) = _new_output(a, training)
    for run, rows in a.runs():
        _multiply(a, a.x[rows], a.weight[run], y[rows])
    return [y]


def _backward(a: _Arguments, upstream: Tensors, saved: Tensors, needs: Sequence[bool]) -> Tensors:
    (grad,), grad_x = upstream, a.x.new_empty(a.x.shape) if needs[0] else None
    grad_weight = a.weight.new_zeros(a.weight.shape)
    for run, rows in a.runs():
        if grad_x is not None:
            _multiply(a, grad[rows], a.weight[run].mT, grad_x[rows])
        if needs[1] and _gains(a.x, a.weight[run]):
            grad_weight[run] = linear.weight_gradient(grad[rows], a.x[rows])
        elif needs[1]:
            grad_weight[run] = a.by_block(a.x[rows]).mT @ a.by_block(grad[rows])
    return grad_x, grad_weight


_operator = Differentiable(
    "segment_matmul",
    _Arguments,
    inputs=2,
    kernel=_forward,
    fake=_new_output,
    reference=_reference,
    backward=_backward,
    flops=lambda a: 2 * a.x.numel() * a.weight.shape[3],
)
