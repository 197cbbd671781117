"""`hopgt inspect`: what was read of a graph, and which columns give the label away."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from hopgt.data.cells import is_missing
from hopgt.data.dates import PARTS
from hopgt.data.features import DATE, NUMBER
from hopgt.models import Graph, Schema
from hopgt.train.kinds import Regression
from hopgt.train.report import describe_task, shown
from hopgt.train.task import Task, labelled_type

MOST_COLUMNS, MOST_ROWS = 200, 20_000
FEWEST_ROWS = 20  # On fewer validation nodes, some column is right by chance.
LEAKS_BELOW = 0.05  # Of the error that the majority or the median makes.


def inspect(data: Any, target: str | None, task: str | None) -> Iterator[str]:
    for name, store in data.node_items():
        yield f"node type {shown(name)}: {store.num_nodes:,} nodes"
        yield from _describe_columns(store, store.get("x"))
    for relation, store in data.edge_items():
        yield f"relation {shown('__'.join(relation))}: {store.edge_index.size(1):,} edges"
        source, name, destination = relation
        if name[:4] != "rev_" or (destination, name[4:], source) not in data.edge_types:
            yield from _describe_columns(store, store.get("edge_attr"))
    if not any("y" in store for store in data.node_stores):
        yield "task: none, since no node has a label"
        return
    target = labelled_type(data, target)
    problem = Task.of(data, Graph.of(data, Schema.of(data)), target, task)
    yield from describe_task(problem, target)
    for name in _leaks(problem, data[target]):
        finding = f"column {shown(name)} alone predicts the label almost perfectly"
        yield f"warning: {finding}; is it known beforehand?"


def _columns(store: Any, x: Any) -> dict[str, np.ndarray]:
    """With NaN in the gaps."""
    columns = {name: x[:, i].numpy() for i, name in enumerate(store.get("feature_names", ()))}
    for i, name in enumerate(store.get("categories", ())):
        columns[name] = np.where(store.codes[:, i] < 0, np.nan, store.codes[:, i])
    return columns


def _describe_columns(store: Any, x: Any) -> Iterator[str]:
    if x is not None and "feature_names" not in store:
        yield f"  a vector of {x.size(1):,} numbers"
    columns, kinds = _columns(store, x), store.get("kinds", {})
    parts = {n + part for n, kind in kinds.items() if kind.startswith(DATE) for part in PARTS[1:]}
    names = [name for name in dict.fromkeys([*columns, *kinds]) if name not in parts]
    for name in names[:MOST_COLUMNS]:
        kind = kinds.get(name, NUMBER)
        facts = (
            _facts(kind, columns[name], store.get("categories", {}).get(name))
            if name in columns
            else ()
        )
        yield f"  {shown(name):24} {', '.join([shown(kind), *facts])}"
    if len(names) > MOST_COLUMNS:
        yield f"  and {len(names) - MOST_COLUMNS:,} more columns"


def _facts(kind: str, values: np.ndarray, words: list[str] | None) -> Iterator[str]:
    is_gap = np.isnan(values)
    if words is not None:
        # A word such as NA stays a category of its own, and most likely marks a gap.
        marks = np.flatnonzero(is_missing(pa.array(words, pa.string())))
        is_gap |= np.isin(values, marks)
        yield f"{len(words) - len(marks):,} values"
    elif not is_gap.all():
        low, high = np.nanmin(values), np.nanmax(values)
        if kind.startswith(DATE):
            yield " to ".join(str(np.datetime64(int(end), "s")) for end in (low, high))
        else:
            yield " to ".join(str(end).removesuffix(".0") for end in (low, high))
    if is_gap.any():
        yield f"{is_gap.sum():,} gaps"


def _leaks(task: Task, store: Any) -> Iterator[str]:
    """A tree on one column is fitted on the train split, and judged on the val split."""
    kind, splits = task.kind, (task.train, task.val)
    rows = [task.graph.type_row[s.targets[:: -(-len(s.y) // MOST_ROWS)]] for s in splits]
    train_y, val_y = (s.y[:: -(-len(s.y) // MOST_ROWS)] for s in splits)
    is_quantity = isinstance(kind, Regression)

    def error(decided: torch.Tensor) -> float:
        differences = (decided.double() - val_y).abs()
        return float((differences if is_quantity else differences > 0.5).double().mean())

    usual = error(kind.decide(kind.constant(train_y).expand(len(val_y), -1)))
    if len(val_y) < FEWEST_ROWS or task.val.targets.equal(task.train.targets):
        return
    for name, values in _columns(store, store.get("x")).items():
        # Ranks, since the tree would round the values to float32.
        ranks = np.unique(values, return_inverse=True)[1][:, None]
        tree = (DecisionTreeRegressor if is_quantity else DecisionTreeClassifier)(
            max_leaf_nodes=1024
        )
        tree.fit(ranks[rows[0].numpy()], (train_y if is_quantity else train_y.long()).numpy())
        decided = torch.from_numpy(tree.predict(ranks[rows[1].numpy()])).view_as(val_y)
        if error(decided) < LEAKS_BELOW * usual:
            yield name
