"""The first layer of every model."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from hopgt.models.graph import NodeInputs, TypeInputs
from hopgt.models.schema import NodeType, Schema
from hopgt.nn.dropout import Dropout
from hopgt.ops.sets.segments import gather
from hopgt.ops.sets.sparse_rows import SparseRows

Featureless = Literal["learned", "degree", "both", "hubs", "none"]
HUB_DEGREE = 20


class InputProjection(nn.Module):
    """h_u = W_φ(u) x_u + b_φ(u): `Graph.inputs(nodes)` → [nodes, width].

    A type without features gets a learned vector per node (zero for a node that the schema does
    not know), a projection of its degrees, both, or none. With "hubs" the vectors fade out below
    about 20 edges, where they could only memorise. A type in `mute` gets its bias alone. The
    feature scaling is in the `state_dict`.
    """

    def __init__(
        self,
        schema: Schema,
        width: int,
        dropout: float = 0.0,
        featureless: Featureless = "learned",
        bias_gain: float = 1.0,
        mute: Collection[str] = (),
        node_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.schema, self.bias_gain, self.node_dropout = schema, bias_gain, Dropout(node_dropout)
        if unknown := [name for name in mute if name not in schema.type_names]:
            raise ValueError(f"cannot mute {unknown[0]!r}: the node types are {schema.type_names}")
        relations = max(len(schema.relations), 1)
        self.types = nn.ModuleList(
            _TypeProjection(t, relations, width, dropout, None if t.name in mute else featureless)
            for t in schema.node_types
        )

    def forward(self, inputs: NodeInputs) -> Tensor:
        types = zip(self.types, inputs.by_type, strict=True)
        h = torch.cat([layer(x, self.bias_gain) for layer, x in types])
        if self.training and self.node_dropout.p:
            h = h * self.node_dropout(h.new_ones(len(h), 1))
        return h if inputs.order is None else h.index_select(0, inputs.order)

    # Not buffers, which `half()` would round.
    def get_extra_state(self) -> Tensor:
        return torch.cat([torch.empty(2, 0, dtype=torch.float64), *self.schema.scaling.values()], 1)

    def set_extra_state(self, state: Tensor) -> None:
        widths = {t.name: t.num_features for t in self.schema.tables if t.num_features}
        columns = state.cpu().split(list(widths.values()), 1) if widths else ()
        self.schema = replace(self.schema, scaling=dict(zip(widths, columns, strict=True)))


class _TypeProjection(nn.Module):
    def __init__(
        self,
        node_type: NodeType,
        num_relations: int,
        width: int,
        dropout: float,
        featureless: Featureless | None,  # None mutes the type.
    ) -> None:
        super().__init__()

        def table(rows: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(rows, width) * (rows + width) ** -0.5)

        self.name, features = node_type.name, node_type.num_features
        projects = featureless and (features or featureless in ("degree", "both"))
        learns = not features and featureless in ("learned", "both", "hubs") and node_type.num_nodes
        self.weight = table(features or num_relations) if projects else None
        self.vectors = table(node_type.num_nodes) if learns else None
        flags = node_type.encoding.num_flags if featureless else 0
        self.flag_weight = table(flags) if flags else None
        self.fades = featureless == "hubs"
        self.bias = nn.Parameter(torch.zeros(width))
        self.dropout = Dropout(dropout)

    def forward(self, inputs: TypeInputs, bias_gain: float) -> Tensor:
        (x, known_row, flags, _), bias = inputs, self.bias * bias_gain
        h: Tensor = bias.expand(len(x), -1)
        if self.weight is not None and isinstance(x, SparseRows):
            h = h + x.times(self.weight, self.dropout(x.values))
        elif self.weight is not None and isinstance(x, Tensor):
            h = torch.addmm(bias, self.dropout(x.to(self.weight.dtype)), self.weight)
        if self.flag_weight is not None and flags is not None:
            h = h + flags.times(self.flag_weight, self.dropout(flags.values))
        if self.vectors is None:
            return h
        if known_row is None:
            raise ValueError(
                f"the model learned a vector for each of {len(self.vectors)} nodes of type "
                f"{self.name}, and got {len(x)} without `ids`: add them, or use "
                "featureless='degree'"
            )
        # Dropping whole vectors, as a one-hot input would, also prepares for unseen nodes.
        kept = self.dropout((known_row >= 0).to(h.dtype))
        if self.fades and isinstance(x, SparseRows):
            squares = x.times(h.new_ones(x.width, 1), x.values.expm1())[:, 0].square()
            kept = kept * squares / (squares + HUB_DEGREE**2)
        return h.addcmul(gather(self.vectors, known_row.clamp(min=0)), kept[:, None])
