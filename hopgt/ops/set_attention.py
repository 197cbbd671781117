"""The operator under hop and edge attention: a softmax-weighted sum over each of a grid of sets."""

from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import Checks, accumulation_dtype
from hopgt.reference.random import dropout_threshold
from hopgt.sets import Sets


class Inputs(NamedTuple):
    """The differentiable arguments, or their gradients."""

    q: Tensor  # [T, H, D]
    k: Tensor  # [N, H, D]
    v: Tensor  # [N, H, Dv]
    att: Tensor  # [H, D]
    type_emb: Tensor | None  # [types, types, H, D]
    edge_emb: Tensor | None  # [rows, H, D], for the direct set only


class Labels(NamedTuple):
    """What picks a pair's embeddings and dropout mask. All are contiguous int64.

    The direct set of a row is its hop 1, or its only set. It is always a list.
    """

    row_type: Tensor | None  # [T], with type_emb
    node_type: Tensor | None  # [N], with type_emb
    edge_starts: Tensor | None  # [T]: where a row's direct set starts in the next two
    edge_type: Tensor | None  # The row of edge_emb. Without it the row is the edge id.
    edge_ids: Tensor | None  # Distinct. Where given, dropout hashes them instead of the members.
    seed: Tensor | None  # [1], with dropout


class Settings(NamedTuple):
    negative_slope: float
    drop_below: int  # A weight is dropped where its 32 random bits are below this,
    kept_scale: float  # and multiplied by this elsewhere.


class Problem(NamedTuple):
    inputs: Inputs
    sets: Sets  # [T, S]
    labels: Labels
    settings: Settings


def check_inputs(
    check: Checks, q: Tensor, k: Tensor, v: Tensor, att: Tensor, slope: float, dropout: float
) -> None:
    check.floats("q", q, ["T", "H", "D"])
    check.floats("k", k, ["N", *q.shape[1:]], like=q)
    check.floats("v", v, [*k.shape[:2], "Dv"], like=q)
    check.floats("att", att, q.shape[1:], like=q)
    check.number("negative_slope", slope, -1e30, 1e30)
    check.number("dropout", dropout, 0, 1)


def set_attention(
    inputs: Inputs, sets: Sets, labels: Labels, negative_slope: float, dropout: float, backend: str
) -> Tensor:
    """[T, S, H, Dv], in the dtype of `v`."""
    z, _ = _forward(*inputs, *sets, *labels, float(negative_slope), float(dropout), backend)
    return z.to(inputs.v.dtype)


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor att, Tensor? type_emb, Tensor? edge_emb, "
    "Tensor counts, Tensor starts, Tensor members, Tensor bitmaps, "
    "Tensor? row_type, Tensor? node_type, Tensor? edge_starts, Tensor? edge_type, "
    "Tensor? edge_ids, Tensor? seed, float negative_slope, float dropout, str backend"
)


def _parse(arguments: tuple[Any, ...]) -> tuple[Problem, Any]:
    *tensors, negative_slope, dropout, backend = arguments
    kept_scale = 1 / (1 - dropout) if dropout < 1 else 0.0
    settings = Settings(negative_slope, min(dropout_threshold(dropout), 2**32 - 1), kept_scale)
    problem = Problem(Inputs(*tensors[:6]), Sets(*tensors[6:10]), Labels(*tensors[10:]), settings)
    return problem, import_module("hopgt.kernels.attention") if backend == "triton" else _Cpu


def _new_outputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    """z, and each softmax's highest score and sum: apart, they stay exact when scores are large."""
    v, counts = arguments[2], arguments[6]
    dtype = accumulation_dtype(v.dtype)
    z = v.new_empty(*counts.shape, *v.shape[1:], dtype=dtype)
    return z, v.new_empty(*counts.shape, v.size(1), 2, dtype=dtype)


@torch.library.custom_op(
    "hopgt::set_attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)"
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem, kernels = _parse(arguments)
    z, softmax = _new_outputs(*arguments)
    kernels.forward(problem, z, softmax)
    return z, softmax


@torch.library.custom_op(
    "hopgt::set_attention_backward",
    mutates_args=(),
    schema=f"(Tensor dz, Tensor z, Tensor softmax, {_ARGUMENTS}) -> Tensor[]",
)
def _backward(dz: Tensor, z: Tensor, softmax: Tensor, *arguments: Any) -> list[Tensor]:
    problem, kernels = _parse(arguments)
    grads = kernels.backward(problem, z, softmax, dz.contiguous())
    return [
        grad.to(x.dtype) for grad, x in zip(grads, problem.inputs, strict=True) if x is not None
    ]


_forward.register_fake(_new_outputs)


@_backward.register_fake
def _(dz: Tensor, z: Tensor, softmax: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:6] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:-3])
    ctx.scalars = inputs[-3:]


def _differentiate(ctx: Any, dz: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    z, softmax, *tensors = ctx.saved_tensors
    grads = iter([] if dz is None else _backward(dz, z, softmax, *tensors, *ctx.scalars))
    return tuple(None if x is None else next(grads, None) for x in (*tensors, *ctx.scalars))


_forward.register_autograd(_differentiate, setup_context=_save)


class _Cpu:
    """The C++ kernels. They read float32 or float64; `q`, `k` and `v` need unit channel stride."""

    @staticmethod
    def forward(problem: Problem, z: Tensor, softmax: Tensor) -> None:
        problem = _Cpu.readable(problem, z.dtype)
        _native.cpu.attention_forward(problem, z, softmax, torch.get_num_threads())

    @staticmethod
    def backward(problem: Problem, z: Tensor, softmax: Tensor, dz: Tensor) -> tuple[Any, ...]:
        problem = _Cpu.readable(problem, z.dtype)
        grads = tuple(None if x is None else x.new_empty(x.shape) for x in problem.inputs)
        _native.cpu.attention_backward(problem, z, softmax, dz, grads, torch.get_num_threads())
        return grads

    @staticmethod
    def readable(problem: Problem, dtype: torch.dtype) -> Problem:
        widened = [x.to(dtype) for x in problem.inputs[:3]]  # This may reorder the strides.
        rows = [x if x.stride(2) == 1 else x.contiguous() for x in widened]
        tables = [None if x is None else x.contiguous().to(dtype) for x in problem.inputs[3:]]
        return problem._replace(inputs=Inputs._make([*rows, *tables]))
