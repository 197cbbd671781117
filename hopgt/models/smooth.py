"""H²Gormer's graph encoder alone, held back hard, for few labels that follow the edges."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from hopgt.models.base import ALL_TARGETS, GraphModel, ModelSettings, Output, mlp_head
from hopgt.models.encoder import GraphEncoder
from hopgt.models.graph import Graph, NodeInputs
from hopgt.models.projection import Featureless
from hopgt.models.receptive_field import Block, receptive_field
from hopgt.ops.sets.segments import gather
from hopgt.settings import redefault, setting


@dataclass(frozen=True)
class SmoothSettings(ModelSettings):
    featureless: Featureless = redefault(ModelSettings, "featureless", "hubs")  # noqa: RUF009
    penalize_vectors: bool = redefault(ModelSettings, "penalize_vectors", True)
    # At full speed a type's bias soon outweighs its features, and learning stalls.
    bias_gain: float = redefault(ModelSettings, "bias_gain", 0.1)
    encoder_layers: int = setting(3, "layers of the graph encoder")
    encoder_heads: int = setting(4, "heads of the graph encoder", lowest=1)


class Batch(NamedTuple):
    inputs: NodeInputs
    blocks: list[Block]
    rows: Tensor  # Of the targets, in the last block's output.


class SmoothNetwork(GraphModel):
    settings_type = SmoothSettings
    settings: SmoothSettings
    training_defaults: ClassVar[dict[str, Any]] = {
        "batch_size": ALL_TARGETS,
        "patience": 20,
        "min_gain": 0.001,
    }

    def __init__(self, data: Any, num_classes: int, **settings: Any) -> None:
        super().__init__(data, num_classes, **settings)
        s, relations = self.settings, self.schema.edge_width or len(self.schema.relations)
        self.encoder = GraphEncoder(
            s.width, s.encoder_layers, s.encoder_heads, relations, s.dropout
        )
        self.head = mlp_head(s, num_classes)

    def plan(self, graph: Graph, targets: Tensor) -> tuple[Graph, Tensor]:
        return graph, targets

    def batch(self, plan: tuple[Graph, Tensor], rows: Tensor | None) -> Batch:
        graph, targets = plan
        outputs, places = (targets if rows is None else targets[rows]).unique(return_inverse=True)
        nodes, blocks = receptive_field(graph, outputs, self.settings.encoder_layers)
        return Batch(graph.inputs(nodes), blocks, places)

    def run(self, batch: Batch) -> Output:
        z = gather(self.encoder(self.projection(batch.inputs), batch.blocks), batch.rows)
        return Output(self.head(z), z)
