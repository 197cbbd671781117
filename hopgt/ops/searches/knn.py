"""Exact K nearest neighbours, with the signatures of PyG's `knn` and `knn_graph`."""

from typing import Any

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import Checks
from hopgt.memory import memory_limit
from hopgt.ops import gpu
from hopgt.ops.searches import knn_cuda
from hopgt.ops.backend import backend_for, eager, searches_in_cpp
from hopgt.ops.searches.knn_inputs import Points, check_batch, check_features, kernel_features, plan_search
from hopgt.reference.knn import Edges, search

_FLOWS = ("source_to_target", "target_to_source")
_CPU = torch.device("cpu")


@eager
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
    if searches_in_cpp():  # The usual call is checked, planned and run natively, or else declined.
        found = _native.cpu.knn_shortcut(
            x, y, k, batch_x, batch_y, batch_size, cosine, False, False, return_distance,
            _edges_fit, torch.get_num_threads(),
        )  # fmt: skip
        if found is not None:
            return found
    check = Checks("knn")
    points = check_features(check, "x", x, "D")
    queries = points if y is x else check_features(check, "y", y, points.rows.shape[1])
    check_batch(check, "batch_x", batch_x, len(x), batch_size)
    check_batch(check, "batch_y", batch_y, len(y), batch_size)
    return _search(
        check, points, queries, k, batch_x, batch_y, cosine, False, False, return_distance
    )


@eager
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
    flip = flow == "source_to_target"
    if flow in _FLOWS and searches_in_cpp():
        found = _native.cpu.knn_shortcut(
            x, x, k, batch, batch, batch_size, cosine, not loop, flip, return_distance,
            _edges_fit, torch.get_num_threads(),
        )  # fmt: skip
        if found is not None:
            return found
    check = Checks("knn_graph")
    points = check_features(check, "x", x, "D")
    check_batch(check, "batch", batch, len(x), batch_size)
    if flow not in _FLOWS:
        raise ValueError(check.message("flow", f"to be one of {_FLOWS}", repr(flow)))
    return _search(check, points, points, k, batch, batch, cosine, not loop, flip, return_distance)


def _edges_fit(count: int, device: torch.device = _CPU) -> bool:
    return 16 * count <= memory_limit(device)


def _search(
    check: Checks,
    x: Points,
    y: Points,
    k: int | Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    cosine: bool,
    skip_self: bool,
    flip: bool,
    return_distance: bool,
) -> Edges:
    if isinstance(k, Tensor) and k.dim() > 0:
        check.indices("k", k, [len(y.rows)])
        check.integer("k", k.min() if len(k) else 0)
    else:
        k = check.integer("k", k)
    device = x.rows.device
    if backend_for(check.operator_name, device) == "reference":
        edges, lengths = search(x.rows, y.rows, k, batch_x, batch_y, cosine, skip_self)
        edges = edges.flip(0) if flip else edges
        return (edges, lengths) if return_distance else edges

    is_self = x is y and batch_x is batch_y
    plan = plan_search(len(x.rows), len(y.rows), k, batch_x, batch_y, skip_self, device)
    if not _edges_fit(plan.edges, device):
        raise MemoryError(
            f"{check.operator_name}: {plan.edges:,} edges do not fit in memory; use a smaller k"
        )
    features = kernel_features(x.rows, y.rows, plan, is_self, cosine)
    magnitude = max(x.magnitude, y.magnitude)
    inputs = (*features, magnitude, bool(cosine), is_self, skip_self, *plan[:-1])
    # The inverted index, for sparse features, exists on the CPU only.
    on_gpu = features.x.columns is None and gpu.runs_on(device)
    needs_copy = not on_gpu and device.type != "cpu"
    edges = torch.empty(2, plan.edges, dtype=torch.int64, device="cpu" if needs_copy else device)
    distances = (
        edges.new_empty(plan.edges, dtype=features.x.values.dtype) if return_distance else None
    )
    outputs = (edges[int(flip)], edges[1 - flip], distances)
    if plan.edges and on_gpu:
        knn_cuda.search(inputs + outputs, features, plan, cosine, is_self)
    elif plan.edges:
        inputs = _on_cpu(inputs) if needs_copy else inputs
        _native.cpu.knn(inputs + outputs, torch.get_num_threads())
    return edges.to(device) if distances is None else (edges.to(device), distances.to(device))


def _on_cpu(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_on_cpu(field) for field in value)
    return value.cpu() if isinstance(value, Tensor) else value
