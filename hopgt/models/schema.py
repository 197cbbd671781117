"""What a model knows of the graph that it was built for."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hopgt.models.encoding import Encoding, positions
from hopgt.models.parts import NodeSet, read_parts
from hopgt.models.scaling import fit_scaling

MOST_EDGE_CATEGORIES = 32  # Each takes four bytes for every edge of the graph.


@dataclass(frozen=True)
class NodeType:
    name: str
    num_nodes: int
    num_features: int
    feature_names: list[str] | None
    ids: list[str] | None
    encoding: Encoding = field(default_factory=Encoding)

    @classmethod
    def of(cls, name: str, table: NodeSet, most_categories: int | None = None) -> "NodeType":
        width = 0 if table.x is None else table.x.size(1)
        encoding = Encoding.fit(table, most_categories)
        return cls(name, len(table.nodes), width, table.feature_names, table.ids, encoding)

    def rows_of(self, ids: list[str]) -> Tensor:
        """Each id's row here, or -1. Without ids of its own, a type goes by row numbers."""
        if ids == self.ids:
            return torch.arange(len(ids))
        return positions(ids, self.ids or [str(row) for row in range(self.num_nodes)])


@dataclass(frozen=True, eq=False)
class Schema:
    node_types: list[NodeType]
    relations: list[str]
    scaling: dict[str, Tensor]
    """`fit_scaling` of each of `tables` that has numbers."""
    edge_types: list[NodeType] = field(default_factory=list)
    """The relations whose features have names, described as node types are."""

    @classmethod
    def of(cls, data: Any) -> "Schema":
        if isinstance(data, Schema):
            return data
        parts = read_parts(data)
        if not parts.node_sets:
            raise ValueError("the graph has no node types")
        node_types = [NodeType.of(*item) for item in parts.node_sets.items()]
        edge_types = [NodeType.of(*item, MOST_EDGE_CATEGORIES) for item in parts.edge_sets.items()]
        tables = parts.node_sets | parts.edge_sets
        scaling = {
            name: fit_scaling(table.x) for name, table in tables.items() if table.x is not None
        }
        return cls(node_types, parts.relations, scaling, edge_types)

    @property
    def tables(self) -> list[NodeType]:
        return self.node_types + self.edge_types

    @property
    def edge_width(self) -> int:
        """The columns of `Graph.edge_inputs`, or 0 if no edge has features."""
        widths = [t.num_features + t.encoding.num_flags for t in self.edge_types]
        return len(self.relations) + sum(widths) if widths else 0

    @property
    def type_names(self) -> list[str]:
        return [node_type.name for node_type in self.node_types]
