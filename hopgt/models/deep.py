"""A deep residual network over the whole graph, for labels that do not simply follow the edges."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from hopgt.edges import Edges
from hopgt.hops import Hops
from hopgt.models.base import ALL_TARGETS, ModelSettings, Output
from hopgt.models.bins import DEGREE_BINS, DEGREE_STEP, Bins, interpolation
from hopgt.models.columns import Head, TableModel
from hopgt.models.encoder import run_layer
from hopgt.models.graph import Graph, NodeInputs, log_degrees
from hopgt.models.projection import Featureless
from hopgt.models.relation_means import RelationMeans
from hopgt.nn.dropout import Dropout
from hopgt.nn.submodules import project, project_all
from hopgt.ops import aggregate, dot_attention, hop_partition, prepare_edges
from hopgt.ops.sets.sparse_rows import SparseRows
from hopgt.settings import redefault, setting

RELATION_GAIN = 0.3  # What all edges share is learned sooner than what one relation has alone.
DEGREE_GAIN = 0.3  # A log degree is several times as large as a scaled feature.


@dataclass(frozen=True)
class DeepSettings(ModelSettings):
    width: int = redefault(ModelSettings, "width", 32)
    dropout: float = redefault(ModelSettings, "dropout", 0.25)
    input_dropout: float = redefault(ModelSettings, "input_dropout", 0.3)
    featureless: Featureless = redefault(ModelSettings, "featureless", "hubs")  # noqa: RUF009
    penalize_vectors: bool = redefault(ModelSettings, "penalize_vectors", True)
    blocks: int = setting(8, "residual blocks")
    block_hops: int = setting(1, "hops that each block reads", lowest=1, highest=1024)


class Neighbors(NamedTuple):
    edges: Edges
    by_relation: RelationMeans
    hops: Hops | None
    edge_inputs: Tensor | None


class Batch(NamedTuple):
    inputs: NodeInputs
    bins: dict[int, SparseRows]
    degrees: SparseRows
    degree_bins: SparseRows
    neighbors: Neighbors
    targets: Tensor


class DeepNetwork(TableModel):
    """Its input has each node's degree in each relation, since a mean hides a count."""

    settings_type = DeepSettings
    settings: DeepSettings
    # So many blocks reach the whole graph, and a step costs the same for any number of targets.
    training_defaults: ClassVar[dict[str, Any]] = {
        "batch_size": ALL_TARGETS,
        "lr": 0.01,
        "input_l2": 0.003,
        "label_smoothing": 0.0,
        "patience": 30,
        "min_gain": 0.001,
    }

    def __init__(self, data: Any, num_classes: int, **settings: Any) -> None:
        super().__init__(data, num_classes, **settings)
        s, relations = self.settings, max(len(self.schema.relations), 1)
        self.degree_weight = nn.Parameter(torch.randn(relations, s.width) * 0.1)
        self.degree_bins = Bins(relations, DEGREE_BINS, s.width, 0.05, False)
        self.blocks = nn.ModuleList(
            _Block(s, relations, self.schema.edge_width) for _ in range(s.blocks)
        )
        self.head = Head(_norm(s.width), s.width, num_classes)

    def plan(self, graph: Graph, targets: Tensor) -> Batch:
        nodes, relations = graph.num_nodes, len(self.degree_weight)
        edges = prepare_edges(graph.edge_index, nodes)
        hops = None
        if self.settings.block_hops > 1:
            hops = hop_partition(graph.edge_index, self.settings.block_hops, num_nodes=nodes)
        degrees = log_degrees(graph.edge_index[1], graph.edge_type, nodes, relations)
        degree_bins = interpolation(
            replace(degrees, values=degrees.values / DEGREE_STEP), DEGREE_BINS
        )
        inputs = graph.inputs()
        neighbors = Neighbors(edges, RelationMeans.of(graph, relations), hops, graph.edge_inputs)
        return Batch(inputs, self.bins.encode(inputs), degrees, degree_bins, neighbors, targets)

    def batch(self, plan: Batch, rows: Tensor | None) -> Batch:
        return plan if rows is None else plan._replace(targets=plan.targets[rows])

    def run(self, batch: Batch) -> Output:
        h = self.embed(batch.inputs, batch.bins) + self.degree_bins(batch.degree_bins)
        h = h + batch.degrees.times(DEGREE_GAIN * self.degree_weight, batch.degrees.values)
        for block in self.blocks:  # A block keeps a dozen tensors of the size of `h`.
            h = run_layer(block, h, batch.neighbors, rows=12 * len(h))
        return self.head(h, batch.targets)


def _norm(width: int) -> nn.BatchNorm1d:
    """A step sees all nodes, so its statistics are exact. Prediction uses the saved ones."""
    return nn.BatchNorm1d(width, momentum=1.0)


class _Block(nn.Module):
    """h += W relu(Σ Wₜ tokenₜ), where x = norm(h) and the tokens of a node are:

    its own x; the mean and the maximum of its neighbours'; their mean in each relation; the mean
    at each further hop; and, where edges have features, an attention that reads those.
    """

    def __init__(self, s: DeepSettings, relations: int, edge_width: int) -> None:
        super().__init__()
        width = s.width
        self.norm, self.dropout = _norm(width), Dropout(s.dropout)
        self.own, self.output = nn.Linear(width, width), nn.Linear(width, width)
        self.mean = nn.Linear(width, width, bias=False)
        tokens = s.block_hops + bool(edge_width)
        self.tokens = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(tokens))
        self.relations = nn.Parameter(torch.randn(relations, width, width) * 0.3 * width**-0.5)
        if edge_width:
            self.query = nn.Linear(width, width)
            self.edge_emb = nn.Parameter(torch.randn(edge_width, 1, width))

    def forward(self, h: Tensor, neighbors: Neighbors) -> Tensor:
        x, (edges, by_relation, hops, edge_inputs) = self.norm(h), neighbors
        # A mean is linear, so it can follow its product and add itself to `z` in the same pass.
        z, message = project_all(x, self.own, self.mean)
        z = by_relation.add_to(z, x, RELATION_GAIN * self.relations)
        z = aggregate(message, edges, "mean", bias=z)
        tokens = [aggregate(x, edges, "max")]
        if hops is not None:
            tokens += aggregate(x, hops, "mean").unbind(1)[2:]
        if edge_inputs is not None:
            q, k, inputs = project(self.query, x)[:, None], x[:, None], edge_inputs.to(x.dtype)
            tokens.append(
                dot_attention(q, k, k, edges, edge_emb=self.edge_emb, edge_attr=inputs)[:, 0]
            )
        for layer, token in zip(self.tokens, tokens, strict=True):
            z = project(layer, token).add_(z)
        return h + project(self.output, self.dropout(z.relu_()))
