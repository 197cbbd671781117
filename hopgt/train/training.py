"""`train`: from a graph to a run, over several seeds, with checkpoints."""

import hashlib
import json
import logging
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hopgt.data import load_graph
from hopgt.data.fields import SPLITS
from hopgt.extras import needs_extra
from hopgt.models import Graph, Schema
from hopgt.models.parts import node_ids, read_parts
from hopgt.train import marks, migration, ranks, report, storage
from hopgt.train.ensemble import weighted_sum
from hopgt.train.label_propagation import Evidence, Propagation, Walks, most_voters
from hopgt.train.loader import Loader
from hopgt.train.profiles import node_keys
from hopgt.train.recipe import AUTO, Recipe, implied_model, preset_settings, recipes
from hopgt.train.results import best_of
from hopgt.train.run import KnownLabels, Run, join_networks
from hopgt.train.seeds import Seeds, new_model
from hopgt.train.task import Task, labelled_type, node_store
from hopgt.train.trainer import TrainSettings

logger = logging.getLogger("hopgt")


def train(
    data: Any = None,
    model: str | None = None,
    *,
    task: str | None = None,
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
    """Trains a model of the nodes' labels, and scores each seed's best weights on the test split.

    Args:
        data: a `HeteroData` or `Data` with `y` and masks, or what `hopgt.data.load_graph` takes.
        model: by default "auto", which blends three networks as the validation split decides.
        task: "classification", "multilabel" or "regression". By default the labels say which.
        preset: named settings of one of the papers' models.
        out: the folder to save the run in. An unfinished run of the same call resumes.
        plots: also draw learning curves, the errors and the embeddings in `out`.
        target: the node type to predict, if several have labels.
        settings: fields of `TrainSettings` and of the networks' `settings_type`.
    """
    device = ranks.choose_device(device)
    with ExitStack() as stack:
        stack.enter_context(ranks.process_group(device))
        folder = Path(out) if out is not None and ranks.rank() == 0 else None
        if folder and not overwrite:
            storage.refuse_finished(folder)  # Before a graph is read, which can take a while.
        saved = ranks.from_first(_unfinished(folder, overwrite))
        model, chosen = _choose(model, preset, settings, None if overwrite else saved)
        if data is None or isinstance(data, str | Path):
            data = load_graph(data, directed=directed)
        target = labelled_type(data, target)
        graph = Graph.of(data, Schema.of(data), device)
        problem = Task.of(data, graph, target, task, needs_val=model == AUTO)
        store, nodes = node_store(data, target), graph.nodes(target)
        ids, keys = node_ids(store), node_keys(data)
        row_marks = (
            marks.marks_of(store, graph, nodes, len(nodes)) if marks.is_numbered(store) else []
        )
        fingerprint = _fingerprint(data, problem) if folder else None
        del data, store

        networks = [_with_loader(recipe, problem) for recipe in chosen]
        checkpoint = None
        if folder:
            stack.enter_context(storage.claimed(folder, overwrite))
            identity = {"model": model, "task": task, "ranks": ranks.count(), "data": fingerprint}
            for recipe, _ in networks:
                prefix = f"{recipe.name} " if networks[1:] else ""
                identity |= {prefix + name: value for name, value in recipe.flat().items()}
            checkpoint = storage.Checkpoint(folder, identity)
            saved = checkpoint.resume(saved, overwrite)
        for line in report.describe_task(problem, target):
            logger.info(line)
        propagation, evidence = _propagate(problem, chosen[0].training, keys)
        seeds = Seeds(networks, evidence, checkpoint, progress and ranks.rank() == 0)
        seeds.train_all(ranks.from_first(saved))

        result, by_name = best_of(seeds.results), {pair[0].name: pair for pair in networks}
        weighted = [network for network in result.networks if network.weight]
        kept = [by_name[network.name] for network in weighted]
        splits = {}
        for name in SPLITS:
            targets = getattr(problem, name).targets
            splits[name] = [ids[row] for row in torch.searchsorted(nodes, targets).tolist()]
        known = (splits["train"], problem.train.y.tolist()) if result.blend.walks else ([], [])
        run = Run(
            join_networks(model, [loader.model for _, loader in kept], result).eval(),
            [recipe for recipe, _ in kept],
            problem.kind,
            seeds.results,
            splits,
            row_marks,
            KnownLabels(*known),
            propagation if result.blend.walks else None,
            model_name=model,
            target=target,
            directed=directed or not any("__rev_" in name for name in graph.schema.relations),
            num_ranks=ranks.count(),
        )
        if folder:
            run.write(folder)
            (folder / storage.CHECKPOINT).unlink(missing_ok=True)
        for message in report.shortcomings(run) if ranks.rank() == 0 else ():
            warnings.warn(message, stacklevel=2)
        if plots and out is not None:
            split = "test" if len(problem.test.y) else "val"
            # Every rank computes its share of the outputs.
            outputs = [loader.outputs(loader.model, split) for _, loader in kept]
            if folder:
                with needs_extra("plotting", "train"):
                    from hopgt.train.plots import draw  # Its libraries take seconds to import.

                logits = weighted_sum(
                    [each.logits for each in outputs], [n.weight for n in weighted]
                )
                logits = result.blend(logits, evidence[split])
                draw(folder, run, split, logits, outputs[0].embeddings, getattr(problem, split).y)
    return run


def _unfinished(folder: Path | None, overwrite: bool) -> storage.Saved | None:
    if not (folder and (folder / storage.CHECKPOINT).exists()):
        return None
    try:
        return migration.upgrade_checkpoint(storage.read_checkpoint(folder))
    except (LookupError, ValueError) as error:
        if overwrite:
            return None
        raise FileExistsError(
            f"{folder}: cannot resume: {error}; pass --overwrite to start again"
        ) from None


def _choose(
    model: str | None, preset: str | None, given: dict[str, Any], saved: storage.Saved | None
) -> tuple[str, list[Recipe]]:
    if saved and (began := migration.settings_to_resume(saved, model)):
        return began[0], recipes(began[0], began[1] | given)
    model = model or implied_model(preset, given)
    return model, recipes(model, ({} if preset is None else preset_settings(model, preset)) | given)


def _with_loader(recipe: Recipe, task: Task) -> tuple[Recipe, Loader]:
    loader = Loader(new_model(recipe, task, recipe.training.seed), task, recipe.training.batch_size)
    return recipe._replace(training=replace(recipe.training, batch_size=loader.batch_size)), loader


def _propagate(
    task: Task, settings: TrainSettings, keys: Tensor
) -> tuple[Propagation | None, dict[str, Evidence]]:
    """From the train split to the other two."""
    # Without a val split of its own, nothing could say how far to trust the walks.
    steps = 0 if torch.equal(task.val.targets, task.train.targets) else settings.label_walks
    walks = Walks(task.graph, steps, lambda: keys)
    nodes = torch.cat([task.val.targets, task.test.targets])
    voters = most_voters(task.graph) if settings.walk_profiles else 0
    fit = Propagation.fit(walks, task.train, task.kind, voters)
    evidence = Evidence.none(len(nodes), task.kind.outputs, nodes.device)
    if fit:
        evidence = fit.evidence(walks, task.train.targets, nodes)
    parts = (x.split([len(task.val.y), len(task.test.y)]) for x in evidence)
    return fit, {
        split: Evidence(*pair) for split, *pair in zip(("val", "test"), *parts, strict=True)
    }


def _fingerprint(data: Any, task: Task) -> str:
    """Of all that training reads, so that a run never resumes on other data."""
    graph, tables = task.graph, read_parts(data).node_sets.values()
    types = [{k: v for k, v in vars(t).items() if k != "encoding"} for t in graph.schema.node_types]
    digest = hashlib.sha256(
        json.dumps([[types, graph.schema.relations], task.kind.classes]).encode()
    )
    features = [x for table in tables for x in (table.x, table.codes) if x is not None]
    features += [x for _, x in graph.edge_attr if isinstance(x, Tensor)]
    features += [] if graph.edge_inputs is None else [graph.edge_inputs]
    structure = graph.node_type, graph.edge_index, graph.edge_type
    for tensor in (*features, *structure, *task.train, *task.val, task.test.targets):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
