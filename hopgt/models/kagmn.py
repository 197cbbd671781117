"""KA-GMN: selected nearest neighbours, state spaces and Mamba. Section numbers are the paper's."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from hopgt.checks import Checks, accumulation_dtype
from hopgt.hops import Hops
from hopgt.models.alignment import Alignment, Rows
from hopgt.models.base import ALL_TARGETS, GraphModel, ModelSettings, Output, mlp_head
from hopgt.models.graph import Graph, NodeInputs, Targets
from hopgt.models.long_range import FIRST_HOP, LongRange, distant_sets
from hopgt.models.penalties import knn_loss, structure_loss, type_loss, weight_loss
from hopgt.nn import GraphMamba, SelectiveKNNConv
from hopgt.nn.pairs import KNN_RELATION, Pairs, adaptive_k, check_graph, join_pairs
from hopgt.nn.selection import Neighborhood, Weighting
from hopgt.ops import knn_graph
from hopgt.ops.sets.segments import gather, segment_softmax, segment_sum
from hopgt.ops.sets.sparse_rows import SparseRows
from hopgt.settings import redefault, setting


@dataclass(frozen=True)
class KAGMNSettings(ModelSettings):
    width: int = redefault(ModelSettings, "width", 32)
    input_dropout: float = redefault(ModelSettings, "input_dropout", 0.7)
    penalize_vectors: bool = redefault(ModelSettings, "penalize_vectors", True)
    # At full speed a type's bias soon outweighs its features, and learning stalls.
    bias_gain: float = redefault(ModelSettings, "bias_gain", 0.1)
    layers: int = setting(2, "local layers", lowest=1)
    k_min: int = setting(2, "fewest nearest neighbours of a node")
    k_max: int = setting(8, "most nearest neighbours of a node")
    knn: bool = setting(True, "add nearest neighbours to the graph's edges")
    cosine: bool = setting(True, "find them by cosine distance, or else Euclidean")
    selection: bool = setting(True, "learn which of them to keep")
    weighting: Weighting = setting("similarity", "the form of the pairs' weights")  # noqa: RUF009
    type_weights: bool = setting(True, "a learned weight per pair of node types in the messages")
    state_update: bool = setting(True, "scan the message and the state, or else add them")
    masks: bool = setting(True, "the masks D, E and F of that scan")
    edge_dim: int = setting(0, "columns of edge_attr, which mask E reads; 0 for named ones")
    long_range: bool = setting(True, "attention over hops 2 and further")
    hops: int = setting(3, "its last hop", lowest=FIRST_HOP, highest=1024)
    max_per_hop: int = setting(8, "sample this many nodes of each hop set", lowest=1)
    gate: bool = setting(True, "gate between local and long range, or else average them")
    mamba: bool = setting(True, "the Mamba pass over each graph")
    ordering: bool = setting(True, "learn the order of that pass")
    alignment: bool = setting(True, "type convolutions and attention before the head")
    knn_loss: float = setting(0.01, "weight of the loss that draws neighbours together")
    structure_loss: float = setting(0.01, "weight of the loss that reconstructs the adjacency")
    structure_rows: int = setting(32, "rows of the adjacency that it samples in a step", lowest=1)
    type_loss: float = setting(0.01, "weight of the loss that draws each type together")
    weight_loss: float = setting(0.01, "weight of the parameters' mean square")


class Plan(NamedTuple):
    inputs: NodeInputs
    pairs: Pairs
    hops: Hops | None
    batch: Tensor | None  # int64 [N]: each node's graph
    targets: Tensor


class Batch(NamedTuple):
    plan: Plan
    targets: Tensor
    rows: Rows


class KAGMN(GraphModel):
    """`KAGMN(data, num_classes, **settings)`, with the fields of `KAGMNSettings`.

    With `level="graph"` it classifies the graphs of a PyG batch, and targets are their numbers.
    """

    settings_type = KAGMNSettings
    settings: KAGMNSettings
    # The Mamba pass reads the whole graph, so a step costs the same for any number of targets.
    training_defaults: ClassVar[dict[str, Any]] = {"batch_size": ALL_TARGETS, "patience": 15}

    def __init__(
        self,
        data: Any,
        num_classes: int,
        *,
        level: Literal["node", "graph"] = "node",
        **settings: Any,
    ) -> None:
        check = Checks("KAGMN")
        if level not in ("node", "graph"):
            raise ValueError(check.message("level", "to be 'node' or 'graph'", repr(level)))
        if level == "graph":  # Its nodes are new in each batch.
            settings.setdefault("featureless", "degree")
        super().__init__(data, num_classes, **settings)
        s, types, relations = self.settings, len(self.schema.node_types), len(self.schema.relations)
        check.integer("k_max", s.k_max, lowest=s.k_min)
        self.local = SelectiveKNNConv(
            s.width,
            s.layers,
            num_node_types=types,
            num_relations=relations,
            edge_dim=s.edge_dim or self.schema.edge_width,
            selection=s.selection and s.knn and any(t.num_features for t in self.schema.node_types),
            weighting=s.weighting,
            type_weights=s.type_weights,
            state_update=s.state_update,
            masks=s.masks,
            dropout=s.dropout,
        )
        self.long_range = LongRange(s.width, s.hops, s.gate) if s.long_range else None
        self.mamba = None
        if s.mamba:
            self.mamba = GraphMamba(s.width, ordering=s.ordering, dropout=s.dropout)
        self.alignment = Alignment(s.width, s.layers, types, relations) if s.alignment else None
        self.readout = None
        if level == "graph":
            self.readout = nn.Sequential(
                nn.Linear(s.width, s.width), nn.Tanh(), nn.Linear(s.width, 1, bias=False)
            )
        self.head = mlp_head(s, num_classes)

    def prepare(self, data: Any, targets: Targets = None) -> Batch:
        if self.readout is None:
            return super().prepare(data, targets)
        graph, check = data if isinstance(data, Graph) else self.flatten(data), Checks("KAGMN")
        count = 1 if graph.batch is None else check.in_range("batch", graph.batch)
        graphs = torch.arange(getattr(data, "num_graphs", count), device=graph.device)
        if targets is not None:
            check.indices("targets", targets, ["T"])
            assert isinstance(targets, Tensor)
            check.in_range("targets", targets, len(graphs))
            graphs = graphs[targets.to(graph.device)]
        return self.batch(self.plan(graph, graphs), None)

    def plan(self, graph: Graph, targets: Tensor) -> Plan:
        s, hops = self.settings, None
        check_graph(Checks("KAGMN"), graph.num_nodes, graph.edge_index, graph.batch)
        edge_attr = graph.edge_features(s.edge_dim) if s.edge_dim else graph.edge_inputs
        pairs = join_pairs(
            graph.edge_index, self._nearest(graph), graph.node_type, graph.edge_type, edge_attr
        )
        if s.long_range:
            edges = pairs.nodes.indices().flip(0)[:, pairs.relation != KNN_RELATION]
            hops = distant_sets(edges, graph.num_nodes, graph.batch, s.hops, s.max_per_hop)
        return Plan(graph.inputs(), pairs, hops, graph.batch, targets)

    def _nearest(self, graph: Graph) -> Tensor:
        """[2, K]: (neighbour, node), by the features of each type that has any (3.2)."""
        s, found = self.settings, [graph.edge_index[:, :0]]
        k = adaptive_k(graph.edge_index, graph.num_nodes, s.k_min, s.k_max)
        for node_type, (x, *_) in zip(self.schema.node_types, graph.by_type, strict=True):
            if s.knn and node_type.num_features:
                nodes = graph.nodes(node_type.name)
                points = x.to_coo() if isinstance(x, SparseRows) else x.detach()
                batch = None if graph.batch is None else graph.batch[nodes]
                found.append(nodes[knn_graph(points, k[nodes], batch, cosine=s.cosine)])
        return torch.cat(found, 1)

    def batch(self, plan: Plan, rows: Tensor | None) -> Batch:
        nodes = targets = plan.targets if rows is None else plan.targets[rows]
        if self.readout is not None:
            nodes = torch.isin(_graph_of(plan), targets).nonzero()[:, 0]
        return Batch(plan, targets, Rows.of(plan.pairs, nodes, len(self.schema.node_types)))

    def run(self, batch: Batch) -> Output:
        plan, rows = batch.plan, batch.rows
        states, neighborhood = self.local.states(self.projection(plan.inputs), plan.pairs)  # 3.2-5
        h = nn.functional.layer_norm(states[-1], [self.settings.width])
        if self.long_range is not None:
            h = self.long_range(h, plan.hops)  # 3.6
        penalty = self._penalty(h, neighborhood, plan.batch) if self.training else 0.0  # 3.11
        if self.mamba is not None:
            h = self.mamba(h, plan.pairs.nodes.edges, plan.batch, neighborhood.mean)  # 3.7, 3.8
        z = gather(h, rows.nodes)
        if self.alignment is not None:
            z = z + self.alignment(h, states, neighborhood, rows)  # 3.9
        if self.readout is not None:  # 3.10
            graphs, position = batch.targets.unique(return_inverse=True)
            graph = torch.searchsorted(graphs, _graph_of(plan)[rows.nodes])
            score = self.readout(z).squeeze(1).to(accumulation_dtype(z.dtype))
            share = segment_softmax(score, graph, len(graphs))
            z = segment_sum(share[:, None] * z, graph, len(graphs))[position].to(z.dtype)
        return Output(self.head(z), z, penalty)

    def _penalty(
        self, h: Tensor, neighborhood: Neighborhood, batch: Tensor | None
    ) -> Tensor | float:
        s, h, node_type = self.settings, h.to(neighborhood.kept.dtype), neighborhood.pairs.node_type
        total: Tensor | float = 0.0
        if s.knn_loss:
            total += s.knn_loss * knn_loss(h, neighborhood)
        if s.structure_loss:
            total += s.structure_loss * structure_loss(h, neighborhood, batch, s.structure_rows)
        if s.type_loss:
            total += s.type_loss * type_loss(h, node_type, len(self.schema.node_types))
        if s.weight_loss:
            total += s.weight_loss * weight_loss(self.parameters())
        return total


def _graph_of(plan: Plan) -> Tensor:
    return torch.zeros_like(plan.pairs.node_type) if plan.batch is None else plan.batch
