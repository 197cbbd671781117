"""Exact K nearest neighbours, with the signatures of PyG's `knn` and `knn_graph`."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import Checks, accumulation_dtype
from hopgt.memory import memory_limit
from hopgt.ops import gpu
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Operator, Tensors
from hopgt.ops.searches import knn_cuda
from hopgt.ops.searches.knn_inputs import (
    Graphs,
    check_features,
    coalesced,
    kernel_features,
    magnitude,
    plan_one_graph,
    plan_search,
)
from hopgt.reference.knn import search

_FLOWS = ("source_to_target", "target_to_source")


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
    points = check_features(check, "x", x, "D")
    queries = points if y is x else check_features(check, "y", y, points.shape[1])
    for name, batch, rows in ("batch_x", batch_x, points), ("batch_y", batch_y, queries):
        if batch is not None:
            check.indices(name, batch, [rows.shape[0]])
    is_self = y is x and batch_y is batch_x
    tensors = points, batch_x, None if is_self else queries, None if is_self else batch_y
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
    points = check_features(check, "x", x, "D")
    if batch is not None:
        check.indices("batch", batch, [points.shape[0]])
    if flow not in _FLOWS:
        raise ValueError(check.message("flow", f"to be one of {_FLOWS}", repr(flow)))
    tensors, flip = (points, batch, None, None), flow == "source_to_target"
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
    check, device, is_self = Checks(name), a.x.device, a.y is None
    x = coalesced(check, "x", a.x)
    y, batch_y = (x, a.batch_x) if a.y is None else (coalesced(check, "y", a.y), a.batch_y)
    k = a.k if a.each_k is None else a.each_k
    if isinstance(k, Tensor) and k.dim() == 0:
        k = check.integer("k", k)
    elif isinstance(k, Tensor):
        check.integer("k", k.min() if len(k) else 0)

    def graphs(label: str, batch: Tensor | None, rows: Tensor) -> Graphs:
        label = label if name == "knn" else "batch"
        if batch is not None:
            check.indices(label, batch, [len(rows)])  # A traced program has not checked this.
        found = Graphs.of(batch, len(rows), device)
        if batch is not None:
            check.in_range(label, found.numbers, a.batch_size)
        return found

    if a.batch_x is None and batch_y is None and isinstance(k, int):
        plan = plan_one_graph(len(x), len(y), k, a.skip_self, device)
    else:
        of_x = graphs("batch_x", a.batch_x, x)
        plan = plan_search(of_x, of_x if is_self else graphs("batch_y", batch_y, y), k, a.skip_self)
    if 16 * plan.edges > memory_limit(device):
        raise MemoryError(f"{name}: {plan.edges:,} edges do not fit in memory; use a smaller k")

    def measure() -> float:
        """The largest absolute feature. It raises for one that is not finite."""
        return max(magnitude(check, "x", x), 0.0 if is_self else magnitude(check, "y", y))

    if a.backend == "reference":
        measure()
        edges, lengths = search(x, y, k, a.batch_x, batch_y, a.cosine, a.skip_self)
        return edges.flip(0) if a.flip else edges, lengths if a.return_distance else lengths[:0]

    # The C++ search measures dense features itself. For few queries, that halves the reading.
    dense = not (x.is_sparse or y.is_sparse)
    by_kernel = bool(dense and plan.edges and x.shape[1] and not gpu.runs_on(device))
    largest = float("nan") if by_kernel else measure()
    features = kernel_features(x, y, plan, is_self, a.cosine, keep_half=by_kernel)
    inputs = (*features, largest, a.cosine, is_self, a.skip_self, *plan[:-1])
    # The inverted index, for sparse features, exists on the CPU only.
    on_gpu = features.x.columns is None and gpu.runs_on(device)
    needs_copy = not on_gpu and device.type != "cpu"
    edges = torch.empty(2, plan.edges, dtype=torch.int64, device="cpu" if needs_copy else device)
    distances = edges.new_empty(plan.edges * a.return_distance, dtype=a.distance_dtype())
    outputs = edges[int(a.flip)], edges[1 - a.flip], distances if a.return_distance else None
    if plan.edges and on_gpu:
        knn_cuda.search(inputs + outputs, features, plan, a.cosine, is_self)
    elif plan.edges:
        inputs = _on_cpu(inputs) if needs_copy else inputs
        if not _native.cpu.knn(inputs + outputs, torch.get_num_threads()):
            measure()
    return edges.to(device), distances.to(device)


def _fake(a: _Arguments) -> Tensors:
    if a.batch_x is None and a.batch_y is None and a.each_k is None:
        available = torch.sym_max(a.x.shape[0] - int(a.skip_self), 0)
        size = a.queries().shape[0] * torch.sym_min(a.k, available)
    else:
        size = torch.library.get_ctx().new_dynamic_size()
    edges = torch.empty(2, size, dtype=torch.int64, device=a.x.device)
    return edges, edges.new_empty(size if a.return_distance else 0, dtype=a.distance_dtype())


def _flops(a: _Arguments) -> int:
    """Of measuring every pair, whatever the graphs."""
    return 2 * a.x.numel() * a.queries().shape[0]


_knn, _knn_graph = (
    Operator(name, _Arguments, outputs=2, kernel=partial(_search, name), fake=_fake, flops=_flops)
    for name in ("knn", "knn_graph")
)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_on_cpu(field) for field in value)
    return value.cpu() if isinstance(value, Tensor) else value
