"""Weighs the networks against one another, and then against the label walks, on validation."""

from typing import NamedTuple

import torch
from torch import Tensor

from hopgt.train.ensemble import weighted_sum
from hopgt.train.kinds import TaskKind
from hopgt.train.label_propagation import Evidence

PARTS = 8


def fit_weights(kind: TaskKind, logits: list[Tensor], y: Tensor) -> list[float]:
    """Greedy ensemble selection (Caruana et al., 2004) among the calibrated networks."""
    if len(logits) == 1:
        return [1.0]
    scales = [kind.fit_scale(each, y) for each in logits]

    def weights(picks: list[int]) -> list[float]:
        return [scale * picks.count(number) / len(picks) for number, scale in enumerate(scales)]

    def trial(picks: list[int]) -> tuple[float, list[int]]:
        return kind.calibrate(weighted_sum(logits, weights(picks)), y)[0], picks

    steps: list[tuple[float, list[int]]] = [(torch.inf, [])]
    for _ in range(PARTS):
        steps.append(min(trial([*steps[-1][1], number]) for number in range(len(logits))))
    return weights(min(steps)[1])


class Blend(NamedTuple):
    """Calibrated logits are network · the model's + walks · the propagated ones.

    For a node that reaches no label they are the model's over `temperature`.
    """

    network: float
    walks: float
    val_loss: float
    val_score: float
    temperature: float
    threshold: float

    @classmethod
    def fit(cls, kind: TaskKind, logits: Tensor, evidence: Evidence, y: Tensor) -> "Blend":
        loss, temperature = kind.calibrate(logits, y)
        alone = cls(1 / temperature, 0.0, loss, 0.0, temperature, 0.0)
        blends, reached = [alone], evidence.reached[:, 0]
        for share in (part / PARTS for part in range(1, PARTS) if reached.any()):
            network = (1 - share) / temperature
            mixed = network * logits + share * evidence.logits
            scale = kind.fit_scale(mixed[reached], y[reached])
            blend = alone._replace(network=scale * network, walks=scale * share)
            loss = float(kind.summed_loss(blend(logits, evidence), y)) / len(y)
            blends.append(blend._replace(val_loss=loss))
        best = min(blends, key=lambda blend: blend.val_loss)
        threshold = kind.fit_threshold(final := best(logits, evidence), y)
        return best._replace(val_score=kind.val_score(final, y, threshold), threshold=threshold)

    def __call__(self, logits: Tensor, evidence: Evidence) -> Tensor:
        mixed = self.network * logits + self.walks * evidence.logits
        return mixed.where(evidence.reached, logits / self.temperature)
