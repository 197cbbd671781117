"""What is to be learned: targets, their labels and their split."""

import warnings
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt.checks import Checks
from hopgt.data.fields import (
    SPLITS,
    VALIDATION_SHARE,
    are_nearly_unique,
    is_labelled,
    stratified_split,
)
from hopgt.data.labels import INTEGER
from hopgt.models import Graph
from hopgt.models.parts import is_hetero
from hopgt.train.kinds import (
    KINDS,
    Classification,
    MultiLabel,
    Regression,
    TaskKind,
    as_classes,
    as_values,
)

MOST_INTEGER_CLASSES = 100  # More are taken for classes only if they are numbered without a break.


class Split(NamedTuple):
    targets: Tensor  # int64 [T]: numbers of nodes, or of graphs
    y: Tensor  # In the form that the task's kind describes.


@dataclass(frozen=True, eq=False)
class Task:
    graph: Graph
    kind: TaskKind
    train: Split
    val: Split
    test: Split

    @classmethod
    def of(
        cls,
        data: Any,
        graph: Graph,
        target: str | None = None,
        task: str | None = None,
        needs_val: bool = False,
    ) -> "Task":
        """From `y`, the three masks and, if there, `classes`. The labels imply the task.

        With `needs_val`, a missing val split is drawn from the train split.
        """
        target = labelled_type(data, target)
        store, nodes = node_store(data, target), graph.nodes(target).cpu()
        check, (y, classes) = Checks("train"), labels_of(store, len(nodes), task)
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
        if graph.num_nodes < 2:
            raise ValueError("the graph has a single node, which leaves nothing to learn")
        if needs_val and not masks["val"].any():
            shares = 1 - VALIDATION_SHARE, VALIDATION_SHARE
            part = stratified_split(y, masks["train"].nonzero()[:, 0], shares, seed=0)
            masks["train"], masks["val"] = part == 0, part == 1
        if not masks["val"].any():
            warnings.warn("no node is in the val split: stopping on the train split", stacklevel=2)
            masks["val"] = masks["train"]
        kind, y = _kind_of(task or _guess_task(y, classes, labelled), y, classes, masks["train"])
        splits = (Split(*(t[mask].to(graph.device) for t in (nodes, y))) for mask in masks.values())
        return cls(graph, kind, *splits)


def _guess_task(y: Tensor, classes: list[str] | None, labelled: Tensor) -> str:
    if y.dim() == 2:
        return MultiLabel.name
    if classes is None:
        is_binary = ((y == 0) | (y == 1))[labelled].all()
        return Classification.name if is_binary else Regression.name
    if not all(map(INTEGER.fullmatch, classes)):
        return Classification.name
    values = as_values(y, classes)[labelled]
    distinct = values.unique()
    are_many = len(distinct) > MOST_INTEGER_CLASSES
    if are_many and distinct[0] < -1:  # Nobody numbers classes so.
        return Regression.name
    skips_numbers = distinct[-1] > 1.1 * len(distinct)
    if (are_many and skips_numbers) or are_nearly_unique(values):
        raise ValueError(
            f"{len(values):,} labels are {len(distinct):,} different integers, which are hardly "
            "classes; pass --task regression, or --task classification if they are"
        )
    return Classification.name


def _spread(deviations: Tensor) -> float:
    """Their mean, after clipping those that would outweigh all others."""
    usual = deviations[deviations > 0].median().nan_to_num(1)
    return float(deviations.clamp(max=20 * usual).mean()) or 1.0


def _kind_of(
    task: str, y: Tensor, classes: list[str] | None, train: Tensor
) -> tuple[TaskKind, Tensor]:
    if task not in KINDS:
        raise ValueError(f"train: expected a task among {list(KINDS)}, got {task!r}")
    if task == Regression.name:
        values = as_values(y, classes)
        median = float(values[train].median())
        kind = Regression([], median, _spread((values[train] - median).abs()))
        return kind, kind.encode(values)
    if classes is None:
        y, classes = as_classes(y)
    if task == MultiLabel.name:
        sets = y if y.dim() == 2 else Classification(classes).columns(y.clamp(min=0))
        return MultiLabel(classes), sets
    if y.dim() == 2:
        raise ValueError("a classification needs one label for each node, but some have several")
    return Classification(classes, int(2 * (y[train] == 1).sum() <= train.sum())), y


def labelled_type(data: Any, target: str | None) -> str | None:
    """The node type to predict. None stands for all nodes of a `Data`."""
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
        raise ValueError(f"choose the node type to predict with --target, among {labelled}")
    return target


def node_store(data: Any, target: str | None) -> Any:
    return data.node_stores[0] if target is None else data[target]


def labels_of(store: Any, count: int, task: str | None) -> tuple[Tensor, list[str] | None]:
    """`y` and its classes. Floats of shape [n] are quantities, and have none."""
    check, y = Checks("train"), store.y
    if isinstance(y, Tensor) and y.is_floating_point() and y.dim() == 1:
        check.floats("y", y, [count])
        if y.isinf().any():
            raise ValueError("y must be finite, with NaN where unlabelled")
        return y.cpu().to(torch.promote_types(y.dtype, torch.float32)), None
    if isinstance(y, Tensor) and y.dim() == 2 and (y.size(1) > 1 or y.is_floating_point()):
        check.floats("y", y := y.float().cpu(), [count, "classes"])
        if ((y < 0) | (y > 1)).any():
            raise ValueError(
                "multi-label y must lie in [0, 1], with rows of NaN where unlabelled; "
                "for a regression, give y the shape [n]"
            )
    else:
        check.indices("y", y := y.flatten() if isinstance(y, Tensor) else y, [count])
        y = y.long().cpu()
        if "classes" not in store and task == Regression.name:
            return y.double(), None
        if "classes" not in store and count:
            # One negative number marks the unlabelled nodes, but several are labels.
            if len(y[y < 0].unique()) > 1:
                return as_classes(y.double())
            if y.max() > max(count, 2**16):  # Too many numbers to make a class of each.
                return as_classes(y.double().where(y >= 0, torch.nan))
    found = y.size(1) if y.dim() == 2 else int(y.max()) + 1 if count else 0
    classes = [str(name) for name in store.get("classes", range(found))]
    if len(classes) < found or (y.dim() == 2 and len(classes) > found):
        raise ValueError(f"y has {found} classes, and `classes` names {len(classes)}")
    return y, classes
