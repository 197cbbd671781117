"""Trains one seed after another, and blends each with the label walks."""

from collections.abc import Callable
from dataclasses import asdict

from torch import Tensor
from tqdm import tqdm

from hopgt.models import GraphModel
from hopgt.train import storage
from hopgt.train.label_propagation import Blend
from hopgt.train.loader import Loader
from hopgt.train.metrics import score_logits
from hopgt.train.run import SeedResult, best_of
from hopgt.train.trainer import Trainer, TrainSettings


class Seeds:
    """Keeps the result of each seed, and the weights of the best."""

    def __init__(
        self,
        loader: Loader,
        propagated: dict[str, Tensor],
        settings: TrainSettings,
        checkpoint: storage.Checkpoint | None,
        progress: bool,
    ) -> None:
        self.loader, self.propagated, self.settings = loader, propagated, settings
        self.checkpoint, self.progress = checkpoint, progress
        self.results: list[SeedResult] = []
        self.kept_weights: dict[str, Tensor] = {}

    def train_all(
        self, new_model: Callable[[int], GraphModel], saved: storage.Saved | None
    ) -> None:
        if saved:
            self.results = [SeedResult.from_json(entry) for entry in saved.notes["results"]]
            self.kept_weights = saved.tensors.get("kept", {})
        first = self.settings.seed
        for seed in range(first + len(self.results), first + self.settings.seeds):
            model = self.loader.model if seed == first else new_model(seed)
            trainer = Trainer(model, self.loader, self.settings, seed)
            if saved:
                trainer.restore(saved.tensors, saved.notes["history"])
                saved = None
            self.fit(trainer)
            self.results.append(result := self.score(trainer))
            if best_of(self.results) is result:
                self.kept_weights = trainer.best_weights

    def score(self, trainer: Trainer) -> SeedResult:
        task, logits = self.loader.task, trainer.logits("test")
        blend = Blend.fit(trainer.logits("val"), self.propagated["val"], task.val.y)
        test = score_logits(blend(logits, self.propagated["test"]), task.test.y)
        alone = score_logits(logits, task.test.y)
        return SeedResult(trainer.seed, trainer.best_epoch, test, trainer.history, blend, alone)

    def fit(self, trainer: Trainer) -> None:
        steps, epochs_done = self.loader.num_steps("train"), len(trainer.history)
        bar = tqdm(
            desc=f"seed {trainer.seed}"
            + f", resumed after epoch {epochs_done}" * bool(epochs_done),
            total=self.settings.epochs * steps,
            initial=epochs_done * steps,
            unit="step",
            mininterval=0.5,
            disable=not self.progress,
        )

        def after_epoch() -> None:
            last = trainer.history[-1]
            status = f"val loss {last.val_loss:.3f}, accuracy {last.val_accuracy:.1%}"
            bar.set_postfix_str(f"epoch {len(trainer.history)}, {status}", refresh=False)
            if self.checkpoint and self.checkpoint.due:
                self.checkpoint.write(
                    {**trainer.state(), "kept": self.kept_weights},
                    {"history": trainer.history, "results": [asdict(r) for r in self.results]},
                )

        with bar:
            trainer.fit(after_epoch, bar.update)
            bar.total = bar.n
