"""What is to be learned: targets, their labels and their split."""

import warnings
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt.checks import Checks
from hopgt.models import Graph
from hopgt.models.parts import is_hetero

SPLITS = ("train", "val", "test")


class Split(NamedTuple):
    targets: Tensor  # int64 [T]: numbers of nodes, or of graphs
    y: Tensor  # int64 [T], or for multi-label targets float [T, classes]


@dataclass(frozen=True, eq=False)
class Task:
    graph: Graph
    classes: list[str]
    train: Split
    val: Split
    test: Split

    @classmethod
    def of(cls, data: Any, graph: Graph, target: str | None = None) -> "Task":
        """Node classification, from `y`, the three masks and, if there, `classes`."""
        target = labelled_type(data, target)
        store, nodes = node_store(data, target), graph.nodes(target).cpu()
        check, y = Checks("train"), read_labels(store, len(nodes))
        labelled = is_labelled(y)
        masks = {}
        for name in SPLITS:
            mask = store.get(f"{name}_mask", torch.zeros_like(labelled)).cpu()
            check.tensor(f"{name}_mask", mask, [len(nodes)], [torch.bool])
            masks[name] = mask & labelled
        for first, second in combinations(SPLITS, 2):
            if (masks[first] & masks[second]).any():
                raise ValueError(f"some nodes are in both the {first} and the {second} split")
        if not masks["train"].any():
            raise ValueError("no labelled node is in the train split")
        if not masks["val"].any():
            warnings.warn("no node is in the val split: stopping on the train split", stacklevel=2)
            masks["val"] = masks["train"]
        count = y.size(1) if y.dim() == 2 else int(y.max()) + 1
        classes = [str(name) for name in store.get("classes", range(count))]
        if len(classes) < count or (y.dim() == 2 and len(classes) > count):
            raise ValueError(f"y has {count} classes, and `classes` names {len(classes)}")
        splits = (Split(*(t[mask].to(graph.device) for t in (nodes, y))) for mask in masks.values())
        return cls(graph, classes, *splits)

    @property
    def multi_label(self) -> bool:
        return self.train.y.dim() == 2


def labelled_type(data: Any, target: str | None) -> str | None:
    """The node type to classify. None stands for all nodes of a `Data`."""
    if not is_hetero(data):
        if data.y is None or target is not None:
            raise ValueError("a Data needs labels `y`, and takes no target type")
        return None
    labelled = [name for name, store in data.node_items() if "y" in store]
    if not labelled:
        raise ValueError("no node type has labels: add a `label` column, or `y`")
    if target is None and len(labelled) == 1:
        return labelled[0]
    if target not in labelled:
        raise ValueError(f"choose the node type to classify with --target, among {labelled}")
    return target


def node_store(data: Any, target: str | None) -> Any:
    return data.node_stores[0] if target is None else data[target]


def read_labels(store: Any, count: int) -> Tensor:
    check, y = Checks("train"), store.y
    if isinstance(y, Tensor) and y.dim() == 2 and (y.size(1) > 1 or y.is_floating_point()):
        check.floats("y", y := y.float().cpu(), [count, "classes"])
        if ((y < 0) | (y > 1)).any():
            raise ValueError("multi-label y must lie in [0, 1], with rows of NaN where unlabelled")
        return y
    check.indices("y", y := y.flatten() if isinstance(y, Tensor) else y, [count])
    return y.long().cpu()


def is_labelled(y: Tensor) -> Tensor:
    return y >= 0 if y.dim() == 1 else ~y.isnan().any(1)
