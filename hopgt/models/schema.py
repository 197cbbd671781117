"""What a model knows of the graph that it was built for."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hopgt.models.parts import read_parts
from hopgt.models.scaling import fit_scaling


@dataclass(frozen=True)
class NodeType:
    name: str
    num_nodes: int
    num_features: int
    feature_names: list[str] | None
    ids: list[str] | None

    def rows_of(self, ids: list[str]) -> Tensor:
        """Each id's row here, or -1. Without ids of its own, a type goes by row numbers."""
        if ids == self.ids:
            return torch.arange(len(ids))
        return positions(ids, self.ids or [str(row) for row in range(self.num_nodes)])


def positions(names: list[str], among: list[str]) -> Tensor:
    """int64: each name's index in `among`, or -1."""
    index = {name: number for number, name in enumerate(among)}
    return torch.tensor([index.get(name, -1) for name in names], dtype=torch.int64)


@dataclass(frozen=True, eq=False)
class Schema:
    node_types: list[NodeType]
    relations: list[str]
    scaling: dict[str, Tensor]
    """`fit_scaling` of each type that has features."""

    @classmethod
    def of(cls, data: Any) -> "Schema":
        if isinstance(data, Schema):
            return data
        parts = read_parts(data)
        if not parts.node_sets:
            raise ValueError("the graph has no node types")
        node_types, scaling = [], {}
        for name, (nodes, x, ids, feature_names) in parts.node_sets.items():
            width = 0 if x is None else x.size(1)
            node_types.append(NodeType(name, len(nodes), width, feature_names, ids))
            if x is not None:
                scaling[name] = fit_scaling(x)
        return cls(node_types, parts.relations, scaling)

    @property
    def type_names(self) -> list[str]:
        return [node_type.name for node_type in self.node_types]
