"""A PyG graph as flat tensors, in the terms of a schema."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt.checks import Checks
from hopgt.edges import Grouping
from hopgt.memory import memory_limit
from hopgt.models.parts import NodeSet, read_parts
from hopgt.models.scaling import apply_scaling
from hopgt.models.schema import NodeType, Schema
from hopgt.ops.sets.prepare_edges import group
from hopgt.ops.sets.sparse_rows import SparseRows

Targets = Tensor | str | tuple[str, Tensor] | None
"""Node numbers or a mask; a node type; a type with rows or a mask of it; or all nodes."""


class TypeInputs(NamedTuple):
    x: Tensor | SparseRows
    """Scaled features, or for a type without any, log(1 + in-degree) per relation."""
    known_row: Tensor | None
    """For a type without features: each node's row in the schema, or -1 if it is new."""
    flags: SparseRows | None = None
    """Its gaps and categories."""
    numbers: Tensor | None = None
    """A table's features before scaling, which one huge value would round together."""


class NodeInputs(NamedTuple):
    """What `InputProjection` reads."""

    by_type: list[TypeInputs]
    order: Tensor | None  # Each node's row when the types are concatenated; None if the same.


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes are numbered as in `data.to_homogeneous()`; types and relations as in the schema."""

    schema: Schema
    node_type: Tensor  # int64 [N]
    type_row: Tensor  # int64 [N]: a node's row in its type
    edge_index: Tensor  # int64 [2, E]
    edge_type: Tensor  # int64 [E]
    batch: Tensor | None  # int64 [N]: each node's graph
    by_type: list[TypeInputs]
    edge_attr: list[tuple[int, Any]]  # As in `Parts`. Read it through `edge_features`.
    edge_inputs: Tensor | None
    """[E, `schema.edge_width`]: each edge's relation, one-hot, and its scaled features."""

    @classmethod
    def of(cls, data: Any, schema: Schema, device: torch.device | str | None = None) -> "Graph":
        """Types, relations and feature columns are matched by name, and nodes by id."""
        parts = read_parts(data)
        device = device or parts.edge_index.device
        edge_index = parts.edge_index.to(device)
        _numbers("node type", list(parts.node_sets), schema.type_names)
        relations = edge_index.new_tensor(_numbers("relation", parts.relations, schema.relations))
        edge_type = relations[parts.edge_type.to(device)]

        num_nodes = sum(len(node_set.nodes) for node_set in parts.node_sets.values())
        node_type, type_row = edge_index.new_empty(2, num_nodes)
        absent = NodeSet(edge_index.new_empty(0), None, None, None)
        node_sets = [parts.node_sets.get(name, absent) for name in schema.type_names]
        for number, node_set in enumerate(node_sets):
            nodes = node_set.nodes.to(device)
            node_type[nodes], type_row[nodes] = number, torch.arange(len(nodes), device=device)

        by_type = []
        for number, (known, node_set) in enumerate(zip(schema.node_types, node_sets, strict=True)):
            x = in_fitted_order(known, node_set)
            if (flags := known.encoding.flags(known.name, node_set, x)) is not None:
                flags = flags.to(device)
            if known.num_features:
                scaled = apply_scaling(x, schema.scaling[known.name])
                numbers = x.detach().to(device) if known.encoding.quantiles else None
                by_type.append(TypeInputs(scaled.to(device), None, flags, numbers))
            else:
                incoming = (node_type == number)[edge_index[1]]
                rows, kinds = type_row[edge_index[1, incoming]], edge_type[incoming]
                degrees = log_degrees(rows, kinds, len(x), max(len(schema.relations), 1))
                by_type.append(TypeInputs(degrees, _known_rows(known, node_set, device), flags))
        batch = None if parts.batch is None else parts.batch.to(device)
        structure = node_type, type_row, edge_index, edge_type, batch
        edge_inputs = (
            _edge_inputs(schema, parts.edge_sets, edge_type) if schema.edge_types else None
        )
        return cls(schema, *structure, by_type, parts.edge_attr, edge_inputs)

    @property
    def num_nodes(self) -> int:
        return len(self.node_type)

    @property
    def device(self) -> torch.device:
        return self.node_type.device

    @cached_property
    def in_edges(self) -> Grouping:
        return group(
            Checks("Graph"), self.edge_index, self.num_nodes, self.num_nodes, with_ids=True
        )

    def nodes(self, targets: Targets = None) -> Tensor:
        """The int64 node numbers that `targets` stands for."""
        check = Checks("graph")
        name, rows = (targets, None) if isinstance(targets, str) else (None, targets)
        if isinstance(rows, tuple):
            name, rows = rows
        if name is None:
            nodes = torch.arange(self.num_nodes, device=self.device)
        else:
            (number,) = _numbers("node type", [name], self.schema.type_names)
            nodes = (self.node_type == number).nonzero()[:, 0]
        if rows is None:
            return nodes
        if isinstance(rows, Tensor) and rows.dtype == torch.bool:
            check.tensor("targets", rows, [len(nodes)], [torch.bool])
        else:
            check.indices("targets", rows, ["T"])
            check.in_range("targets", rows, len(nodes))
        return nodes[rows.to(self.device)]

    def renumbered(self, order: Tensor) -> "Graph":
        """The same graph, whose node i is this one's node `order[i]`."""
        node_type, type_row = self.node_type[order], torch.empty_like(self.type_row)
        for number, (x, *_) in enumerate(self.by_type):
            type_row[node_type == number] = torch.arange(len(x), device=self.device)
        edge_index = order.argsort()[self.edge_index]
        batch = None if self.batch is None else self.batch[order]
        structure = node_type, type_row, edge_index, self.edge_type, batch
        return Graph(
            self.schema, *structure, self._rows_of(order), self.edge_attr, self.edge_inputs
        )

    def edge_features(self, width: int) -> Tensor:
        """[E, width]: `edge_attr`, and zeros for a relation that has none."""
        if all(x is None for _, x in self.edge_attr):
            raise ValueError(f"the model expects {width} edge features, and got no edge_attr")
        runs = []
        for count, x in self.edge_attr:
            x = torch.zeros(count, width) if x is None else x
            Checks("graph").floats("edge_attr", x, [count, width])
            runs.append(x.to(self.device))
        return torch.cat(runs)

    def inputs(self, nodes: Tensor | None = None) -> NodeInputs:
        """The inputs of `nodes`, which are distinct and ascending; by default of all."""
        node_type, by_type = self.node_type, self.by_type
        if nodes is not None and len(nodes) < self.num_nodes:
            node_type, by_type = node_type[nodes], self._rows_of(nodes)
        if (node_type.diff() >= 0).all():
            return NodeInputs(by_type, None)
        return NodeInputs(by_type, node_type.argsort(stable=True).argsort())

    def _rows_of(self, nodes: Tensor) -> list[TypeInputs]:
        node_type, type_row, by_type = self.node_type[nodes], self.type_row[nodes], []
        for number, inputs in enumerate(self.by_type):
            rows = type_row[node_type == number]
            by_type.append(
                TypeInputs._make(None if part is None else part[rows] for part in inputs)
            )
        return by_type


