"""PyG's GCN and R-GCN, between the input projection and the training loop of hopgt's models."""

from abc import abstractmethod
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch_geometric.nn import GCNConv, RGCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor

from hopgt.models import Graph, GraphModel, ModelSettings, Output
from hopgt.models.graph import NodeInputs
from hopgt.models.receptive_field import Block, receptive_field
from hopgt.nn.dropout import Dropout

LAYERS = 3  # As in H²Gormer's graph encoder.


class Batch(NamedTuple):
    inputs: NodeInputs
    edges: list[Any]  # For each layer.
    rows: Tensor  # Of the targets, in the last layer's output.


class Baseline(GraphModel):
    """As in H²Gormer's encoder, a layer norm comes last: penalised inputs are tiny without it."""

    settings_type = ModelSettings

    def __init__(self, data: object, num_classes: int, **settings: object) -> None:
        super().__init__(data, num_classes, **settings)
        width = self.settings.width
        self.convs = nn.ModuleList(self.new_conv(width) for _ in range(LAYERS))
        self.dropout = Dropout(self.settings.dropout)
        self.head = nn.Sequential(nn.LayerNorm(width), self.dropout, nn.Linear(width, num_classes))

    @abstractmethod
    def new_conv(self, width: int) -> nn.Module: ...

    def plan(self, graph: Graph, targets: Tensor) -> tuple[Graph, Tensor]:
        return graph, targets

    def batch(self, plan: tuple[Graph, Tensor], rows: Tensor | None) -> Batch:
        graph, targets = plan
        return self.cut(graph, targets if rows is None else targets[rows])

    @abstractmethod
    def cut(self, graph: Graph, targets: Tensor) -> Batch: ...

    @abstractmethod
    def convolve(self, conv: nn.Module, h: Tensor, edges: Any) -> Tensor: ...

    def run(self, batch: Batch) -> Output:
        h = self.projection(batch.inputs)
        for layer, (conv, edges) in enumerate(zip(self.convs, batch.edges, strict=True)):
            h = self.convolve(conv, self.dropout(h.relu()) if layer else h, edges)
        return Output(self.head(h[batch.rows]), h[batch.rows])


class GCN(Baseline):
    """On the whole graph, as a sparse matrix: PyG's fastest way."""

    def new_conv(self, width: int) -> nn.Module:
        return GCNConv(width, width, normalize=False)

    def cut(self, graph: Graph, targets: Tensor) -> Batch:
        edge_index, weights = gcn_norm(graph.edge_index, num_nodes=graph.num_nodes)
        matrix = to_torch_csr_tensor(edge_index.flip(0), weights, graph.num_nodes)
        return Batch(graph.inputs(), [matrix] * LAYERS, targets)

    def convolve(self, conv: nn.Module, h: Tensor, edges: Tensor) -> Tensor:
        return h + conv(h, edges)  # Or a node with many edges loses its own features.


class RGCN(Baseline):
    """On the nodes that the targets need, as H²Gormer's encoder is."""

    def new_conv(self, width: int) -> nn.Module:
        return RGCNConv(width, width, len(self.schema.relations))

    def cut(self, graph: Graph, targets: Tensor) -> Batch:
        outputs, rows = targets.unique(return_inverse=True)
        nodes, blocks = receptive_field(graph, outputs, LAYERS)
        return Batch(graph.inputs(nodes), blocks, rows)

    def convolve(self, conv: nn.Module, h: Tensor, edges: Block) -> Tensor:
        own = h if edges.own_row is None else h[edges.own_row]
        return conv((h, own), edges.edges.edge_index, edges.edges.edge_type)


BASELINES = {"gcn": GCN, "rgcn": RGCN}
