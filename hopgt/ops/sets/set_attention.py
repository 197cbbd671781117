"""The operator under hop and edge attention: a softmax-weighted sum over each of a grid of sets."""

from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import Checks, accumulation_dtype
from hopgt.ops.dispatch import differentiable, direct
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
    edge_attr: Tensor | None = None  # [E, rows]: each edge's mix of those rows. Not for Triton.


class Labels(NamedTuple):
    """What picks a pair's embeddings and dropout mask. All are contiguous int64.

    The direct set of a row is its hop 1, or its only set. It is always a list.
    """

    row_type: Tensor | None  # [T], with type_emb
    node_type: Tensor | None  # [N], with type_emb
    edge_starts: Tensor | None  # [T] or [T, 1]: where a row's direct set starts in the next two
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
    _, heads, width = q.shape
    check.floats("k", k, ["N", heads, width], like=q)
    check.floats("v", v, [k.shape[0], heads, "Dv"], like=q)
    check.floats("att", att, [heads, width], like=q)
    check.number("negative_slope", slope, -1e30, 1e30)
    check.number("dropout", dropout, 0, 1)


def set_attention(
    inputs: Inputs, sets: Sets, labels: Labels, negative_slope: float, dropout: float, backend: str
) -> Tensor:
    """[T, S, H, Dv], in the dtype of `v`."""
    q, k, v, *tables = inputs
    scalars = float(negative_slope), float(dropout), backend
    # Without v, k serves as both, and backward adds to one gradient.
    z, _ = _forward(q, k, None if v is k else v, *tables, *sets, *labels, *scalars)
    return _as(z, v.dtype)


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor? v, Tensor att, Tensor? type_emb, Tensor? edge_emb, "
    "Tensor? edge_attr, Tensor counts, Tensor starts, Tensor members, Tensor bitmaps, "
    "Tensor? row_type, Tensor? node_type, Tensor? edge_starts, Tensor? edge_type, "
    "Tensor? edge_ids, Tensor? seed, float negative_slope, float dropout, str backend"
)
_INPUTS = len(Inputs._fields)


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _readable(x: Tensor, backend: str, any_row_stride: bool) -> Tensor:
    if backend == "native":
        x = _as(x, accumulation_dtype(x.dtype))  # This may reorder the strides.
    return x if x.is_contiguous() or (any_row_stride and x[:1].is_contiguous()) else x.contiguous()


def _parse(arguments: tuple[Any, ...]) -> Problem:
    """The kernels take any stride between the rows of `q`, `k` and `v`, and no other."""
    *tensors, negative_slope, dropout, backend = arguments
    inputs: list[Any] = [
        None if x is None else _readable(x, backend, i < 3) for i, x in enumerate(tensors[:_INPUTS])
    ]
    if inputs[2] is None:
        inputs[2] = inputs[1]
    kept_scale = 1 / (1 - dropout) if dropout < 1 else 0.0
    settings = Settings(negative_slope, min(dropout_threshold(dropout), 2**32 - 1), kept_scale)
    sets, labels = tensors[_INPUTS : _INPUTS + 4], tensors[_INPUTS + 4 :]
    return Problem(Inputs(*inputs), Sets(*sets), Labels(*labels), settings)


def _new_outputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    """z, and each softmax's highest score and sum: apart, they stay exact when scores are large."""
    _, k, v = arguments[:3]
    (rows, sets), (_, heads, width) = arguments[_INPUTS].shape, (k if v is None else v).shape
    z = k.new_empty((rows, sets, heads, width), dtype=accumulation_dtype(k.dtype))
    return z, z.new_empty((rows, sets, heads, 2))


@torch.library.custom_op(
    "hopgt::set_attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)"
)
def _forward_operator(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = _parse(arguments)
    z, softmax = _new_outputs(*arguments)
    if arguments[-1] == "triton":
        import_module("hopgt.kernels.sets.attention").forward(problem, z, softmax)
    else:
        _native.cpu.attention_forward(problem, z, softmax, torch.get_num_threads())
    return z, softmax


def _differentiated(arguments: tuple[Any, ...], for_attr: bool) -> tuple[Any, ...]:
    """The `Inputs`. The last, `edge_attr`, is mostly data, and its gradient is costly."""
    return *arguments[: _INPUTS - 1], arguments[_INPUTS - 1] if for_attr else None


@torch.library.custom_op(
    "hopgt::set_attention_backward",
    mutates_args=(),
    schema=f"(Tensor dz, Tensor z, Tensor softmax, bool for_attr, {_ARGUMENTS}) -> Tensor[]",
)
def _backward_operator(
    dz: Tensor, z: Tensor, softmax: Tensor, for_attr: bool, *arguments: Any
) -> list[Tensor]:
    """The gradients of those `_differentiated` inputs that are not None."""
    given = _differentiated(arguments, for_attr)
    saved = _parse(arguments), z, softmax, dz.contiguous()
    if arguments[-1] == "triton":
        grads = import_module("hopgt.kernels.sets.attention").backward(*saved)
        if given[2] is None:
            grads[1] += grads[2]
    else:
        grads = [None if x is None else z.new_empty(x.shape) for x in given]
        if given[2] is None:
            grads[2] = grads[1]
        _native.cpu.attention_backward(*saved, tuple(grads), torch.get_num_threads())
    return [_as(grad, x.dtype) for grad, x in zip(grads, given, strict=True) if x is not None]


_forward_operator.register_fake(_new_outputs)


@_backward_operator.register_fake
def _(dz: Tensor, z: Tensor, softmax: Tensor, for_attr: bool, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in _differentiated(arguments, for_attr) if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:-3])
    ctx.scalars = inputs[-3:]


def _differentiate(ctx: Any, dz: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    z, softmax, *tensors = ctx.saved_tensors
    for_attr = ctx.needs_input_grad[_INPUTS - 1]
    grads = iter([] if dz is None else _backward(dz, z, softmax, for_attr, *tensors, *ctx.scalars))
    return *[None if x is None else next(grads, None) for x in tensors], None, None, None


_forward = differentiable(_forward_operator, _save, _differentiate)
_backward = direct(_backward_operator)
