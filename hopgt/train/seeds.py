"""Trains each network for one seed after another, and blends them with the label walks."""

import math
from dataclasses import asdict
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm

from hopgt.models import GraphModel
from hopgt.train import storage
from hopgt.train.blend import Blend, fit_weights
from hopgt.train.ensemble import weighted_sum
from hopgt.train.label_propagation import Evidence
from hopgt.train.loader import Loader
from hopgt.train.recipe import Recipe
from hopgt.train.results import NetworkResult, SeedResult, best_of
from hopgt.train.task import Task
from hopgt.train.trainer import Epoch, Trainer, seeded

Weights = dict[str, Tensor]


class Fitted(NamedTuple):
    weights: Weights
    history: list[Epoch]


def new_model(recipe: Recipe, task: Task, seed: int) -> GraphModel:
    with seeded(task.graph.device, seed):
        return recipe.build(task.graph.schema, task.kind.outputs).to(task.graph.device)


class Seeds:
    """Keeps the result of each seed, and the weights of the best."""

    def __init__(
        self,
        networks: list[tuple[Recipe, Loader]],
        evidence: dict[str, Evidence],
        checkpoint: storage.Checkpoint | None,
        progress: bool,
    ) -> None:
        self.networks, self.evidence, self.task = networks, evidence, networks[0][1].task
        self.checkpoint, self.progress = checkpoint, progress
        self.results: list[SeedResult] = []
        self.kept: list[Weights] = []  # Of the best seed, for each network.
        self.fitted: list[Fitted] = []  # Of the seed that is being trained.

    def train_all(self, saved: storage.Saved | None) -> None:
        """Leaves the kept weights in the loaders' models."""
        if saved:
            self._restore(saved)
        settings = self.networks[0][0].training
        for seed in range(settings.seed + len(self.results), settings.seed + settings.seeds):
            for recipe, loader in self.networks[len(self.fitted) :]:
                model = new_model(recipe, self.task, seed)
                trainer = Trainer(model, loader, recipe.training, seed, self._rival())
                if saved:
                    trainer.restore(saved.tensors, saved.notes["history"])
                    saved = None
                self._fit(recipe.name, trainer)
                self.fitted.append(Fitted(trainer.best_weights, trainer.history))
            weights = [fitted.weights for fitted in self.fitted]
            self._load(weights)
            self.results.append(result := self._score(seed))
            self.kept, self.fitted = weights if best_of(self.results) is result else self.kept, []
        self._load(self.kept)

    def _rival(self) -> float:
        """The lowest val loss so far: of this seed's networks, or of the label walks alone."""
        if not self.fitted:
            return math.inf
        of_walks, _ = self.task.kind.calibrate(self.evidence["val"].logits, self.task.val.y)
        return min(of_walks, *(epoch.val_loss for each in self.fitted for epoch in each.history))

    def _load(self, weights: list[Weights]) -> None:
        for (_, loader), state in zip(self.networks, weights, strict=True):
            loader.model.eval().load_state_dict(state)

    def _score(self, seed: int) -> SeedResult:
        kind, val, test = self.task.kind, self.task.val.y, self.task.test.y
        of_val, of_test = (
            [loader.outputs(loader.model, split).logits for _, loader in self.networks]
            for split in ("val", "test")
        )

        def alone(val_logits: Tensor, test_logits: Tensor) -> dict[str, float]:
            scale = kind.fit_scale(val_logits, val)
            return kind.score(
                scale * test_logits, test, kind.fit_threshold(scale * val_logits, val)
            )

        weights = fit_weights(kind, of_val, val)
        networks = [
            NetworkResult(recipe.name, weight, fitted.history, alone(*logits))
            for (recipe, _), weight, fitted, *logits in zip(
                self.networks, weights, self.fitted, of_val, of_test, strict=True
            )
        ]
        val_logits, test_logits = weighted_sum(of_val, weights), weighted_sum(of_test, weights)
        blend = Blend.fit(kind, val_logits, self.evidence["val"], val)
        final = blend(test_logits, self.evidence["test"]), test, blend.threshold
        return SeedResult(
            seed,
            sorted(networks, key=lambda network: -network.weight),
            blend,
            kind.score(*final),
            alone(val_logits, test_logits),
            kind.score(kind.constant(self.task.train.y).expand(len(test), -1), test),
            kind.by_class(*final),
        )

    def _fit(self, name: str, trainer: Trainer) -> None:
        steps, epochs_done = trainer.loader.num_steps("train"), len(trainer.history)
        bar = tqdm(
            desc=f"seed {trainer.seed}, {name}"
            + f", resumed after epoch {epochs_done}" * bool(epochs_done),
            total=trainer.settings.epochs * steps,
            initial=epochs_done * steps,
            unit="step",
            mininterval=0.5,
            disable=not self.progress,
        )

        def after_epoch() -> None:
            last = trainer.history[-1]
            status = (
                f"val loss {last.val_loss:.3f}, {self.task.kind.metrics[0]} {last.val_score:.3g}"
            )
            bar.set_postfix_str(f"epoch {len(trainer.history)}, {status}", refresh=False)
            if self.checkpoint and self.checkpoint.due:
                self._save(self.checkpoint, trainer)

        with bar:
            trainer.fit(after_epoch, bar.update)
            bar.total = bar.n

    def _save(self, checkpoint: storage.Checkpoint, trainer: Trainer) -> None:
        tensors = trainer.state() | {f"kept{i}": weights for i, weights in enumerate(self.kept)}
        tensors |= {f"fitted{i}": fitted.weights for i, fitted in enumerate(self.fitted)}
        notes = {
            "history": trainer.history,
            "fitted": [fitted.history for fitted in self.fitted],
            "results": [asdict(result) for result in self.results],
        }
        checkpoint.write(tensors, notes)

    def _restore(self, saved: storage.Saved) -> None:
        tensors, notes = saved
        self.results = [SeedResult.from_json(entry) for entry in notes["results"]]
        self.kept = [tensors[f"kept{i}"] for i in range(len(self.networks)) if self.results]
        self.fitted = [
            Fitted(tensors[f"fitted{i}"], [Epoch(*epoch) for epoch in history])
            for i, history in enumerate(notes["fitted"])
        ]
