"""A trained model with all that is needed to use it, in memory and on disk."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

import hopgt
from hopgt.data.features import NUMBER
from hopgt.models import GraphModel, Schema
from hopgt.models.encoding import Encoding
from hopgt.models.schema import NodeType
from hopgt.train import migration, ranks, storage
from hopgt.train.blend import Blend
from hopgt.train.ensemble import Ensemble
from hopgt.train.kinds import KINDS, TaskKind
from hopgt.train.label_propagation import Propagation
from hopgt.train.recipe import AUTO, Recipe
from hopgt.train.results import SeedResult, best_of, metrics_of
from hopgt.train.trainer import TrainSettings

_PLAIN_FIELDS = ("model_name", "target", "directed", "num_ranks")
_PROPAGATION = "propagation/"  # In the weights' file.


class KnownLabels(NamedTuple):
    """The training labels, which label walks end on."""

    ids: list[str]
    y: list[Any]  # As in the task's splits.


def join_networks(model_name: str, networks: list[GraphModel], result: SeedResult) -> GraphModel:
    weights = [network.weight for network in result.networks if network.weight]
    return Ensemble(networks, weights) if model_name == AUTO else networks[0]


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    model: GraphModel
    """With the weights of the seed and epoch of lowest validation loss."""
    recipes: list[Recipe]
    """Of the networks that it has."""
    task: TaskKind
    results: list[SeedResult]
    splits: dict[str, list[str]]
    """The ids of the train, val and test nodes."""
    marks: list[int]
    """Empty unless those ids are row numbers."""
    known: KnownLabels
    """Empty if the blend gives the walks no weight."""
    propagation: Propagation | migration.Refit | None
    model_name: str
    target: str | None
    directed: bool
    num_ranks: int

    @property
    def training(self) -> TrainSettings:
        return self.recipes[0].training

    @property
    def classes(self) -> list[str]:
        return self.task.classes

    @property
    def blend(self) -> Blend:
        return best_of(self.results).blend

    @property
    def temperature(self) -> float:
        """Divides the model's logits to give its own probabilities, without the label walks."""
        return self.blend.temperature

    @property
    def metrics(self) -> dict[str, Any]:
        """What `hopgt train --json` prints. Lists have an entry per seed."""
        return metrics_of(self.results, self.task)

    @property
    def kinds(self) -> dict[str, dict[str, str]]:
        """How each column was read, for `read_tables` to read later tables alike."""
        return {
            table.name: dict.fromkeys(table.feature_names or (), NUMBER) | table.encoding.kinds
            for table in self.model.schema.tables
        }

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        with storage.claimed(Path(folder), overwrite):
            self.write(Path(folder))

    def write(self, folder: Path) -> None:
        schema, tensors = self.model.schema, self.model.state_dict()
        if isinstance(self.propagation, Propagation):
            tensors |= {_PROPAGATION + name: x for name, x in vars(self.propagation).items()}
        nodes = {node_type.name: node_type.ids for node_type in schema.node_types}
        ids = {
            "nodes": nodes,
            "splits": self.splits,
            "marks": self.marks,
            "known": self.known._asdict(),
        }
        files = {
            storage.WEIGHTS: storage.tensor_bytes(tensors, {}),
            storage.IDS: storage.json_bytes(ids),
        }
        description = {
            "hopgt_version": hopgt.__version__,
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
            "task": {"name": self.task.name, **vars(self.task)},
            "settings": self.recipes[0].settings,  # This and the next are for people to read.
            "metrics": self.metrics,
            "networks": [(r.name, r.settings, asdict(r.training)) for r in self.recipes],
            "node_types": [*map(_described, schema.node_types)],
            "edge_types": [*map(_described, schema.edge_types)],
            "relations": schema.relations,
            "results": [asdict(result) for result in self.results],
        }
        digests = {name: storage.digest(content) for name, content in files.items()}
        description["sha256"] = digests | {storage.DESCRIPTION: storage.digest(description)}
        storage.replace_run(
            folder, files | {storage.DESCRIPTION: storage.json_bytes(description, indent=1)}
        )

    @classmethod
    def load(cls, folder: str | Path, device: str | torch.device | None = None) -> "Run":
        folder = Path(folder)
        if not (folder / storage.DESCRIPTION).is_file():
            if (folder / storage.CHECKPOINT).exists():
                raise FileNotFoundError(f"{folder}: is unfinished; repeat its command to resume")
            raise FileNotFoundError(f"{folder}: is not a run: it has no {storage.DESCRIPTION}")
        saved = storage.read_json(folder / storage.DESCRIPTION)
        ids = storage.read_json(folder / storage.IDS)
        tensors, _ = storage.read_tensors(folder / storage.WEIGHTS)
        try:
            migration.upgrade_run(saved, ids)
            _check_digests(folder, saved)
            run = cls._of(saved, ids, tensors)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
            raise ValueError(f"{folder}: is damaged: {' '.join(cause.split())}") from None
        run.model.to(ranks.choose_device(device)).eval()
        return run

    @classmethod
    def _of(cls, saved: dict[str, Any], ids: dict[str, Any], tensors: dict[str, Any]) -> "Run":
        node_types, edge_types = (
            [
                NodeType(
                    **t | {"encoding": Encoding(**t["encoding"])}, ids=ids["nodes"].get(t["name"])
                )
                for t in saved[key]
            ]
            for key in ("node_types", "edge_types")
        )
        schema = Schema(node_types, saved["relations"], {}, edge_types)
        known = KnownLabels(**ids["known"])
        if len(known.ids) != len(known.y) or any(
            t.ids and len(t.ids) != t.num_nodes for t in node_types
        ):
            raise ValueError(f"{storage.IDS} has too few or too many ids")
        task = KINDS[saved["task"].pop("name")](**saved["task"])
        recipes = [
            Recipe(name, own, TrainSettings(**rest)) for name, own, rest in saved["networks"]
        ]
        results = [SeedResult.from_json(entry) for entry in saved["results"]]
        with torch.random.fork_rng([]):
            networks = [recipe.build(schema, task.outputs) for recipe in recipes]
        model = join_networks(saved["model_name"], networks, best_of(results))
        fitted = {
            key.removeprefix(_PROPAGATION): tensors.pop(key)
            for key in [*tensors]
            if key.startswith(_PROPAGATION)
        }
        model.load_state_dict(tensors)
        propagation: Any = Propagation(**fitted) if fitted else None
        if known.ids and not fitted:
            propagation = migration.Refit(
                torch.tensor(known.y), task, recipes[0].training.walk_profiles
            )
        plain = {name: saved[name] for name in _PLAIN_FIELDS}
        return cls(
            model, recipes, task, results, ids["splits"], ids["marks"], known, propagation, **plain
        )


def _described(table: NodeType) -> dict[str, Any]:
    kept = {name: value for name, value in vars(table).items() if name != "ids"}
    return kept | {"encoding": vars(table.encoding)}


def _check_digests(folder: Path, saved: dict[str, Any]) -> None:
    description = {
        key: value for key, value in saved.items() if key not in ("format_version", "sha256")
    }
    for name, expected in saved["sha256"].items():
        if name not in (storage.DESCRIPTION, storage.IDS, storage.WEIGHTS):
            raise ValueError(f"{storage.DESCRIPTION} names the unknown file {name!r}")
        content = description if name == storage.DESCRIPTION else (folder / name).read_bytes()
        if storage.digest(content) != expected:
            raise ValueError(f"{name} was changed, or is another run's")
