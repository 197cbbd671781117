"""`train`: from a graph to a run, over several seeds, with checkpoints."""

import hashlib
import json
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hopgt.data import load_graph
from hopgt.extras import needs_extra
from hopgt.models import MODELS, Graph, GraphModel, Schema
from hopgt.models.parts import node_ids, read_parts
from hopgt.train import ranks, storage
from hopgt.train.defaults import ANY_GRAPH, graph_defaults, preset_settings
from hopgt.train.ensemble import with_members
from hopgt.train.label_propagation import propagate_to_splits
from hopgt.train.loader import Loader
from hopgt.train.run import KnownLabels, Run, best_of
from hopgt.train.seeds import Seeds
from hopgt.train.task import Split, Task, labelled_type, node_store
from hopgt.train.trainer import TrainSettings, seeded


def train(
    data: Any = None,
    model: str = "h2gormer",
    *,
    preset: str | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    plots: bool = False,
    target: str | None = None,
    directed: bool = False,
    device: str | torch.device | None = None,
    progress: bool = False,
    **settings: Any,
) -> Run:
    """Trains a node classifier, and scores each seed's best weights on the test split.

    Args:
        data: a `HeteroData` or `Data` with `y` and masks, or what `hopgt.data.load_graph` takes.
        preset: named settings, in place of the defaults that depend on the graph.
        out: the folder to save the run in. An unfinished run of the same call resumes.
        plots: also draw learning curves, the confusion matrix and the embeddings in `out`.
        target: the node type to classify, if several have labels.
        settings: fields of `TrainSettings` and of the model's `settings_type`.
    """
    if model not in MODELS:
        raise ValueError(f"train: expected a model among {list(MODELS)}, got {model!r}")
    model_type, given = MODELS[model], settings
    settings = {**(ANY_GRAPH if preset is None else preset_settings(model, preset)), **given}
    _split_settings(model_type, settings)  # A wrong one is refused before the graph is read.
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
        fingerprint = _fingerprint(data, task) if folder else None
        del data
        if earlier := ranks.from_first(None if overwrite else _earlier_release(folder, model)):
            settings = {**earlier, **given}
        propagated = propagate_to_splits(task, _split_settings(model_type, settings)[1])
        if preset is None and not earlier:
            walks = bool(propagated["val"].any())
            settings = {**graph_defaults(model_type, task, settings, walks), **settings}
        chosen, training = _split_settings(model_type, settings)

        def ids_of(split: Split) -> list[str]:
            rows = split.targets if target is None else task.graph.type_row[split.targets]
            return [ids[row] for row in rows.tolist()]

        def new_model(seed: int) -> GraphModel:
            with seeded(device, seed):
                network = partial(model_type, schema, len(task.classes), **chosen)
                return with_members(training.members, network).to(device)

        loader = Loader(new_model(training.seed), task, training.batch_size)
        training = replace(training, batch_size=loader.batch_size)
        checkpoint = saved = None
        if folder:
            stack.enter_context(storage.claimed(folder, overwrite))
            identity = {"model": model, **chosen, **asdict(training), "ranks": ranks.count()}
            checkpoint = storage.Checkpoint(folder, {**identity, "data": fingerprint})
            saved = checkpoint.read(overwrite, _class_defaults(model_type))
        seeds = Seeds(loader, propagated, training, checkpoint, progress and ranks.rank() == 0)
        seeds.train_all(new_model, ranks.from_first(saved))

        loader.model.load_state_dict(seeds.kept_weights)
        blend = best_of(seeds.results).blend
        known = (ids_of(task.train), task.train.y.tolist()) if blend.walks else ([], [])
        run = Run(
            loader.model.eval(),
            training,
            seeds.results,
            ids_of(task.test),
            KnownLabels(*known),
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
        if plots and out is not None:
            split = "test" if len(task.test.y) else "val"
            logits, embeddings, _ = loader.outputs(run.model, split)  # Every rank has a share.
            if folder:
                with needs_extra("plotting", "train"):
                    from hopgt.train.plots import draw  # Its libraries take seconds to import.

                logits = blend(logits, propagated[split])
                draw(folder, run, split, logits, embeddings, getattr(task, split).y)
    return run


def _split_settings(
    model_type: type[GraphModel], settings: dict[str, Any]
) -> tuple[dict[str, Any], TrainSettings]:
    rest = {**model_type.training_defaults, **settings}
    training = {f.name: rest.pop(f.name) for f in fields(TrainSettings) if f.name in rest}
    return asdict(model_type.settings_type(**rest)), TrainSettings(**training)


def _class_defaults(model_type: type[GraphModel]) -> dict[str, Any]:
    chosen, training = _split_settings(model_type, {})
    return {**chosen, **asdict(training)}


def _earlier_release(folder: Path | None, model: str) -> dict[str, Any] | None:
    """The settings of an unfinished run that began with fewer of them, and so other defaults."""
    began = storage.unfinished_identity(folder) if folder else {}
    names = _class_defaults(MODELS[model]).keys()
    if began.get("model") != model or began.keys() >= names:
        return None
    return {name: began[name] for name in names if name in began}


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
