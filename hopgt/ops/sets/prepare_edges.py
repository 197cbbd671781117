"""Checks a graph's edges and sorts them by destination, as the kernels read them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.adjacency import as_edge_index, cached_csc, stated_size
from hopgt.checks import Checks
from hopgt.edges import Edges, Grouping
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Operator, Tensors
from hopgt.private import eager
from hopgt.sets import MAX_NODES
from hopgt.tracing import is_recorded, refuse_tracing


@eager
def prepare_edges(
    edge_index: Any, size: int | tuple[int, int] | None = None, *, edge_type: Tensor | None = None
) -> Edges:
    """Checks and groups edges once. Operators and layers take the result in place of `edge_index`.

    Args:
        edge_index: [2, E] as (source, destination), a PyG `EdgeIndex`, or a torch or torch-sparse
            sparse matrix with a row per destination.
        size: the numbers of (sources, destinations), or one number for both. Features of another
            size are then refused. Without it, any that cover the edges will do.
        edge_type: [E], for the calls that take one.
    """
    refuse_tracing("prepare_edges")
    check = Checks("prepare_edges")
    size = stated_size(edge_index) if size is None else size
    plain = as_edge_index(edge_index)[0]
    check.indices("edge_index", plain, [2, "E"])
    if size is None:
        pair: Any = [check.in_range(f"edge_index[{end}]", plain[end]) for end in (0, 1)]
    elif len(pair := size if isinstance(size, (tuple, list)) else (size, size)) != 2:
        raise ValueError(check.message("size", "to be a number or a pair", size))
    sources, targets = (check.integer("size", count, highest=MAX_NODES) for count in pair)
    with torch.inference_mode(False):  # A later step may save these for backward.
        relations = 0
        if edge_type is not None:
            check.indices("edge_type", edge_type, [plain.size(1)])
            relations = check.in_range("edge_type", edge_type)
            edge_type = edge_type.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
        by_target = group(check, plain, sources, targets, True)
        by_source = group(check, plain.flip(0), targets, sources, True)
    return Edges((sources, targets), edge_type, relations, size is not None, by_target, by_source)


def as_edges(check: Checks, graph: Any, sources: int, targets: int, with_ids: bool = True) -> Edges:
    """Edges in any form, between these numbers of nodes. `with_ids` keeps their order known."""
    if isinstance(graph, Edges):
        check.device("edge_index", graph.device)
        if graph.size == (sources, targets):
            return graph
        if graph._is_size_stated or graph.size[0] > sources or graph.size[1] > targets:
            expected = f"to be prepared for the size {int(sources), int(targets)}"
            raise ValueError(check.message("edge_index", expected, graph.size))
        return graph._derive((sources, targets), lambda: graph._padded(sources, targets))
    edge_index, _ = as_edge_index(graph)
    check.indices("edge_index", edge_index, [2, "E"])
    cache = None if is_recorded() else cached_csc(graph, targets)
    by_target = group(check, edge_index, sources, targets, with_ids, cache)
    return Edges((sources, targets), None, 0, True, by_target, None)


def group(
    check: Checks, edge_index: Tensor, sources: int, targets: int, with_ids: bool, cache: Any = None
) -> Grouping:
    backend = backend_for("aggregate", edge_index.device)
    with_ids = with_ids or backend != "native"
    lengths = length(edge_index, sources), length(edge_index, targets)
    bounds, order = cache or (None, None)
    counts, starts, members, ids = _group(
        _Arguments(edge_index, *lengths, bounds, order, with_ids, check.operator_name, backend)
    )
    return Grouping(counts, starts, members, ids if with_ids else None)


def checked_ids(check: Checks, name: str, ids: Tensor, limit: int) -> Tensor:
    """An int64 copy of `ids`, which must lie in [0, limit). It works in a recorded program too."""
    return _check_ids(_Ids(ids, length(ids, limit), check.operator_name, name))[0]


def length(like: Tensor, size: int) -> Tensor:
    """An empty tensor whose shape carries `size`, since `jit.trace` would freeze a plain int."""
    return like.new_empty((size, 0))


class _Arguments(NamedTuple):
    edge_index: Tensor
    sources: Tensor  # See `length`.
    targets: Tensor
    bounds: Tensor | None  # These two are PyG's cached CSC: its offsets, and its edges' columns.
    order: Tensor | None
    with_ids: bool
    caller: str
    backend: str


def _new_grouping(a: _Arguments) -> Tensors:
    new, edges, groups = a.edge_index.new_empty, a.edge_index.shape[1], a.targets.shape[0]
    # On a GPU, memory is scarcer than the cases in which ids need 64 bits.
    narrow = a.backend == "triton" and edges < 2**31
    ids = new(edges if a.with_ids else 0, dtype=torch.int32 if narrow else torch.int64)
    counts, starts = (new((groups, 1), dtype=torch.int64) for _ in range(2))
    return counts, starts, new(edges, dtype=torch.int32), ids


def _grouped(a: _Arguments) -> Tensors:
    check, sizes = Checks(a.caller), (a.sources.shape[0], a.targets.shape[0])
    check.integer("the number of nodes", max(sizes), highest=MAX_NODES)
    counts, _, members, ids = _new_grouping(a)
    if a.backend == "native" and a.bounds is None:
        bounds, threads = counts.new_empty((sizes[1] + 1, 1)), torch.get_num_threads()
        grouped = bounds, members, ids if a.with_ids else None
        if _native.cpu.edge_sets(a.edge_index.long(), sizes[0], counts, grouped, threads):
            return counts, bounds[:-1], members, ids
    # All checks share one wait for the device.
    ends = torch.stack(torch.aminmax(a.edge_index, dim=1), 1).flatten() if len(members) else None
    found = [] if ends is None else [ends]
    if a.bounds is not None:
        first, last = a.bounds[0] == 0, a.bounds[-1] == len(members)
        found.append((first & last & (a.bounds.diff() >= 0).all())[None])
    values: Any = torch.cat(found).tolist() if found else []
    for end in (0, 1) if len(members) else ():
        check.in_range(f"edge_index[{end}]", a.edge_index[end], sizes[end], values[2 * end :][:2])
    cache = (a.bounds, a.order) if a.bounds is not None and values[-1] else None
    counts, starts, members, order = sort_edges(a.edge_index[0], a.edge_index[1], sizes[1], cache)
    return counts, starts, members, order.to(ids.dtype) if a.with_ids else ids


def sort_edges(members: Tensor, groups: Tensor, num_groups: int, cache: Any = None) -> Tensors:
    """The fields of a `Grouping`, from checked indices and with no wait for the device."""
    if cache is None:
        keys, order = groups.int().sort(stable=True)
        numbers = torch.arange(num_groups + 1, dtype=torch.int32, device=groups.device)
        bounds = torch.searchsorted(keys, numbers)
    else:
        bounds = cache[0].to(torch.int64, copy=True)
        order = (
            torch.arange(len(members), device=groups.device)
            if cache[1] is None
            else cache[1].clone()
        )
    return bounds.diff()[:, None], bounds[:-1, None], members.int().index_select(0, order), order


class _Ids(NamedTuple):
    ids: Tensor
    limit: Tensor  # See `length`.
    caller: str
    name: str


def _checked(a: _Ids) -> Tensors:
    ids = a.ids.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    Checks(a.caller).in_range(a.name, ids, a.limit.shape[0])
    return [ids]


_group = Operator("prepare_edges", _Arguments, outputs=4, kernel=_grouped, fake=_new_grouping)
_check_ids = Operator(
    "check_ids",
    _Ids,
    outputs=1,
    kernel=_checked,
    fake=lambda a: [a.ids.new_empty(a.ids.shape, dtype=torch.int64)],
)
