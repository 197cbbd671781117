"""Networks that start from different weights, learn apart, and are scored as one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hopgt.models import Graph, GraphModel, Output, Schema


class Ensemble(GraphModel):
    """The mean logits of its members, with the first one's embeddings. They share each search."""

    def __init__(self, members: list[GraphModel]) -> None:
        nn.Module.__init__(self)  # The members have the input projections.
        self.members = nn.ModuleList(members)
        self.settings, self.num_classes = members[0].settings, members[0].num_classes

    @property
    def schema(self) -> Schema:
        return members_of(self)[0].schema

    def input_weights(self) -> list[nn.Parameter]:
        return [weight for member in members_of(self) for weight in member.input_weights()]

    def plan(self, graph: Graph, targets: Tensor) -> Any:
        return members_of(self)[0].plan(graph, targets)

    def batch(self, plan: Any, rows: Tensor | None) -> tuple[Any, ...]:
        return members_of(self)[0].batch(plan, rows)

    def run(self, batch: Any) -> Output:
        outputs = [member.run(batch) for member in members_of(self)]
        return outputs[0]._replace(logits=torch.stack([out.logits for out in outputs]).mean(0))


def with_members(count: int, new_network: Callable[[], GraphModel]) -> GraphModel:
    return new_network() if count == 1 else Ensemble([new_network() for _ in range(count)])


def members_of(model: GraphModel) -> list[Any]:
    return list(model.members) if isinstance(model, Ensemble) else [model]