def _numbers(kind: str, names: list[str], known: list[str]) -> list[int]:
    number = {name: index for index, name in enumerate(known)}
    for name in names:
        if name not in number:
            raise ValueError(f"the model does not know the {kind} {name!r}, only {known}")
    return [number[name] for name in names]


def _edge_inputs(schema: Schema, tables: dict[str, NodeSet], edge_type: Tensor) -> Tensor:
    if 4 * len(edge_type) * schema.edge_width > memory_limit(edge_type.device):
        raise ValueError(
            f"the features of {len(edge_type):,} edges cannot fit in memory: each edge has the "
            f"{schema.edge_width:,} columns of all relations together; ignore some of them"
        )
    inputs = edge_type.new_zeros(len(edge_type), schema.edge_width, dtype=torch.float32)
    inputs.scatter_(1, edge_type[:, None], 1)
    first = len(schema.relations)
    for known in schema.edge_types:
        rows = (edge_type == schema.relations.index(known.name)).nonzero()[:, 0]
        table = tables.get(known.name, NodeSet(rows, None, None, None))
        x = in_fitted_order(known, table)
        scaled = apply_scaling(x, schema.scaling[known.name]) if known.num_features else None
        for part in scaled, known.encoding.flags(known.name, table, x):
            if part is not None:
                part = dense(part).detach()
                inputs[rows, first : first + part.size(1)] = part.to(inputs)
                first += part.size(1)
    return inputs


def dense(x: Tensor | SparseRows) -> Tensor:
    return x.to_coo().to_dense() if isinstance(x, SparseRows) else x


def in_fitted_order(known: NodeType, node_set: NodeSet) -> Tensor:
    """The features, in the column order of the schema."""
    x, names, count = node_set.x, node_set.feature_names, len(node_set.nodes)
    if x is None:
        x = torch.empty(count, 0 if count else known.num_features)
    if known.feature_names and count and (names or node_set.x is None):
        for name in sorted(set(known.feature_names) - set(names or ()))[:1]:
            raise ValueError(f"{known.name} lacks the feature {name!r}, which the model needs")
    new = [name for name in node_set.categories or () if name not in known.encoding.kinds]
    _numbers(
        f"feature of {known.name}", new, [*(known.feature_names or ()), *known.encoding.categories]
    )
    if names and known.feature_names and names != known.feature_names:
        order = _numbers(f"feature of {known.name}", names, known.feature_names)
        x = x[:, torch.tensor(order).argsort()]
    if x.size(1) != known.num_features:
        raise ValueError(
            f"the model expects {known.num_features} features for {known.name}, got {x.size(1)}"
        )
    return x


def log_degrees(rows: Tensor, relations: Tensor, num_rows: int, width: int) -> SparseRows:
    cells, degrees = (rows * width + relations).unique(return_counts=True)
    counts = (cells // width).bincount(minlength=num_rows)
    return SparseRows(counts, cells % width, degrees.float().log1p(), width)


def _known_rows(known: NodeType, node_set: NodeSet, device: torch.device | str) -> Tensor | None:
    """None if there are no ids, and the rows cannot be those of the schema."""
    count = len(node_set.nodes)
    if node_set.ids is None:
        return torch.arange(count, device=device) if count in (0, known.num_nodes) else None
    return known.rows_of(node_set.ids).to(device)
