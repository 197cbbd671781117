"""A trained model with all that is needed to use it, in memory and on disk."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

import hopgt
from hopgt.models import MODELS, GraphModel, Schema
from hopgt.models.schema import NodeType
from hopgt.train import ranks, storage
from hopgt.train.ensemble import with_members
from hopgt.train.label_propagation import Blend
from hopgt.train.metrics import METRICS
from hopgt.train.trainer import Epoch, TrainSettings


@dataclass(frozen=True)
class SeedResult:
    seed: int
    best_epoch: int  # From 0.
    test: dict[str, float]  # `METRICS`; empty without a test split.
    history: list[Epoch]
    blend: Blend
    network_test: dict[str, float]  # The same without the label walks.

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "SeedResult":
        history = [Epoch(*epoch) for epoch in entry["history"]]
        best = history[entry["best_epoch"]]
        # Format 1 had no label walks.
        blend = entry.get("blend", (1 / best.temperature, 0.0, best.val_loss, best.val_accuracy))
        entry = {"network_test": entry["test"], **entry}
        return cls(**{**entry, "history": history, "blend": Blend(*blend)})

    @property
    def best(self) -> Epoch:
        return self.history[self.best_epoch]


def best_of(results: list[SeedResult]) -> SeedResult:
    return min(results, key=lambda result: result.blend.val_loss)


class KnownLabels(NamedTuple):
    """The training labels, which label walks end on."""

    ids: list[str]
    y: list[Any]  # A class number for each, or a list with a number for each class.


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    model: GraphModel
    """With the weights of the seed and epoch of lowest validation loss."""
    training: TrainSettings
    results: list[SeedResult]
    test_ids: list[str]
    known: KnownLabels
    """Empty if the blend gives the walks no weight."""
    model_name: str
    target: str | None
    classes: list[str]
    multi_label: bool
    directed: bool
    num_ranks: int

    @property
    def temperature(self) -> float:
        """Divides the model's logits to give its own probabilities, without the label walks."""
        return best_of(self.results).best.temperature

    @property
    def blend(self) -> Blend:
        return best_of(self.results).blend

    @property
    def metrics(self) -> dict[str, Any]:
        """What `hopgt train --json` prints. Lists have an entry per seed."""
        results = self.results
        return {
            **{f"test_{name}": [r.test[name] for r in results if r.test] for name in METRICS},
            "val_accuracy": [r.blend.val_accuracy for r in results],
            "val_loss": [r.blend.val_loss for r in results],
            "epochs": [len(r.history) for r in results],
            "seeds": [r.seed for r in results],
            "saved_seed": best_of(results).seed,
            "seconds_per_epoch": median(epoch.seconds for r in results for epoch in r.history),
        }

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        with storage.claimed(Path(folder), overwrite):
            self.write(Path(folder))

    def write(self, folder: Path) -> None:
        schema = self.model.schema
        nodes = {node_type.name: node_type.ids for node_type in schema.node_types}
        ids = {"nodes": nodes, "test": self.test_ids, "known": self.known._asdict()}
        description = {
            "hopgt_version": hopgt.__version__,
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
            "settings": asdict(self.model.settings),
            "training": asdict(self.training),
            "metrics": self.metrics,
            "node_types": [
                {name: value for name, value in vars(node_type).items() if name != "ids"}
                for node_type in schema.node_types
            ],
            "relations": schema.relations,
            "results": [asdict(result) for result in self.results],
        }
        files = {
            storage.WEIGHTS: storage.tensor_bytes(self.model.state_dict(), {}),
            storage.IDS: storage.json_bytes(ids),
            storage.DESCRIPTION: storage.json_bytes(description, indent=1),
        }
        storage.replace_run(folder, files)

    @classmethod
    def load(cls, folder: str | Path, device: str | torch.device | None = None) -> "Run":
        folder = Path(folder)
        if not (folder / storage.DESCRIPTION).is_file():
            if (folder / storage.CHECKPOINT).exists():
                raise FileNotFoundError(f"{folder}: is unfinished; repeat its command to resume")
            raise FileNotFoundError(f"{folder}: is not a run: it has no {storage.DESCRIPTION}")
        saved = storage.read_json(folder / storage.DESCRIPTION)
        ids = storage.read_json(folder / storage.IDS)
        weights, _ = storage.read_tensors(folder / storage.WEIGHTS)
        try:
            types = [NodeType(**t, ids=ids["nodes"][t["name"]]) for t in saved["node_types"]]
            schema = Schema(types, saved["relations"], scaling={})
            training, classes = TrainSettings(**saved["training"]), len(saved["classes"])
            network = partial(MODELS[saved["model_name"]], schema, classes, **saved["settings"])
            with torch.random.fork_rng([]):
                model = with_members(training.members, network)
            model.load_state_dict(weights)
            run = cls(
                model,
                training,
                [SeedResult.from_json(entry) for entry in saved["results"]],
                ids["test"],
                KnownLabels(**ids["known"]) if "known" in ids else KnownLabels([], []),
                **{name: saved[name] for name in _PLAIN_FIELDS},
            )
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"{folder}: is damaged: {type(error).__name__}: {error}") from None
        model.to(ranks.choose_device(device)).eval()
        return run


_PLAIN_FIELDS = ("model_name", "target", "classes", "multi_label", "directed", "num_ranks")
