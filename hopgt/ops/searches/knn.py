"""Exact K nearest neighbours, with the signatures of PyG's `knn` and `knn_graph`."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt.checks import Checks, accumulation_dtype
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Operator, Tensors
from hopgt.ops.searches.knn_inputs import check_sides, is_flipped
from hopgt.ops.searches.neighbors import Outputs, Search
from hopgt.reference.knn import search as reference_search


def knn(
    x: Tensor,
    y: Tensor,
    k: int | Tensor,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    return_distance: bool = False,
) -> Any:
    """For each query in `y`, the `k` points of `x` that are first by (distance, index).

    The distance is Σ(x − y)², summed in float64 in feature order, or 1 − x·y / (‖x‖‖y‖).

    Args:
        x: `[N, D]` points, dense or sparse.
        y: `[M, D]` queries, dense or sparse.
        k: a number, or `[M]` with one for each query. A small graph gives fewer edges.
        batch_x, batch_y: `[N]` and `[M]`, the graph of each row, in any order. The default is 0.
        cosine: use the cosine distance, which is 1 for a zero vector.
        num_workers: ignored. `torch.set_num_threads` sets the threads.
        batch_size: if given, the graphs' numbers must be below it.
        return_distance: also return the `[E]` distances, unsquared and without gradient.

    Returns:
        `[2, E]` int64: (query, point). Queries ascend, each with its nearest point first.
    """
    check = Checks("knn")
    tensors = check_sides(check, x, y, batch_x, batch_y)
    return _call(check, tensors, k, batch_size, cosine, False, False, return_distance)


def knn_graph(
    x: Tensor,
    k: int | Tensor,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    return_distance: bool = False,
) -> Any:
    """`knn(x, x, k, batch, batch)` as a graph: `[2, E]` int64, (neighbour, centre).

    Args:
        loop: let a point be its own neighbour. Without it, its duplicates still count.
        flow: `"target_to_source"` gives (centre, neighbour).
    """
    check = Checks("knn_graph")
    tensors, flip = check_sides(check, x, x, batch, batch), is_flipped(check, flow)
    return _call(check, tensors, k, batch_size, cosine, not loop, flip, return_distance)


class _Arguments(NamedTuple):
    x: Tensor
    batch_x: Tensor | None
    y: Tensor | None  # Without it the points are the queries, in the same graphs.
    batch_y: Tensor | None
    each_k: Tensor | None  # [] or [M], in place of `k`.
    k: int
    batch_size: int | None
    backend: str
    cosine: bool
    skip_self: bool
    flip: bool
    return_distance: bool

    def queries(self) -> Tensor:
        return self.x if self.y is None else self.y

    def distance_dtype(self) -> torch.dtype:
        return accumulation_dtype(torch.promote_types(self.x.dtype, self.queries().dtype))


def _call(check: Checks, tensors: Any, k: Any, batch_size: Any, *flags: bool) -> Any:
    name, x, y = check.operator_name, tensors[0], tensors[2]
    counts: Any = k, 0
    if not isinstance(k, Tensor):
        counts = None, k if isinstance(k, torch.SymInt) else check.integer("k", k)
    elif k.dim() > 0:
        check.indices("k", k, [(x if y is None else y).shape[0]])
    batch_size = None if batch_size is None else check.integer("batch_size", batch_size)
    settings: Any = batch_size, backend_for(name, x.device), *[bool(flag) for flag in flags]
    arguments = _Arguments(*tensors, *counts, *settings)
    edges, distances = (_knn if name == "knn" else _knn_graph)(arguments)
    return (edges, distances) if arguments.return_distance else edges


def _search(name: str, a: _Arguments) -> Tensors:
    check = Checks(name)
    search = Search(check, *a[:4], a.batch_size, skip_self=a.skip_self, cosine=a.cosine)
    k = a.k if a.each_k is None else a.each_k
    if isinstance(k, Tensor) and k.dim() == 0:
        k = check.integer("k", k)
    plan = search.plan(k)
    search.check_fits(plan.edges, "a smaller k")
    if a.backend == "reference":
        search.measure()
        sides = search.x, search.y, k, search.batch_x, search.batch_y
        edges, lengths = reference_search(*sides, a.cosine, a.skip_self)
        return edges.flip(0) if a.flip else edges, lengths if a.return_distance else lengths[:0]
    edges = plan.counts.new_empty(2, plan.edges)
    distances = edges.new_empty(plan.edges * a.return_distance, dtype=a.distance_dtype())
    queries, neighbors = edges.unbind()[:: -1 if a.flip else 1]
    search.run(plan, Outputs(queries, neighbors, distances if a.return_distance else None))
    return edges, distances


def _fake(a: _Arguments) -> Tensors:
    if a.batch_x is None and a.batch_y is None and a.each_k is None:
        available = torch.sym_max(a.x.shape[0] - int(a.skip_self), 0)
        size = a.queries().shape[0] * torch.sym_min(a.k, available)
    else:
        size = torch.library.get_ctx().new_dynamic_size()
    edges = torch.empty(2, size, dtype=torch.int64, device=a.x.device)
    return edges, edges.new_empty(size if a.return_distance else 0, dtype=a.distance_dtype())


def _flops(a: _Arguments) -> int:
    """Counts a distance for every pair, ignoring the batches."""
    return 2 * a.x.numel() * a.queries().shape[0]


_knn, _knn_graph = (
    Operator(name, _Arguments, outputs=2, kernel=partial(_search, name), fake=_fake, flops=_flops)
    for name in ("knn", "knn_graph")
)
