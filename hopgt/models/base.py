"""What the training loop asks of a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from hopgt.checks import Checks
from hopgt.models.graph import Graph, Targets
from hopgt.models.projection import Featureless, InputProjection
from hopgt.models.schema import Schema
from hopgt.nn.dropout import Dropout
from hopgt.settings import Names, Settings, setting

ALL_TARGETS = 2**31  # A batch size.


@dataclass(frozen=True)
class ModelSettings(Settings):
    width: int = setting(64, "width of the hidden states", lowest=1)
    dropout: float = setting(0.5, "dropout of the hidden states", highest=1)
    input_dropout: float = setting(0.5, "dropout of the features", highest=1)
    node_dropout: float = setting(0.0, "dropout of whole nodes' inputs", highest=1)
    featureless: Featureless = setting(  # noqa: RUF009
        "learned",
        "input of a type without features: a vector per node or per hub, its degrees, or both",
    )
    mute: Names = setting((), "node types that get no input, and only pass messages on")  # noqa: RUF009
    penalize_vectors: bool = setting(False, "the L2 penalty also holds back the learned vectors")
    bias_gain: float = setting(1.0, "multiplies the input biases, and so the speed that they learn")


def mlp_head(settings: ModelSettings, outputs: int) -> nn.Module:
    width = settings.width
    return nn.Sequential(
        Dropout(settings.dropout), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
    )


class Output(NamedTuple):
    logits: Tensor  # [T, classes]
    embeddings: Tensor  # [T, width]
    penalty: Tensor | float = 0.0  # Extra loss terms, as a weighted mean over the batch.


class GraphModel(nn.Module, ABC):
    """A classifier in three stages, so that what does not change is computed once.

    `plan` does the searches for all targets, `batch` cuts out some of them, and `run` is the
    differentiable part. The first two may not depend on the weights. A target is a node number,
    or for a model of whole graphs a number in `graph.batch`.
    """

    settings_type: ClassVar[type[ModelSettings]]
    training_defaults: ClassVar[dict[str, Any]] = {}
    """Replace those of `TrainSettings` for this model."""
    # These choose the batch size, unless it is set. A few hops from a batch reach much of most
    # graphs, and then a step costs the same at any size.
    smallest_batch: ClassVar[int] = 1024
    steps_per_epoch: ClassVar[int] = 16

    def __init__(self, data: Any, num_classes: int, **settings: Any) -> None:
        """`data` is a `HeteroData`, a `Data` or a `Schema`. It fixes the feature scaling."""
        super().__init__()
        self.num_classes = Checks(type(self).__name__).integer("num_classes", num_classes, lowest=1)
        self.settings = chosen = self.settings_type(**settings)
        self.projection = InputProjection(
            Schema.of(data),
            chosen.width,
            chosen.input_dropout,
            chosen.featureless,
            chosen.bias_gain,
            chosen.mute,
            chosen.node_dropout,
        )

    @property
    def schema(self) -> Schema:
        return self.projection.schema

    def input_weights(self) -> list[nn.Parameter]:
        """What the training's `input_l2` penalises."""
        kinds = ("weight", "vectors") if self.settings.penalize_vectors else ("weight",)
        return [p for name, p in self.projection.named_parameters() if name.endswith(kinds)]

    def flatten(self, data: Any) -> Graph:
        """`data` on the model's device."""
        return Graph.of(data, self.schema, next(self.parameters()).device)

    def prepare(self, data: Any, targets: Targets = None) -> Any:
        """The batch of all `targets`. Pass it to the model in each step, instead of `data`."""
        graph = data if isinstance(data, Graph) else self.flatten(data)
        return self.batch(self.plan(graph, graph.nodes(targets)), None)

    def forward(self, data: Any, targets: Targets = None) -> Tensor:
        """The logits [T, classes] of `targets` in a PyG graph, or of a prepared batch."""
        if isinstance(data, Graph) or hasattr(data, "node_stores"):
            data = self.prepare(data, targets)
        elif targets is not None or not isinstance(data, tuple):
            expected = "to be a PyG graph, or a prepared batch without targets"
            raise TypeError(Checks(type(self).__name__).message("data", expected, type(data)))
        return self.run(data).logits

    @abstractmethod
    def plan(self, graph: Graph, targets: Tensor) -> Any: ...

    @abstractmethod
    def batch(self, plan: Any, rows: Tensor | None) -> tuple[Any, ...]:
        """A named tuple for these `rows` of the plan's targets, which may be none; None is all."""

    @abstractmethod
    def run(self, batch: Any) -> Output: ...
