"""Linear layers on hopgt's own matrix product, for CPUs on which torch's MKL is slow."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import Checks
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Differentiable, Tensors
from hopgt.ops.sets.aggregate import aggregate
from hopgt.ops.sets.prepare_edges import as_edges
from hopgt.tracing import is_recorded

FEWEST_ROWS = 512
"""With fewer rows, the call's overhead outweighs the gain."""

FEWEST_FEATURES = 4
"""For the input and the widest output. With fewer, most SIMD lanes would be idle."""

CPU_STEP = 2**18
"""How many values to process at a time, so that they stay in the cache between two products."""

Layer = tuple[Tensor, Tensor | None]  # A weight of [outputs, inputs], and a bias.

_SLOTS = 4
_CPU = torch.device("cpu")


def _beats_torch() -> bool:
    return _native.cpu.matmul_beats_mkl() and torch.backends.mkl.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, on hopgt's kernel where that is faster."""
    return linears(x, [(weight, bias)])[0]


def linears(x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
    """Several linear layers on one input. Backward accumulates the gradient of `x` in place."""
    if x.layout is not torch.strided and x.dim() == 2:
        return _sparse_linears(x, layers)
    if not _gains(x, layers):
        return [torch.nn.functional.linear(x, *layer) for layer in layers]
    rows = x if x.dim() == 2 else x.flatten(0, -2)
    results: list[Tensor] = []
    for first in range(0, len(layers), _SLOTS):
        some = layers[first : first + _SLOTS]
        flat: Any = [t for layer in some for t in layer] + [None] * (2 * (_SLOTS - len(some)))
        results += _operator(_Arguments(rows, *flat))[: len(some)]
    return results if x.dim() == 2 else [y.unflatten(0, x.shape[:-1]) for y in results]


def _sparse_linears(x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
    """A sum of the weight's columns for each row, so that `x` is never made dense."""
    check, (rows, features) = Checks("linear"), x.shape
    if x.layout is torch.sparse_csr:
        values, columns = x.values(), x.col_indices()
        row = torch.repeat_interleave(x.crow_indices().diff(), output_size=len(columns))
    else:
        x = x.to_sparse_coo().coalesce()
        values, (row, columns) = x.values(), x.indices()
    entries = as_edges(check, torch.stack([columns, row.to(columns.dtype)]), features, rows)
    for weight, _ in layers:
        if weight.size(1) != features:
            raise ValueError(check.message("x", f"to have {weight.size(1)} columns", features))
    return [
        aggregate(weight.T, entries, "sum", weight=values, bias=bias) for weight, bias in layers
    ]


class _Arguments(NamedTuple):
    x: Tensor
    weight_0: Tensor
    bias_0: Tensor | None
    weight_1: Tensor | None
    bias_1: Tensor | None
    weight_2: Tensor | None
    bias_2: Tensor | None
    weight_3: Tensor | None
    bias_3: Tensor | None

    def each(self, function: Callable[[Tensor, Tensor | None], Tensor]) -> Tensors:
        """A slot without a weight gives an empty result."""
        slots: Any = zip(self[1::2], self[2::2], strict=True)
        return [
            self.x.new_empty(0) if weight is None else function(weight, bias)
            for weight, bias in slots
        ]


def _gains(x: Tensor, layers: Sequence[Layer]) -> bool:
    # A recorded program keeps torch's product, since it may run on another machine.
    return (
        not is_recorded()
        and type(x) in (Tensor, torch.nn.Parameter)
        and x.dim() >= 2
        and x.size(-1) >= FEWEST_FEATURES
        and x.numel() >= FEWEST_ROWS * x.size(-1)
        and suits_kernel(x)
        and all(
            weight.shape[1:] == x.shape[-1:]
            and suits_kernel(weight)
            and (bias is None or (suits_kernel(bias) and bias.shape == weight.shape[:1]))
            and weight.size(0) > 0
            for weight, bias in layers
        )
        and max(weight.size(0) for weight, _ in layers) >= FEWEST_FEATURES
        and not torch.is_autocast_enabled("cpu")
        and has_kernel()
    )


def suits_kernel(x: Tensor) -> bool:
    return x.is_cpu and x.dtype is torch.float32 and x.layout is torch.strided


def has_kernel() -> bool:
    return _beats_torch() and backend_for("edge_attention", _CPU) == "native"


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_rows: Tensor | None = None,
) -> Tensor:
    """a · b + bias, on the kernel. `bias` may be `out`. See csrc/cpu/matmul/matmul.h."""
    out = a.new_empty((a.shape[0], b.shape[1])) if out is None else out
    bias = None if bias is None else bias.contiguous()
    _native.cpu.matmul(a, b.contiguous(), bias, out, out_rows, torch.get_num_threads())
    return out


def layer_gradients(x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the weight and the bias. The wider operand goes on the kernel's right."""
    if x.is_contiguous() and x.size(1) > grad.size(1):
        return matmul(grad.T, x), grad.sum(0)
    both = matmul(x.T, grad, out=x.new_empty((x.size(1) + 1, grad.size(1))))
    return both[:-1].T.clone(memory_format=torch.contiguous_format), both[-1].clone()


def _backward(a: _Arguments, upstream: Tensors, saved: Tensors, needs: Sequence[bool]) -> Tensors:
    grad_x: Tensor | None = None
    grads: list[Any] = []
    slots: Any = zip(upstream, a[1::2], needs[1::2], needs[2::2], strict=True)
    for grad, weight, needs_weight, needs_bias in slots:
        if grad is None and weight is not None:
            grad = weight.new_zeros(()).expand(len(a.x), len(weight))
        if needs[0] and weight is not None:
            grad_x = matmul(grad, weight, grad_x, grad_x)
        grads += layer_gradients(a.x, grad) if needs_weight or needs_bias else (None, None)
    return grad_x, *grads


_operator = Differentiable(
    "linear",
    _Arguments,
    inputs=len(_Arguments._fields),
    results=_SLOTS,
    kernel=lambda a, training: a.each(lambda weight, bias: matmul(a.x, weight.T, bias)),
    fake=lambda a, training: a.each(
        lambda weight, _: a.x.new_empty((a.x.shape[0], weight.shape[0]))
    ),
    reference=lambda a: a.each(lambda weight, bias: torch.nn.functional.linear(a.x, weight, bias)),
    backward=_backward,
    flops=lambda a: sum(
        2 * a.x.shape[0] * weight.numel() for weight in a[1::2] if weight is not None
    ),
)
