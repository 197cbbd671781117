"""`train`: from a graph to a run, over several seeds, with checkpoints."""

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from hopgt.data import load_graph
from hopgt.models import MODELS, Graph, GraphModel, Schema
from hopgt.models.parts import node_ids, read_parts
from hopgt.train import ranks, storage
from hopgt.train.feed import Feed
from hopgt.train.run import Run, SeedResult, best_of
from hopgt.train.task import Task, labelled_type, node_store
from hopgt.train.trainer import Trainer, TrainSettings, seeded


def train(
    data: Any = None,
    model: str = "h2gormer",
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    target: str | None = None,
    directed: bool = False,
    device: str | torch.device | None = None,
    progress: bool = False,
    **settings: Any,
) -> Run:
    """Trains a node classifier, and scores each seed's best weights on the test split.

    Args:
        data: a `HeteroData` or `Data` with `y` and masks, or what `hopgt.data.load_graph` takes.
        out: the folder to save the run in. An unfinished run of the same call resumes.
        target: the node type to classify, if several have labels.
        settings: fields of `TrainSettings` and of the model's `settings_type`.
    """
    model_type, chosen, training = _split_settings(model, settings)
    device = ranks.choose_device(device)
    with ExitStack() as stack:
        stack.enter_context(ranks.process_group(device))
        folder = Path(out) if out is not None and ranks.rank() == 0 else None
        if folder and not overwrite:
            storage.refuse_finished(folder)  # Before a graph is read, which can take a while.
        if data is None or isinstance(data, str | Path):
            data = load_graph(data, directed=directed)
        schema = Schema.of(data)
        target = labelled_type(data, target)
        task = Task.of(data, Graph.of(data, schema, device), target)
        ids = node_ids(node_store(data, target))
        test_rows = task.test.targets if target is None else task.graph.type_row[task.test.targets]
        test_ids = [ids[row] for row in test_rows.tolist()]
        fingerprint = _fingerprint(data, task) if folder else None
        del data

        def new_model(seed: int) -> GraphModel:
            with seeded(device, seed):
                return model_type(schema, len(task.classes), **chosen).to(device)

        feed = Feed(new_model(training.seed), task, training.batch_size)
        training = replace(training, batch_size=feed.batch_size)
        checkpoint = saved = None
        if folder:
            stack.enter_context(storage.claimed(folder, overwrite))
            identity = {"model": model, **chosen, **asdict(training), "ranks": ranks.count()}
            checkpoint = storage.Checkpoint(folder, {**identity, "data": fingerprint})
            saved = checkpoint.read(overwrite)
        seeds = _Seeds(feed, training, checkpoint, progress and ranks.rank() == 0)
        seeds.train_all(new_model, ranks.from_first(saved))

        feed.model.load_state_dict(seeds.kept_weights)
        run = Run(
            feed.model.eval(),
            training,
            seeds.results,
            test_ids,
            model_name=model,
            target=target,
            classes=task.classes,
            multi_label=task.multi_label,
            directed=directed or not any("__rev_" in name for name in schema.relations),
            num_ranks=ranks.count(),
        )
        if folder:
            run.write(folder)
            (folder / storage.CHECKPOINT).unlink(missing_ok=True)
    return run


def _split_settings(
    model: str, settings: dict[str, Any]
) -> tuple[type[GraphModel], dict[str, Any], TrainSettings]:
    if model not in MODELS:
        raise ValueError(f"train: expected a model among {list(MODELS)}, got {model!r}")
    model_type = MODELS[model]
    rest = {**model_type.training_defaults, **settings}
    training = {f.name: rest.pop(f.name) for f in fields(TrainSettings) if f.name in rest}
    return model_type, asdict(model_type.settings_type(**rest)), TrainSettings(**training)


class _Seeds:
    """Trains one seed after another, and keeps the weights of the best."""

    def __init__(
        self,
        feed: Feed,
        settings: TrainSettings,
        checkpoint: storage.Checkpoint | None,
        progress: bool,
    ) -> None:
        self.feed, self.settings = feed, settings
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
            model = self.feed.model if seed == first else new_model(seed)
            trainer = Trainer(model, self.feed, self.settings, seed)
            if saved:
                trainer.restore(saved.tensors, saved.notes["history"])
                saved = None
            self.fit(trainer)
            result = SeedResult(seed, trainer.best_epoch, trainer.evaluate("test"), trainer.history)
            self.results.append(result)
            if best_of(self.results) is result:
                self.kept_weights = trainer.best_weights

    def fit(self, trainer: Trainer) -> None:
        steps, epochs_done = self.feed.num_steps("train"), len(trainer.history)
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


def _fingerprint(data: Any, task: Task) -> str:
    """Of all that training reads, so that a run never resumes on other data."""
    graph = task.graph
    names = [vars(node_type) for node_type in graph.schema.node_types], graph.schema.relations
    digest = hashlib.sha256(json.dumps([names, task.classes]).encode())
    features = [x for _, x, _, _ in read_parts(data).node_sets.values() if x is not None]
    features += [x for _, x in graph.edge_attr if isinstance(x, Tensor)]
    structure = graph.node_type, graph.edge_index, graph.edge_type
    for tensor in (*features, *structure, *task.train, *task.val, task.test.targets):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
