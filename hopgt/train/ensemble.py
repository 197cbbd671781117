"""Networks that learn apart, and are scored as one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hopgt.models import Graph, GraphModel, Output, Schema


class Ensemble(GraphModel):
    """A weighted sum of its members' logits, by default their mean, and the first's embeddings."""

    def __init__(self, members: list[GraphModel], weights: Sequence[float] | None = None) -> None:
        nn.Module.__init__(self)  # The members have the input projections.
        self.members = nn.ModuleList(members)
        self.weights = list(weights or [1 / len(members)] * len(members))
        self.settings, self.num_classes = members[0].settings, members[0].num_classes

    @property
    def schema(self) -> Schema:
        return members_of(self)[0].schema

    def input_weights(self) -> list[nn.Parameter]:
        return [weight for member in members_of(self) for weight in member.input_weights()]

    def plan(self, graph: Graph, targets: Tensor) -> dict[Any, Any]:
        """Members with equal settings share their searches."""
        distinct = {member.settings: member for member in members_of(self)}
        return {settings: member.plan(graph, targets) for settings, member in distinct.items()}

    def batch(self, plan: dict[Any, Any], rows: Tensor | None) -> tuple[Any, ...]:
        distinct = {member.settings: member for member in members_of(self)}
        batches = {
            settings: member.batch(plan[settings], rows) for settings, member in distinct.items()
        }
        return tuple(batches[member.settings] for member in members_of(self))

    def run(self, batch: Any) -> Output:
        outputs = outputs_of_members(self, batch)
        return outputs[0]._replace(
            logits=weighted_sum([out.logits for out in outputs], self.weights)
        )


def weighted_sum(logits: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    return torch.stack([weight * part for part, weight in zip(logits, weights, strict=True)]).sum(0)


def members_of(model: GraphModel) -> list[Any]:
    return list(model.members) if isinstance(model, Ensemble) else [model]


def outputs_of_members(model: GraphModel, batch: Any) -> list[Output]:
    batches = batch if isinstance(model, Ensemble) else [batch]
    return [member.run(own) for member, own in zip(members_of(model), batches, strict=True)]
