"""The operator under hop and edge attention: a softmax-weighted sum over each of a grid of sets."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import Checks, accumulation_dtype
from hopgt.ops.registry import Differentiable, Tensors
from hopgt.reference.edge_attention import attend, mix_rows, widen
from hopgt.reference.random import dropout_threshold
from hopgt.sets import Sets, unpack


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
    inputs: Inputs,
    sets: Sets,
    labels: Labels,
    num_nodes: int | None,
    negative_slope: float,
    dropout: float,
    backend: str,
) -> Tensor:
    """[T, S, H, Dv], in the dtype of `v`. `num_nodes` is that of sets that were made earlier."""
    q, k, v, *tables = inputs
    tensors: Any = q, k, None if v is k else v, *tables, *sets, *labels
    scalars: Any = num_nodes, float(negative_slope), float(dropout), backend
    return _operator(_Arguments(*tensors, *scalars))[0]


class _Arguments(NamedTuple):
    """The fields of `Inputs`, `Sets` and `Labels`, and the settings."""

    q: Tensor
    k: Tensor
    v: Tensor | None  # Without it, k serves as both, and backward adds to one gradient.
    att: Tensor
    type_emb: Tensor | None
    edge_emb: Tensor | None
    edge_attr: Tensor | None
    counts: Tensor
    starts: Tensor
    members: Tensor
    bitmaps: Tensor
    row_type: Tensor | None
    node_type: Tensor | None
    edge_starts: Tensor | None
    edge_type: Tensor | None
    edge_ids: Tensor | None
    seed: Tensor | None
    num_nodes: int | None
    negative_slope: float
    dropout: float
    backend: str

    def values(self) -> Tensor:
        return self.k if self.v is None else self.v

    def group(self, kind: Any) -> Any:
        fields = (getattr(self, name) for name in kind._fields)
        return kind(*(None if x is None else x.contiguous() for x in fields))


def _reference(a: _Arguments) -> Tensors:
    (rows, hops), tokens = a.counts.shape, []
    for hop in range(hops):
        row = torch.arange(rows, device=a.counts.device)
        member = unpack(a.group(Sets), row * hops + hop, a.k.shape[0])
        row, ids, e = row.repeat_interleave(a.counts[:, hop]), member, None
        if a.edge_ids is not None:
            ids = a.edge_ids[: len(member)]
        if a.edge_emb is not None and hop == (hops > 1):
            e = widen(a.edge_emb) if a.edge_attr is None else mix_rows(a.edge_emb, a.edge_attr)
            e = e[ids if a.edge_type is None else a.edge_type]
        if a.type_emb is not None and a.row_type is not None and a.node_type is not None:
            e = widen(a.type_emb)[a.row_type[row], a.node_type[member]] + (0 if e is None else e)
        settings = a.negative_slope, a.dropout, a.seed
        tokens.append(attend(a.q, a.k, a.values(), a.att, member, row, e, *settings, ids))
    return [torch.stack(tokens, dim=1).to(a.values().dtype)]


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _readable(x: Tensor, backend: str, any_row_stride: bool) -> Tensor:
    if backend == "native":
        x = _as(x, accumulation_dtype(x.dtype))  # This may reorder the strides.
    return x if x.is_contiguous() or (any_row_stride and x[:1].is_contiguous()) else x.contiguous()


def _problem(a: _Arguments) -> Problem:
    """The kernels take any stride between the rows of `q`, `k` and `v`, and no other."""
    tensors: Any = a[:_INPUTS]
    inputs: Any = [
        None if x is None else _readable(x, a.backend, i < 3) for i, x in enumerate(tensors)
    ]
    if a.v is None:
        inputs[2] = inputs[1]
    kept_scale = 1 / (1 - a.dropout) if a.dropout < 1 else 0.0
    settings = Settings(a.negative_slope, min(dropout_threshold(a.dropout), 2**32 - 1), kept_scale)
    return Problem(Inputs(*inputs), a.group(Sets), a.group(Labels), settings)


def _check_rows(a: _Arguments) -> None:
    """A traced program skips the callers' checks, and may be given a graph of another size."""
    per_edge = a.edge_emb if a.edge_attr is None and a.edge_type is None else a.edge_attr
    for name, x, rows in (
        ("q", a.q, a.counts.shape[0]),
        ("k", a.k, a.num_nodes),
        ("v", a.v, a.k.shape[0]),
        ("the edges' features", per_edge, a.members.shape[0]),
    ):
        if x is not None and rows is not None and x.shape[0] != rows:
            raise ValueError(Checks("attention").message(name, f"to have {rows} rows", len(x)))


def _new_outputs(a: _Arguments, training: bool) -> Tensors:
    """The result, the same unrounded, and each softmax's highest score and sum.

    Backward reads the second, so the caller may change the first in place. The last two stay exact
    apart when scores are large.
    """
    v, dtype = a.values(), accumulation_dtype(a.k.dtype)
    shape = *a.counts.shape, *v.shape[1:]
    z = v.new_empty(shape if training else 0, dtype=dtype)
    return v.new_empty(shape), z, z.new_empty((*shape[:3], 2))


def _forward(a: _Arguments, training: bool) -> Tensors:
    _check_rows(a)
    result, kept, softmax = _new_outputs(a, training)
    z = kept if training else _as(result, kept.dtype)
    if a.backend == "triton":
        import_module(_TRITON).forward(_problem(a), z, softmax)
    else:
        _native.cpu.attention_forward(_problem(a), z, softmax, torch.get_num_threads())
    return result if z is result else result.copy_(z), kept, softmax


def _backward(a: _Arguments, upstream: Tensors, saved: Tensors, needs: Sequence[bool]) -> Tensors:
    z, softmax = (x.contiguous() for x in saved)
    arguments = _problem(a), z, softmax, _as(upstream[0], z.dtype).contiguous()
    # `edge_attr` is mostly data, and its gradient is costly.
    given: Any = *a[: _INPUTS - 1], a.edge_attr if needs[-1] else None
    if a.backend == "triton":
        grads = import_module(_TRITON).backward(*arguments)
        if a.v is None:
            grads[1] += grads[2]
    else:
        grads = [None if x is None else z.new_empty(x.shape) for x in given]
        if a.v is None:
            grads[2] = grads[1]
        _native.cpu.attention_backward(*arguments, tuple(grads), torch.get_num_threads())
    pairs = zip(grads, given, strict=True)
    return [None if x is None else _as(grad, x.dtype) for grad, x in pairs]


def _flops(a: _Arguments) -> int:
    """A bitmap counts with all its columns, as a mask does in torch's attention."""
    pairs = a.members.shape[0] + a.bitmaps.shape[0] * a.k.shape[0]
    features = 0 if a.edge_attr is None else a.edge_attr.shape[1]
    return 2 * pairs * a.k.shape[1] * ((1 + features) * a.k.shape[2] + a.values().shape[2])


_INPUTS = len(Inputs._fields)
_TRITON = "hopgt.kernels.sets.attention"
_operator = Differentiable(
    "set_attention",
    _Arguments,
    inputs=_INPUTS,
    saved=2,
    kernel=_forward,
    fake=_new_outputs,
    reference=_reference,
    backward=_backward,
    flops=_flops,
)
