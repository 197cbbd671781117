"""Splits each node's incoming edges by relation, as R-GCN does."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt.adjacency import as_edge_index
from hopgt.checks import Checks
from hopgt.edges import Edges
from hopgt.ops.registry import Operator, Tensors
from hopgt.ops.sets.prepare_edges import as_edges, length, prepare_edges
from hopgt.tracing import is_recorded


class RelationSets(NamedTuple):
    """A set for each (relation, destination) that has an edge, in that order."""

    members: Edges  # From the sources into the sets.
    owners: Tensor  # int64 [sets]: each one's destination.
    bounds: Tensor  # int64 [relations + 1] on the CPU: where each relation's sets start.


def relation_sets(
    check: Checks, graph: Any, edge_type: Tensor | None, sources: int, targets: int, relations: int
) -> RelationSets:
    """Edges that were prepared with their types are split once."""
    if isinstance(graph, Edges):
        edges = graph = as_edges(check, graph, sources, targets)
        if edge_type is None and edges.edge_type is not None:
            arguments = edges.edge_type, sources, targets, relations
            return edges._derive(
                ("relations", relations),
                lambda: _split(check, edges, *arguments, not is_recorded()),
            )
    return _split(check, graph, edge_type, sources, targets, relations, False)


def _split(
    check: Checks,
    graph: Any,
    edge_type: Any,
    sources: int,
    targets: int,
    relations: int,
    lasts: bool,
) -> RelationSets:
    edge_index, _ = as_edge_index(graph)
    check.indices("edge_index", edge_index, [2, "E"])
    check.indices("edge_type", edge_type, [edge_index.size(1)])
    lengths = length(edge_index, targets), length(edge_index, relations)
    members, owners, bounds = _operator(
        _Arguments(edge_index, edge_type, *lengths, check.operator_name)
    )
    size = sources, owners.size(0)
    edges = prepare_edges(members, size) if lasts else as_edges(check, members, *size, False)
    return RelationSets(edges, owners, bounds)


class _Arguments(NamedTuple):
    edge_index: Tensor
    edge_type: Tensor
    targets: Tensor  # See `length`.
    relations: Tensor
    caller: str


def _find_sets(a: _Arguments) -> Tensors:
    check, targets, relations = Checks(a.caller), a.targets.shape[0], a.relations.shape[0]
    check.in_range("edge_index[1]", a.edge_index[1], targets)
    check.in_range("edge_type", a.edge_type, relations)
    members = a.edge_index.new_empty(a.edge_index.shape, dtype=torch.int64)
    keys = torch.add(a.edge_index[1], a.edge_type.long(), alpha=targets, out=members[0])
    if relations * targets <= 8 * len(keys):  # A table of all keys then costs less than a sort.
        present = keys.new_zeros(relations * targets, dtype=torch.bool).index_fill_(0, keys, True)
        found = present.nonzero()[:, 0]
        torch.take(present.cumsum(0).sub_(1), keys, out=members[1])
    else:
        found, members[1] = keys.unique(return_inverse=True)
    members[0] = a.edge_index[0]
    firsts = torch.arange(relations + 1, device=keys.device) * targets
    bounds = torch.searchsorted(found, firsts).cpu()
    return members, found % max(targets, 1), bounds


def _fake(a: _Arguments) -> Tensors:
    new, sets = a.edge_index.long().new_empty, torch.library.get_ctx().new_dynamic_size()
    return new(a.edge_index.shape), new(sets), new(a.relations.shape[0] + 1, device="cpu")


_operator = Operator("relation_sets", _Arguments, outputs=3, kernel=_find_sets, fake=_fake)
