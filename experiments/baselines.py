"""PyG's GCN and R-GCN, between the input projection and the training loop of hopgt's models."""

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.nn import GCNConv, RGCNConv

from hopgt.models import Graph, GraphModel, ModelSettings, Output
from hopgt.models.graph import NodeInputs
from hopgt.nn.dropout import Dropout

LAYERS = 3  # As in H²Gormer's graph encoder.


class Batch(NamedTuple):
    graph: Graph
    inputs: NodeInputs
    targets: Tensor


class Baseline(GraphModel):
    settings_type = ModelSettings

    def __init__(self, data: object, num_classes: int, **settings: object) -> None:
        super().__init__(data, num_classes, **settings)
        width = self.settings.width
        self.convs = nn.ModuleList(self.new_conv(width) for _ in range(LAYERS))
        self.dropout, self.head = Dropout(self.settings.dropout), nn.Linear(width, num_classes)

    @abstractmethod
    def new_conv(self, width: int) -> nn.Module: ...

    def edges(self, graph: Graph) -> tuple[Tensor, ...]:
        return (graph.edge_index,)

    def plan(self, graph: Graph, targets: Tensor) -> Batch:
        return Batch(graph, graph.inputs(), targets)

    def batch(self, plan: Batch, rows: Tensor | None) -> Batch:
        return plan if rows is None else plan._replace(targets=plan.targets[rows])

    def run(self, batch: Batch) -> Output:
        h = self.projection(batch.inputs)
        for conv in self.convs:
            h = self.dropout(torch.relu(conv(h, *self.edges(batch.graph))))
        return Output(self.head(h[batch.targets]), h[batch.targets])


class GCN(Baseline):
    def new_conv(self, width: int) -> nn.Module:
        return GCNConv(width, width, cached=True)


class RGCN(Baseline):
    def new_conv(self, width: int) -> nn.Module:
        return RGCNConv(width, width, len(self.schema.relations))

    def edges(self, graph: Graph) -> tuple[Tensor, ...]:
        return graph.edge_index, graph.edge_type


BASELINES = {"gcn": GCN, "rgcn": RGCN}
