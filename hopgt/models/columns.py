"""A network on each node's own columns. It is the baseline that the graph has to beat."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from hopgt.models.base import GraphModel, ModelSettings, Output
from hopgt.models.bins import FeatureBins
from hopgt.models.graph import Graph, NodeInputs
from hopgt.models.projection import Featureless
from hopgt.nn.dropout import Dropout
from hopgt.nn.submodules import project
from hopgt.ops.sets.segments import gather
from hopgt.ops.sets.sparse_rows import SparseRows
from hopgt.settings import redefault, setting


class TableModel(GraphModel):
    """Also reads numbers in bins. A table gets no input dropout or L2, as each column counts."""

    def __init__(self, data: Any, num_classes: int, **settings: Any) -> None:
        super().__init__(data, num_classes, **settings)
        self.bins = FeatureBins(self.schema, self.settings.width, self.settings.mute)
        for layer, node_type in zip(self.projection.types, self.schema.node_types, strict=True):
            if node_type.encoding.quantiles or node_type.encoding.categories:
                layer.dropout = Dropout(0)

    def input_weights(self) -> list[nn.Parameter]:
        types = zip(self.projection.types, self.schema.node_types, strict=True)
        spared = {id(layer.weight) for layer, node_type in types if node_type.encoding.quantiles}
        return [weight for weight in super().input_weights() if id(weight) not in spared]

    def embed(self, inputs: NodeInputs, bins: dict[int, SparseRows]) -> Tensor:
        return self.bins(self.projection(inputs), inputs, bins)


class Head(nn.Module):
    """A linear layer after `norm`, and one past it, which can follow a quantity to its extremes."""

    def __init__(self, norm: nn.Module, width: int, outputs: int) -> None:
        super().__init__()
        self.norm, self.linear = norm, nn.Linear(width, outputs)
        self.skip = nn.Parameter(torch.zeros(width, outputs))

    def forward(self, h: Tensor, rows: Tensor) -> Output:
        z = gather(self.norm(h), rows)
        return Output(self.linear(z) + gather(h, rows) @ self.skip, z)


@dataclass(frozen=True)
class ColumnsSettings(ModelSettings):
    dropout: float = redefault(ModelSettings, "dropout", 0.2)
    featureless: Featureless = redefault(ModelSettings, "featureless", "none")  # noqa: RUF009
    blocks: int = setting(2, "residual blocks")


class Batch(NamedTuple):
    inputs: NodeInputs
    bins: dict[int, SparseRows]
    rows: Tensor  # Of the targets, among the inputs.


class ColumnsNetwork(TableModel):
    """h += W₂ relu(W₁ norm(h)), in each block."""

    settings_type = ColumnsSettings
    settings: ColumnsSettings
    smallest_batch, steps_per_epoch = 256, 80
    training_defaults: ClassVar[dict[str, Any]] = {
        "label_smoothing": 0.0,
        "patience": 20,
        "min_gain": 0.001,
    }

    def __init__(self, data: Any, num_classes: int, **settings: Any) -> None:
        super().__init__(data, num_classes, **settings)
        width, dropout = self.settings.width, self.settings.dropout
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, width),
                nn.ReLU(),
                Dropout(dropout),
                nn.Linear(width, width),
            )
            for _ in range(self.settings.blocks)
        )
        self.head = Head(nn.LayerNorm(width), width, num_classes)

    def plan(self, graph: Graph, targets: Tensor) -> tuple[Graph, Tensor]:
        return graph, targets

    def batch(self, plan: tuple[Graph, Tensor], rows: Tensor | None) -> Batch:
        graph, targets = plan
        nodes, places = (targets if rows is None else targets[rows]).unique(return_inverse=True)
        inputs = graph.inputs(nodes)
        return Batch(inputs, self.bins.encode(inputs), places)

    def run(self, batch: Batch) -> Output:
        h = self.embed(batch.inputs, batch.bins)
        for block in self.blocks:
            h = h + project(block, h)
        return self.head(h, batch.rows)
