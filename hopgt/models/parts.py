"""Reads PyG's `HeteroData` and `Data` into one form, without importing PyG."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt.checks import Checks


class NodeSet(NamedTuple):
    nodes: Tensor  # int64 [n]: their numbers in the whole graph, ascending
    x: Tensor | None  # [n, features]
    ids: list[str] | None
    feature_names: list[str] | None
    codes: Tensor | None = None  # int64 [n, columns]: into `categories`, or -1
    categories: dict[str, list[str]] | None = None
    kinds: dict[str, str] | None = None  # As `read_tables` gives them.


class Parts(NamedTuple):
    """A `HeteroData`'s nodes are numbered type after type; a `Data`'s keep their numbers."""

    node_sets: dict[str, NodeSet]
    relations: list[str]
    edge_index: Tensor  # int64 [2, E]
    edge_type: Tensor  # int64 [E], into `relations`
    batch: Tensor | None  # int64 [N]: each node's graph
    edge_attr: list[tuple[int, Any]]  # Runs of edges: the length, and the features, unchecked.
    edge_sets: dict[str, NodeSet]  # By relation, where its features have names. Its rows are edges.


def read_parts(data: Any) -> Parts:
    if not hasattr(data, "node_stores"):
        raise TypeError(f"expected a PyG HeteroData or Data, got {type(data).__name__}")
    return _hetero(data) if is_hetero(data) else _homogeneous(data)


def is_hetero(data: Any) -> bool:
    return hasattr(type(data), "node_types")


def node_ids(store: Any) -> list[str]:
    """Without ids, the row numbers."""
    return _ids(store, store.num_nodes) or [str(row) for row in range(store.num_nodes)]


def _hetero(data: Any) -> Parts:
    check, node_sets, first, total = Checks("graph"), {}, {}, 0
    device = next((v.device for s in data.stores for v in s.values() if torch.is_tensor(v)), None)
    for name, store in data.node_items():
        count = check.integer(f"num_nodes of {name}", store.num_nodes)
        nodes = torch.arange(total, total + count, device=device)
        node_sets[name] = _table(check, store, "x", name, nodes)._replace(ids=_ids(store, count))
        first[name], total = total, total + count

    relations, edges = [], [torch.empty(2, 0, dtype=torch.int64, device=device)]
    edge_sets = {}
    for (source, relation, destination), store in data.edge_items():
        relations.append(f"{source}__{relation}__{destination}")
        name, edge_index = f"edge_index of {relations[-1]}", store.get("edge_index")
        check.indices(name, edge_index, [2, "E"])
        for end, node_type in zip(edge_index, (source, destination), strict=True):
            if node_type not in node_sets:
                raise ValueError(check.message(name, "to join known node types", node_type))
            check.in_range(name, end, len(node_sets[node_type].nodes))
        if "feature_names" in store or "codes" in store:
            rows = torch.arange(edge_index.size(1), device=device) + sum(e.size(1) for e in edges)
            edge_sets[relations[-1]] = _table(check, store, "edge_attr", relations[-1], rows)
        edges.append(edge_index + edges[0].new_tensor([[first[source]], [first[destination]]]))
    edge_type = torch.repeat_interleave(edges[0].new_tensor([e.size(1) for e in edges[1:]]))
    batches = [store.get("batch") for store in data.node_stores]
    batch = torch.cat(batches) if batches and all(b is not None for b in batches) else None
    edge_attr = [(store.edge_index.size(1), store.get("edge_attr")) for store in data.edge_stores]
    return Parts(node_sets, relations, torch.cat(edges, 1), edge_type, batch, edge_attr, edge_sets)


def _table(check: Checks, store: Any, matrix: str, name: str, rows: Tensor) -> NodeSet:
    """In a table that has `kinds`, NaN is a gap. Anywhere else it is a fault."""
    x = _features(check, f"{matrix} of {name}", store.get(matrix), len(rows), "kinds" in store)
    codes, categories = None, store.get("categories")
    if "kinds" in store and categories:
        check.indices(f"codes of {name}", codes := store.get("codes"), [len(rows), len(categories)])
    named = store.get("feature_names"), codes, None if codes is None else categories
    return NodeSet(rows, x, None, *named, store.get("kinds"))


def _homogeneous(data: Any) -> Parts:
    check, store = Checks("graph"), data.node_stores[0]
    count = check.integer("num_nodes", data.num_nodes)
    check.indices("edge_index", edge_index := store.get("edge_index"), [2, "E"])
    check.in_range("edge_index", edge_index, count)
    node_type, num_types = _kinds(check, store, "node_type", count, edge_index)
    edge_type, num_relations = _kinds(check, store, "edge_type", edge_index.size(1), edge_index)
    x, ids = _features(check, "x", store.get("x"), count), _ids(store, count)
    node_sets = {}
    for kind in range(num_types):
        nodes = (node_type == kind).nonzero()[:, 0]
        node_sets[str(kind)] = NodeSet(
            nodes,
            x if x is None or len(nodes) == count else x[nodes],
            None if ids is None else [ids[node] for node in nodes.tolist()],
            None,
        )
    relations = [str(kind) for kind in range(num_relations)]
    edge_attr = [(edge_index.size(1), store.get("edge_attr"))]
    return Parts(
        node_sets, relations, edge_index.long(), edge_type, store.get("batch"), edge_attr, {}
    )


def _kinds(check: Checks, store: Any, name: str, count: int, like: Tensor) -> tuple[Tensor, int]:
    if name not in store:
        return like.new_zeros(count, dtype=torch.int64), 1
    check.indices(name, store[name], [count])
    return store[name].long(), max(check.in_range(name, store[name]), 1)


def _features(
    check: Checks, name: str, x: Any, count: int, has_gaps: bool = False
) -> Tensor | None:
    if x is None:
        return None
    if isinstance(x, Tensor):
        x = x.to_dense() if x.layout != torch.strided else x
        x = x if x.is_floating_point() else x.float()
    check.floats(name, x, [count, "features"])
    if x.numel() and not torch.stack(x.detach().aminmax()).isfinite().all():
        for row, column in (x.isinf() if has_gaps else ~x.isfinite()).nonzero()[:1].tolist():
            found = f"{x[row, column].item()} in row {row}, column {column}"
            raise ValueError(check.message(name, "to be finite", found))
    return x if x.size(1) else None


def _ids(store: Any, count: int) -> list[str] | None:
    """`ids`, or else `n_id`: the rows in the whole graph, as PyG's samplers give them."""
    ids = store.get("ids", store.get("n_id"))
    if ids is None or len(ids) != count:
        return None
    return [str(name) for name in (ids.tolist() if isinstance(ids, Tensor) else ids)]
