"""H²Gormer: a transformer over one token per hop. Equation numbers are the paper's."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt.hops import Hops
from hopgt.models.base import GraphModel, ModelSettings, Output, mlp_head
from hopgt.models.encoder import GraphEncoder
from hopgt.models.graph import Graph, NodeInputs
from hopgt.models.receptive_field import Block, compact, receptive_field
from hopgt.nn import HopAttention, HopTransformer
from hopgt.ops import hop_partition
from hopgt.ops.sets.segments import gather
from hopgt.settings import setting


@dataclass(frozen=True)
class H2GormerSettings(ModelSettings):
    hops: int = setting(3, "hops that get a token", highest=1024)
    max_per_hop: int | None = setting(None, "sample this many nodes of each hop set", lowest=1)
    heads: int = setting(1, "heads of the hop attention", lowest=1)
    attention_dropout: float = setting(0.0, "dropout of the hop attention's weights", highest=1)
    layers: int = setting(2, "transformer layers")
    transformer_heads: int = setting(1, "heads of the transformer", lowest=1)
    encoder_layers: int = setting(3, "layers of the graph encoder")
    encoder_heads: int = setting(4, "heads of the graph encoder", lowest=1)
    heterogeneous: bool = setting(True, "type and relation embeddings in the hop attention (HI)")
    transformer: bool = setting(True, "the transformer over the hop tokens (SI)")
    position: bool = setting(True, "the position encoding (LI)")
    token_gain: float = setting(1.0, "multiplies the hop tokens' sum beside the position encoding")
    encoder_only: bool = setting(False, "only the graph encoder and the head, as a baseline")


class Plan(NamedTuple):
    graph: Graph
    hops: Hops


class Batch(NamedTuple):
    inputs: NodeInputs
    blocks: list[Block]
    hops: Hops  # Over the output rows of the last block.


class H2Gormer(GraphModel):
    """`H2Gormer(data, num_classes, **settings)`, with the fields of `H2GormerSettings`."""

    settings_type = H2GormerSettings
    settings: H2GormerSettings

    def __init__(self, data: Any, num_classes: int, **settings: Any) -> None:
        super().__init__(data, num_classes, **settings)
        s, types, relations = self.settings, self.schema.node_types, self.schema.relations
        self.encoder = GraphEncoder(
            s.width,
            s.encoder_layers,
            s.encoder_heads,
            self.schema.edge_width or len(relations),
            s.dropout,
        )
        if not s.encoder_only:
            self.tokens = HopAttention(
                s.width,
                s.heads,
                num_node_types=len(types) if s.heterogeneous else 0,
                num_relations=len(relations) if s.heterogeneous and s.hops else 0,
                dropout=s.attention_dropout,
            )
            layers = s.layers if s.transformer else 0
            self.transformer = HopTransformer(s.width, layers, s.transformer_heads, s.dropout)
        self.head = mlp_head(s, num_classes)

    def plan(self, graph: Graph, targets: Tensor) -> Plan:
        hops = hop_partition(  # (1)
            graph.edge_index,
            0 if self.settings.encoder_only else self.settings.hops,
            targets=targets,
            node_type=graph.node_type,
            edge_type=graph.edge_type,
            max_per_hop=self.settings.max_per_hop,
            generator=torch.Generator().manual_seed(0),
        )
        return Plan(graph, hops)

    def batch(self, plan: Plan, rows: Tensor | None) -> Batch:
        members, hops = compact(plan.hops if rows is None else plan.hops[rows])
        nodes, blocks = receptive_field(plan.graph, members, self.settings.encoder_layers)
        return Batch(plan.graph.inputs(nodes), blocks, hops)

    def run(self, batch: Batch) -> Output:
        h = self.encoder(self.projection(batch.inputs), batch.blocks)  # (2), and ĥ in (4)
        z = position = gather(h, batch.hops.targets)  # (22)
        if not self.settings.encoder_only:
            z = self.transformer(self.tokens(h, batch.hops))  # (4-6), (16-21)
            if self.settings.position:
                z = position.add(z, alpha=self.settings.token_gain)  # (23)
        return Output(self.head(z), z)  # (24)
