"""A matrix product with one weight for each run of rows, as R-GCN has one for each relation."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hopgt.checks import accumulation_dtype
from hopgt.ops import linear
from hopgt.ops.registry import Differentiable, Tensors
from hopgt.ops.sets.prepare_edges import length


def segment_matmul(x: Tensor, weight: Tensor, bounds: Tensor, owners: Tensor, rows: int) -> Tensor:
    """y[owners[i]] += x[i] · block_diag(weight[r]), for each run r and its rows i.

    Args:
        x: [n, blocks · inputs].
        weight: [runs, blocks, inputs, outputs], in the dtype of `x`.
        bounds: int64 [runs + 1] on the CPU, from 0 to n.
        owners: int64 [n], below `rows` and distinct within a run.

    Returns:
        [rows, blocks · outputs], in at least float32.
    """
    return _operator(_Arguments(x, weight, bounds, owners, length(x, rows)))[0]


class _Arguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bounds: Tensor
    owners: Tensor
    rows: Tensor  # See `length`.

    def runs(self, step: int = 2**62) -> Iterator[tuple[int, slice]]:
        for run, (begin, end) in enumerate(pairwise(self.bounds.tolist())):
            for first in range(begin, end, max(step, 1)):
                yield run, slice(first, min(first + step, end))


def _by_block(x: Tensor, weight: Tensor) -> Tensor:
    """Here and below, `weight` is one run's."""
    return x.unflatten(1, (len(weight), -1)).transpose(0, 1)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return (_by_block(x, weight) @ weight).transpose(0, 1).flatten(1)


def _gains(x: Tensor, weight: Tensor) -> bool:
    is_dense = len(weight) == 1 and weight.numel() > 0
    return is_dense and linear.suits_kernel(x) and linear.has_kernel()


def _zeros(a: _Arguments) -> Tensor:
    shape = a.rows.shape[0], a.weight.shape[1] * a.weight.shape[3]
    return a.x.new_zeros(shape, dtype=accumulation_dtype(a.x.dtype))


def _reference(a: _Arguments) -> Tensors:
    # Torch 2.8 has no `tolist` under the derivatives of `torch.func`.
    runs = a.x.split([int(size) for size in a.bounds.diff()])
    products = torch.cat([_product(x, weight) for x, weight in zip(runs, a.weight, strict=True)])
    zeros = _zeros(a)
    return [zeros.index_add(0, a.owners, products.to(zeros.dtype))]


def _forward(a: _Arguments, training: bool) -> Tensors:
    y = _zeros(a)
    for run, rows in a.runs():
        x, weight = a.x[rows], a.weight[run]
        if _gains(x, weight):
            linear.matmul(x, weight[0], y, y, out_rows=a.owners[rows].contiguous())
        else:
            y.index_add_(0, a.owners[rows], _product(x, weight).to(y.dtype))
    return [y]


def _backward(a: _Arguments, upstream: Tensors, saved: Tensors, needs: Sequence[bool]) -> Tensors:
    grad_x = a.x.new_empty(a.x.shape) if needs[0] else None
    grad_weight = upstream[0].new_zeros(a.weight.shape)
    # On the CPU, the gathered rows stay in the cache for both products.
    step = max(linear.CPU_STEP // max(upstream[0].size(1), 1), 1) if a.x.is_cpu else len(a.x)
    scratch = upstream[0].new_empty((min(step, len(upstream[0])), upstream[0].size(1)))
    for run, rows in a.runs(step):
        x, weight = a.x[rows], a.weight[run]
        grad = torch.index_select(upstream[0], 0, a.owners[rows], out=scratch[: len(x)]).to(x.dtype)
        gains = _gains(x, weight)
        if grad_x is not None and gains:
            linear.matmul(grad, weight[0].T, out=grad_x[rows])
        elif grad_x is not None:
            grad_x[rows] = _product(grad, weight.mT)
        if needs[1] and gains:
            grad_weight[run] += linear.layer_gradients(x, grad)[0].T
        elif needs[1]:
            grad_weight[run] += _by_block(x, weight).mT @ _by_block(grad, weight)
    return grad_x, grad_weight.to(a.weight.dtype)


_operator = Differentiable(
    "segment_matmul",
    _Arguments,
    inputs=2,
    kernel=_forward,
    fake=lambda a, training: [_zeros(a)],
    reference=_reference,
    backward=_backward,
    flops=lambda a: 2 * a.x.numel() * a.weight.shape[3],
)
