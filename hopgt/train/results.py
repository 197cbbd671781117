"""What the training of one seed gave."""

from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from hopgt.train.blend import Blend
from hopgt.train.kinds import TaskKind
from hopgt.train.trainer import Epoch, best_epoch

Scores = dict[str, float]  # Empty without a test split.


class NetworkResult(NamedTuple):
    name: str
    weight: float  # Of its logits in the model's.
    history: list[Epoch]
    test: Scores  # On its own.

    @classmethod
    def from_json(cls, entry: list[Any]) -> "NetworkResult":
        name, weight, history, test = entry
        return cls(name, weight, [Epoch(*epoch) for epoch in history], test)


@dataclass(frozen=True)
class SeedResult:
    seed: int
    networks: list[NetworkResult]  # The one of most weight is first.
    blend: Blend
    test: Scores
    network_test: Scores  # The same without the label walks.
    constant_test: Scores  # Of the majority or the median.
    class_test: dict[str, Scores]

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "SeedResult":
        networks = [*map(NetworkResult.from_json, entry["networks"])]
        return cls(**{**entry, "networks": networks, "blend": Blend(*entry["blend"])})

    @property
    def history(self) -> list[Epoch]:
        return self.networks[0].history

    @property
    def best_epoch(self) -> int:
        """From 0."""
        return best_epoch(self.history)


def best_of(results: list[SeedResult]) -> SeedResult:
    return min(results, key=lambda result: result.blend.val_loss)


def metrics_of(results: list[SeedResult], kind: TaskKind) -> dict[str, Any]:
    def by_seed(prefix: str, scores: list[Scores]) -> dict[str, list[float]]:
        return {
            prefix + name: [each[name] for each in scores] for name in (scores[0] if scores else ())
        }

    saved = best_of(results)
    of_columns = [
        n.test for r in results if r.networks[1:] for n in r.networks if n.name == "columns"
    ]
    metrics = {
        **{f"test_{name}": [] for name in kind.metrics},
        **by_seed("test_", [r.test for r in results]),
        **by_seed("constant_", [r.constant_test for r in results if r.constant_test]),
        **by_seed("columns_", of_columns),
        f"val_{kind.metrics[0]}": [r.blend.val_score for r in results],
        "val_loss": [r.blend.val_loss for r in results],
        "epochs": [len(r.history) for r in results],
        "seeds": [r.seed for r in results],
        "saved_seed": saved.seed,
        "seconds_per_epoch": median(epoch.seconds for r in results for epoch in r.history),
    }
    return metrics | ({"classes": saved.class_test} if saved.class_test else {})
