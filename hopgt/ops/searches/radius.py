"""The points within a distance, with the signatures of PyG's `radius` and `radius_graph`."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import Checks
from hopgt.ops import gpu
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Operator, Tensors
from hopgt.ops.searches.knn_inputs import check_sides, is_flipped
from hopgt.ops.searches.neighbors import Outputs, Search
from hopgt.reference.knn import search as reference_search

_LEAST_ROOM = 32  # Neighbours of a query.
_PROBES = 15
_REMEDY = "a smaller r or max_num_neighbors"


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """For each query in `y`, the points of `x` with Σ(x − y)² < r², summed as in `knn`.

    Args:
        max_num_neighbors: past this many, the first by (distance, index) are kept.

    Returns:
        `[2, E]` int64: (query, point). Queries ascend, each with its nearest point first.
    """
    check = Checks("radius")
    tensors = check_sides(check, x, y, batch_x, batch_y)
    return _call(check, tensors, r, max_num_neighbors, batch_size, False, False)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`radius(x, x, r, batch, batch)` as a graph, with the `loop` and `flow` of `knn_graph`."""
    check = Checks("radius_graph")
    tensors, flip = check_sides(check, x, x, batch, batch), is_flipped(check, flow)
    return _call(check, tensors, r, max_num_neighbors, batch_size, not loop, flip)


class _Arguments(NamedTuple):
    x: Tensor
    batch_x: Tensor | None
    y: Tensor | None  # Without it the points are the queries, in the same graphs.
    batch_y: Tensor | None
    r: float
    most: int
    batch_size: int | None
    backend: str
    skip_self: bool
    flip: bool


def _call(check: Checks, tensors: Any, r: Any, most: Any, batch_size: Any, *flags: bool) -> Tensor:
    name = check.operator_name
    check.number("r", r, 0, math.inf)
    most = check.integer("max_num_neighbors", most)
    batch_size = None if batch_size is None else check.integer("batch_size", batch_size)
    settings: Any = float(r), most, batch_size, backend_for(name, tensors[0].device), *flags
    return (_radius if name == "radius" else _radius_graph)(_Arguments(*tensors, *settings))[0]


class _Lists(NamedTuple):
    """Query i has the points `neighbors[starts[i] :][: sizes[i]]`."""

    neighbors: Tensor
    starts: Tensor
    sizes: Tensor


def _search(name: str, a: _Arguments) -> Tensors:
    search = Search(Checks(name), *a[:4], a.batch_size, skip_self=a.skip_self)
    if a.backend == "reference":
        search.plan(0), search.measure()  # These check the values.
        sides = search.x, search.y, a.most, search.batch_x, search.batch_y
        edges, _ = reference_search(*sides, False, a.skip_self, a.r)
        return [edges.flip(0) if a.flip else edges]
    neighbors, starts, sizes = _find_all(search, a.r * a.r, a.most)
    ends = sizes.cumsum(0)
    total = int(ends[-1]) if len(ends) else 0
    edges = sizes.new_empty(2, total)
    queries, points = edges.unbind()[:: -1 if a.flip else 1]
    if gpu.runs_on(edges.device) or not edges.is_cpu:
        queries.copy_(torch.repeat_interleave(sizes, output_size=total))
        places = (starts + sizes - ends)[queries] + torch.arange(total, device=edges.device)
        torch.gather(neighbors, 0, places, out=points)
    else:
        _native.cpu.join_lists(neighbors, starts, ends, queries, points, torch.get_num_threads())
    return [edges]


def _find_all(search: Search, reach: float, most: int) -> _Lists:
    """Searches with a small k, and again with a larger one for the queries that filled it."""
    if most <= _LEAST_ROOM or len(search.y) <= _PROBES:
        return _find(search, reach, most)
    search.plan(0)  # The probes' own checks would see only some of the rows.
    pending, room, lists = torch.arange(len(search.y), device=search.y.device), 0, None
    while len(pending) and room < most:
        # Three quarters of the probes have at least `low` neighbours, so a huge result fails early.
        low, median = _probe(search, reach, most, pending)[[_PROBES // 4, _PROBES // 2]].tolist()
        search.check_fits(max(low, room) * len(pending), _REMEDY)
        room = min(most, 2 * max(median, room) + _LEAST_ROOM // 2)
        k = pending.new_zeros(len(search.y)).index_fill_(0, pending, room)
        new = _find(search, reach, k)
        if lists is not None:
            new = _Lists(
                torch.cat([lists.neighbors, new.neighbors]),
                torch.where(k > 0, new.starts + len(lists.neighbors), lists.starts),
                torch.where(k > 0, new.sizes, lists.sizes),
            )
        lists, pending = new, pending[new.sizes[pending] == room]
    assert lists is not None
    return lists


def _probe(search: Search, reach: float, most: int, queries: Tensor) -> Tensor:
    """The numbers of neighbours of some of `queries`, in ascending order."""
    some = queries[
        (2 * torch.arange(_PROBES, device=queries.device) + 1) * len(queries) // (2 * _PROBES)
    ]
    sample = (
        search.y.index_select(0, some),
        None if search.batch_y is None else search.batch_y[some],
    )
    probes = Search(search.check, search.x, search.batch_x, *sample, None, skip_self=False)
    return _find(probes, reach, most).sizes.sort().values


def _find(search: Search, reach: float, k: int | Tensor) -> _Lists:
    plan = search.plan(k)
    search.check_fits(plan.edges, _REMEDY)
    neighbors, starts = plan.counts.new_empty(plan.edges), plan.starts
    sizes = torch.zeros_like(plan.counts)
    search.run(plan, Outputs(None, neighbors, None, sizes, reach))
    if plan.y_ids is not None:
        starts, sizes = (torch.empty_like(x).index_copy_(0, plan.y_ids, x) for x in (starts, sizes))
    return _Lists(neighbors, starts, sizes)


def _fake(a: _Arguments) -> Tensors:
    size = torch.library.get_ctx().new_dynamic_size()
    return [torch.empty(2, size, dtype=torch.int64, device=a.x.device)]


def _flops(a: _Arguments) -> int:
    """Counts a distance for every pair, ignoring the batches."""
    return 2 * a.x.numel() * (a.x if a.y is None else a.y).shape[0]


_radius, _radius_graph = (
    Operator(name, _Arguments, outputs=1, kernel=partial(_search, name), fake=_fake, flops=_flops)
    for name in ("radius", "radius_graph")
)
