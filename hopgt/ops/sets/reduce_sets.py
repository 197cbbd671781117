"""The forward and backward that all attention and aggregation operators register.

Each reduces over a [T, S] grid of sets: T targets (rows), with one set each for edges and K + 1 for
hop sets. The "policy" names the score or the reduction.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import Checks, accumulation_dtype
from hopgt.edges import Grouping
from hopgt.ops.registry import Differentiable, Tensors
from hopgt.reference.pairs import SCORES, Inputs, edge_pairs, hop_pairs, reduce_pairs
from hopgt.reference.random import dropout_threshold
from hopgt.sets import Sets

_TRITON = "hopgt.kernels.sets.reduce_sets"


class Labels(NamedTuple):
    """What picks a pair's embeddings and dropout mask.

    The direct set of a row is its hop 1, or its only set. It is always a list.
    """

    row_type: Tensor | None  # [T], with type_emb
    node_type: Tensor | None  # [N], with type_emb
    edge_starts: Tensor | None  # [T] or [T, 1]: a direct set's first edge, or its place in edge_ids
    edge_type: Tensor | None  # Each edge's row of edge_emb. Without it the row is the edge.
    edge_ids: Tensor | None  # Where given, dropout hashes the edges and not the members.
    seed: Tensor | None  # [1], with dropout


class Settings(NamedTuple):
    policy: str
    loops: int  # If not negative, self-loops are replaced by one for each of the first rows.
    negative_slope: float
    drop_below: int  # A weight is dropped where its 32 random bits are below this,
    kept_scale: float  # and multiplied by this elsewhere.


class Problem(NamedTuple):
    """The kernels' arguments. All are contiguous, but `q`, `k` and `v` have any row stride."""

    inputs: Inputs
    sets: Sets  # [T, S]
    labels: Labels
    settings: Settings


class Arguments(NamedTuple):
    # `Inputs`. With `q` and without `k`, `v` serves as both, and backward adds to one gradient.
    q: Tensor | None
    k: Tensor | None
    v: Tensor
    att: Tensor | None
    type_emb: Tensor | None
    edge_emb: Tensor | None
    edge_attr: Tensor | None
    weight: Tensor | None
    bias: Tensor | None  # [H, Dv], or the shape of the result.
    # `Sets`. Edges have no bitmaps, and a result without the axis of the hops.
    counts: Tensor
    starts: Tensor
    members: Tensor
    bitmaps: Tensor | None
    # `Labels`.
    row_type: Tensor | None
    node_type: Tensor | None
    edge_starts: Tensor | None
    edge_type: Tensor | None
    edge_ids: Tensor | None
    seed: Tensor | None
    # The `Grouping` by source, if it was prepared.
    source_counts: Tensor | None
    source_starts: Tensor | None
    source_members: Tensor | None
    source_ids: Tensor | None
    num_nodes: int | None  # Of sets that were made before the call.
    policy: str  # The name of a score, or of a reduction without one.
    self_loops: bool
    negative_slope: float
    dropout: float
    backend: str

    def inputs(self) -> Inputs:
        k = self.v if self.k is None and self.q is not None else self.k
        return Inputs(
            self.q, k, self.v, self.att, self.type_emb, self.edge_emb, self.edge_attr, self.weight
        )

    def loops(self) -> int:
        return min(self.counts.shape[0], self.v.shape[0]) if self.self_loops else -1

    def result_shape(self) -> tuple[int, ...]:
        return *self.counts.shape[: 1 if self.bitmaps is None else 2], *self.v.shape[1:]


def register(name: str) -> Differentiable[Arguments]:
    def forward(a: Arguments, training: bool) -> Tensors:
        _check_rows(Checks(name), a)
        return _forward(a, training)

    return Differentiable(
        name,
        Arguments,
        inputs=len(Inputs._fields) + 1,
        saved=2,
        kernel=forward,
        fake=_new_outputs,
        reference=reference,
        backward=_backward,
        flops=_flops,
    )


def reference(a: Arguments) -> Tensors:
    if a.bitmaps is None:
        edge_index = Grouping(a.counts, a.starts, a.members, a.edge_ids).edge_index()
        lists = edge_pairs(edge_index, a.edge_type, a.loops() if a.self_loops else None)
    else:
        sets = Sets(a.counts, a.starts, a.members, a.bitmaps.contiguous())
        lists = hop_pairs(sets, a.v.shape[0], a.row_type, a.node_type, a.edge_type)
    settings = a.counts.shape[0], a.negative_slope, a.dropout, a.seed
    z = reduce_pairs(a.policy, a.inputs(), lists, *settings).view(a.result_shape())
    return [(z if a.bias is None else z + a.bias).to(a.v.dtype)]


def _check_rows(check: Checks, a: Arguments) -> None:
    """A traced program skips the callers' checks, and may be given a graph of another size."""
    per_edge = a.edge_emb if a.edge_attr is None and a.edge_type is None else a.edge_attr
    edges = a.members.shape[0] + max(a.loops(), 0)
    for name, x, rows in (
        ("q", a.q, a.counts.shape[0]),
        ("k", a.k, a.v.shape[0]),
        ("v", a.v, a.num_nodes),
        ("the edges' features", per_edge, edges),
        ("weight", a.weight, edges),
        ("bias", a.bias if a.bias is not None and a.bias.dim() > 2 else None, a.counts.shape[0]),
    ):
        if x is not None and rows is not None and x.shape[0] != rows:
            raise ValueError(check.message(name, f"to have {rows} rows", len(x)))


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _readable(x: Tensor | None, backend: str, any_row_stride: bool = False) -> Any:
    if x is None:
        return None
    if backend == "native":
        x = _as(x, accumulation_dtype(x.dtype))  # This may reorder the strides.
    return x if x.is_contiguous() or (any_row_stride and x[:1].is_contiguous()) else x.contiguous()


