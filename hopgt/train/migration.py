"""Brings what formats 1 to 3 stored into today's form. What differed is written only here."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hopgt.train import storage
from hopgt.train.kinds import TaskKind
from hopgt.train.label_propagation import Evidence, Propagation, Walks
from hopgt.train.profiles import WALKS_AT_ONCE, Profiles
from hopgt.train.recipe import Recipe, setting_names
from hopgt.train.task import Split
from hopgt.train.trainer import Epoch, best_epoch

_BEFORE_THE_SETTING = {"label_walks": 0, "walk_profiles": False}


def upgrade_run(saved: dict[str, Any], ids: dict[str, Any]) -> None:
    """Changes the description and the ids in place."""
    if saved["format_version"] == storage.FORMAT_VERSION:
        return
    name = saved["model_name"]
    saved["networks"] = [[name, saved["settings"], _BEFORE_THE_SETTING | saved["training"]]]
    saved["task"] = {"name": "multilabel" if saved["multi_label"] else "classification"}
    saved["task"]["classes"] = saved["classes"]
    saved["results"] = [_upgrade_result(name, result) for result in saved["results"]]
    saved["edge_types"], saved["sha256"] = [], {}
    for node_type in saved["node_types"]:
        node_type["encoding"] = {}
    known = ids.setdefault("known", {"ids": [], "y": []})
    ids["splits"], ids["marks"] = {"train": known["ids"], "val": [], "test": ids["test"]}, []


def upgrade_checkpoint(saved: storage.Saved) -> storage.Saved:
    """Its settings came from rules that are gone, so it `keeps_settings` when it resumes."""
    tensors, notes = saved
    if notes["format_version"] == storage.FORMAT_VERSION:
        return saved
    name = notes["identity"]["model"]
    settings = Recipe.of(name, _BEFORE_THE_SETTING).flat()
    notes["identity"] = {**settings, "task": None, **notes["identity"], "keeps_settings": True}
    notes["results"], notes["fitted"] = [_upgrade_result(name, r) for r in notes["results"]], []
    tensors["kept0"] = tensors.pop("kept", {})
    return saved


def settings_to_resume(
    saved: storage.Saved, model: str | None
) -> tuple[str, dict[str, Any]] | None:
    """The model and settings of a checkpoint that keeps them, unless another model is asked for."""
    began = saved.notes["identity"]
    if not began.get("keeps_settings") or model not in (None, began["model"]):
        return None
    return began["model"], {name: began[name] for name in setting_names(began["model"])}


def _upgrade_result(name: str, result: dict[str, Any]) -> dict[str, Any]:
    history, test = [Epoch(*epoch) for epoch in result["history"]], result["test"]
    if result["best_epoch"] != best_epoch(history):
        raise ValueError("its best epoch is not that of the lowest loss")
    best, alone = history[result["best_epoch"]], result.get("network_test", test)
    blend = result.get("blend", (1 / best.temperature, 0.0, best.val_loss, best.val_score))
    return {
        "seed": result["seed"],
        "networks": [[name, 1.0, history, alone]],
        "blend": [*blend, best.temperature, 0.0],
        "test": test,
        "network_test": alone,
        "constant_test": {},
        "class_test": {},
    }


class Refit:
    """Those formats kept the labels but not their propagation, and fitted it on each graph anew."""

    def __init__(self, y: Tensor, kind: TaskKind, profiles: bool) -> None:
        self.y, self.kind, self.profiles = y, kind, profiles

    def evidence(self, walks: Walks, sources: Tensor, nodes: Tensor) -> Evidence:
        graph, found = walks.graph, sources >= 0
        known = Split(sources[found], self.y.to(nodes.device)[found])
        types = graph.node_type[known.targets].unique()
        candidates = torch.isin(graph.node_type, types).nonzero()[:, 0]
        products = len(candidates) * (graph.num_nodes + graph.edge_index.size(1)) * walks.steps
        walks = _ExactWalks(graph, walks.steps, lambda: candidates)
        has_profiles = self.profiles and len(known.y) <= 2048 and products <= 2**35
        fit = Propagation.fit(walks, known, self.kind, len(known.y) if has_profiles else 0)
        if fit is None:
            return Evidence.none(len(nodes), self.kind.outputs, nodes.device)
        logits, reached = fit.evidence(walks, known.targets, nodes)
        return Evidence(logits, reached.any().expand_as(reached))


class _ExactWalks(Walks):
    @cached_property
    def profiles(self) -> Profiles:
        return _ExactProfiles(self.walker, self.keys())


class _ExactProfiles(Profiles):
    def squared_norms(self, keys: Tensor) -> Tensor:
        """Here `keys` are the nodes that need one."""
        squares = self.weight.new_zeros(len(self.lengths), len(self.weight))
        for part in keys.split(WALKS_AT_ONCE):
            squares[:, part] = torch.stack(
                [self.weight @ ends.square() for ends in self.ends(part)]
            )
        return squares