def _dense(*tensors: Tensor | None) -> list[Any]:
    return [None if x is None else x.contiguous() for x in tensors]


def _problem(a: Arguments) -> Problem:
    q, k, v = (_readable(x, a.backend, any_row_stride=True) for x in (a.q, a.k, a.v))
    tables = (_readable(x, a.backend) for x in a.inputs()[3:])
    inputs = Inputs(q, v if k is None and q is not None else k, v, *tables)
    ids = (
        _as(a.edge_ids, torch.int64)
        if a.edge_ids is not None and a.backend == "native"
        else a.edge_ids
    )
    edge_starts = a.starts if a.bitmaps is None else a.edge_starts
    labels = Labels(*_dense(a.row_type, a.node_type, edge_starts, a.edge_type, ids, a.seed))
    dropped = (
        min(dropout_threshold(a.dropout), 2**32 - 1),
        1 / (1 - a.dropout) if a.dropout < 1 else 0.0,
    )
    settings = Settings(a.policy, a.loops(), a.negative_slope, *dropped)
    return Problem(
        inputs, Sets(*_dense(a.counts, a.starts, a.members, a.bitmaps)), labels, settings
    )


def _new_outputs(a: Arguments, training: bool) -> Tensors:
    """The result, a copy for backward (unrounded, without the bias), and per-set statistics.

    The copy lets the caller change the result in place. A softmax saves its highest score and its
    sum separately, which stays exact for large scores. A max or min saves its number of ties.
    """
    (heads, width), dtype = a.v.shape[1:], accumulation_dtype(a.v.dtype)
    is_linear = a.policy in ("sum", "mean")
    z = a.v.new_empty(
        (*a.counts.shape, heads, width) if training and not is_linear else 0, dtype=dtype
    )
    statistics = 2 if a.policy in SCORES else 0 if is_linear else width
    return a.v.new_empty(a.result_shape()), z, z.new_empty((*a.counts.shape, heads, statistics))


def _forward(a: Arguments, training: bool) -> Tensors:
    result, kept, statistics = _new_outputs(a, training)
    grid, bias = (*a.counts.shape, *a.v.shape[1:]), _readable(a.bias, a.backend)
    z = kept if kept.dim() > 1 else None
    if a.backend == "triton":
        import_module(_TRITON).forward(_problem(a), z, statistics, bias, result.view(grid))
        return result, kept, statistics
    wide = result.view(grid) if result.dtype == kept.dtype else kept.new_empty(grid)
    outputs = wide if z is None else z, statistics, bias, wide
    _native.cpu.sets_forward(_problem(a), outputs, torch.get_num_threads())
    if wide.dtype != result.dtype:
        result.view(grid).copy_(wide)
    return result, kept, statistics


def _backward(a: Arguments, upstream: Tensors, saved: Tensors, needs: Sequence[bool]) -> Tensors:
    problem, (kept, statistics) = _problem(a), _dense(*saved)
    dz = _readable(upstream[0], a.backend).view(*a.counts.shape, *a.v.shape[1:])
    arguments = problem, kept if kept.dim() > 1 else None, statistics, dz
    # These two rarely need gradients, which are costly, so they are skipped unless needed.
    needed = dict(zip(Inputs._fields, needs, strict=False))
    unwanted: Any = {name: None for name in ("edge_attr", "weight") if not needed[name]}
    given = a.inputs()._replace(k=a.k, **unwanted)
    if a.backend == "triton":
        by_source = None
        if a.source_counts is not None:
            by_source = Grouping(
                *_dense(a.source_counts, a.source_starts, a.source_members, a.source_ids)
            )
        given = given if needed["att"] else given._replace(att=None)
        grads = import_module(_TRITON).backward(*arguments, given, by_source)
    else:
        grads = [None if x is None else dz.new_empty(x.shape) for x in given]
        written = grads[0], grads[2] if a.k is None and a.q is not None else grads[1], *grads[2:]
        _native.cpu.sets_backward(*arguments, written, torch.get_num_threads())
    grad_bias = None
    if a.bias is not None and needs[-1]:
        grad_bias = dz.sum((0, 1)) if a.bias.dim() == 2 else dz.view(a.bias.shape).clone()
    pairs = zip([*grads, grad_bias], [*given, a.bias], strict=True)
    return [None if grad is None or x is None else _as(grad, x.dtype) for grad, x in pairs]


def _flops(a: Arguments) -> int:
    """A bitmap counts with all its columns, as a mask does in torch's attention."""
    nodes, heads, value_width = a.v.shape
    pairs = a.members.shape[0] + (0 if a.bitmaps is None else a.bitmaps.shape[0] * nodes)
    width = 0 if a.q is None else a.q.shape[2]
    features = 0 if a.edge_attr is None else a.edge_attr.shape[1]
    return 2 * pairs * heads * ((1 + features) * width + value_width)
