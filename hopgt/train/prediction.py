"""`predict`: a run's labels, probabilities and embeddings for the nodes of a graph."""

import logging
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
from torch import Tensor
from tqdm import tqdm

from hopgt.checks import Checks
from hopgt.data import DATASETS, load_graph
from hopgt.data.fields import is_labelled
from hopgt.models import Graph
from hopgt.models.encoding import positions
from hopgt.models.graph import in_fitted_order
from hopgt.models.parts import is_hetero, node_ids, read_parts
from hopgt.train import marks
from hopgt.train.label_propagation import Evidence, Walks
from hopgt.train.profiles import node_keys
from hopgt.train.report import shown
from hopgt.train.run import Run
from hopgt.train.storage import replacing
from hopgt.train.task import labels_of, node_store

logger = logging.getLogger("hopgt")

FEWEST_KNOWN = 0.05  # Of a type's nodes. Below it, the ids have probably changed their form.
ENOUGH_ROWS = 100  # In fewer, a column may be empty by chance.
BATCHES_PER_PLAN = 16
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@－＝＋＠]")
_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """A row per node of the run's target type, in the graph's order, on the CPU."""

    ids: list[str]
    classes: list[str]
    labels: list[Any]  # Several labels of a node are joined by "|". A regression's are floats.
    probabilities: Tensor  # [n, classes]
    embeddings: Tensor  # [n, width]
    test_metrics: dict[str, float]  # On those of the run's test nodes that have a label here.
    splits: list[str] | None = None  # "train", "val" or "test" in the run, or else "".

    def write(self, path: str | Path) -> None:
        """Columns id, label, p_CLASS and split, as Parquet, TSV or CSV by the suffix."""
        numbers = zip(
            (f"p_{name}" for name in self.classes), _columns(self.probabilities), strict=True
        )
        labels = self.labels if self.classes else np.array(self.labels)
        splits = {} if self.splits is None else {"split": self.splits}
        _write_table(Path(path), {"id": self.ids, "label": labels, **dict(numbers), **splits})

    def write_embeddings(self, path: str | Path) -> None:
        """Columns id, e0, e1, ..."""
        numbers = {f"e{number}": column for number, column in enumerate(_columns(self.embeddings))}
        _write_table(Path(path), {"id": self.ids, **numbers})


@torch.no_grad()
def predict(
    run: Run | str | Path, data: Any, *, batch_size: int | None = None, progress: bool = False
) -> Prediction:
    """`data` is a PyG graph or what `hopgt.data.load_graph` takes. It needs no labels."""
    run = run if isinstance(run, Run) else Run.load(run)
    is_dataset = isinstance(data, str) and data.lower() in DATASETS and not Path(data).is_dir()
    if data is None or isinstance(data, str | Path):
        data = load_graph(data, directed=run.directed, kinds=run.kinds)
    model = run.model.eval()
    trained_size = max(recipe.training.batch_size or model.smallest_batch for recipe in run.recipes)
    batch_size = trained_size if batch_size is None else batch_size
    Checks("predict").integer("batch_size", batch_size, lowest=1)
    graph = model.flatten(data)
    _check_complete(run, data)
    store, nodes = node_store(data, run.target), graph.nodes(run.target)
    ids = node_ids(store)
    are_same = _are_same_rows(run, store, graph, nodes)
    if is_dataset and not are_same:
        raise ValueError(
            "PyG has renumbered this dataset's nodes: restore its cache, or train again"
        )
    _compare_with_training(run, data, are_same)
    if (order := _training_order(graph, data)) is not None:
        graph, nodes = graph.renumbered(order), order.argsort()[nodes]

    comparable = ids if are_same else []
    test = positions(run.splits["test"], comparable)
    test = test[test >= 0]
    others = torch.ones(len(ids), dtype=torch.bool).index_fill_(0, test, False).nonzero()[:, 0]
    others = others[nodes.cpu()[others].argsort()]
    # Test nodes are planned as in training, so that sampled sets are the same too.
    groups = [test[rank :: run.num_ranks] for rank in range(run.num_ranks)]
    groups += others.split(BATCHES_PER_PLAN * trained_size)

    logits = torch.empty(len(ids), run.task.outputs, dtype=torch.float32)
    embeddings = torch.empty(len(ids), model.settings.width, dtype=torch.float32)
    with tqdm(total=len(ids), unit="node", mininterval=0.5, disable=not progress) as bar:
        for group in filter(len, groups):
            plan = model.plan(graph, nodes[group.to(graph.device)])
            for rows in torch.arange(len(group)).split(batch_size):
                output = model.run(model.batch(plan, rows.to(graph.device)))
                logits[group[rows]] = output.logits.float().cpu()
                embeddings[group[rows]] = output.embeddings.float().cpu()
                bar.update(len(rows))
    for row in (~logits.isfinite()).nonzero()[:1, 0].tolist():
        raise FloatingPointError(
            f"the prediction for {ids[row]!r} is not finite: features near it are far outside "
            "those of training"
        )

    evidence = Evidence.none(len(ids), run.task.outputs, logits.device)
    rows = positions(run.known.ids, comparable).to(graph.device)
    if run.propagation and (rows >= 0).any():
        # From those of the run's training nodes that are in this graph, never from its own labels.
        keys = node_keys(data)
        walks = Walks(
            graph, run.training.label_walks, lambda: keys if order is None else keys[order.cpu()]
        )
        found = run.propagation.evidence(walks, nodes[rows].where(rows >= 0, -1), nodes)
        evidence = Evidence._make(part.cpu() for part in found)
    logits = run.blend(logits, evidence)
    labels, probabilities = run.task.decode(logits, run.blend.threshold)
    split_of = {node: split for split, members in reversed(run.splits.items()) for node in members}
    splits = [split_of.get(node, "") if are_same else "" for node in ids]
    metrics = _test_metrics(run, store, logits, test)
    return Prediction(ids, run.classes, labels, probabilities, embeddings, metrics, splits)


def _are_same_rows(run: Run, store: Any, graph: Graph, nodes: Tensor) -> bool:
    """Row 7 of another table is not the node that was row 7 in training."""
    if not run.marks or not marks.is_numbered(store):
        return True
    count = sum(t.num_nodes for t in graph.schema.node_types if run.target in (None, t.name))
    return marks.agree(run.marks, marks.marks_of(store, graph, nodes, count))


def _compare_with_training(run: Run, data: Any, are_same: bool) -> None:
    parts = read_parts(data)
    for known in run.model.schema.tables:
        if (table := (parts.node_sets | parts.edge_sets).get(known.name)) is None:
            continue
        name, size = shown(known.name), len(table.nodes)
        x = in_fitted_order(known, table)
        if size >= min(known.num_nodes, ENOUGH_ROWS):
            for lost in known.encoding.lost_columns(table, x, known.feature_names):
                message = f"column {lost!r} of {name} has no value that the run knows"
                warnings.warn(message, stacklevel=4)
        for column in known.encoding.moved_columns(x):
            low, *_, high = known.encoding.quantiles[column]
            column_name = known.feature_names[column] if known.feature_names else column
            message = f"column {column_name!r} of {name} has moved far outside its training range"
            warnings.warn(f"{message}, {low:.10g} to {high:.10g}", stacklevel=4)
        if known.name in parts.node_sets:
            found = (
                int((known.rows_of(table.ids) >= 0).sum())
                if table.ids
                else min(size, known.num_nodes)
            )
            cause = "their ids have changed"
            if not are_same and run.target in (None, known.name):
                found, cause = 0, "their rows have changed, so give them ids"
            logger.info(message := f"the run knows {found:,} of the {size:,} nodes of {name}")
            if found < FEWEST_KNOWN * min(size, known.num_nodes):
                warnings.warn(f"{message}; unless they are new, {cause}", stacklevel=4)


def _check_complete(run: Run, data: Any) -> None:
    if is_hetero(data) != (run.target is not None):
        raise ValueError(f"the run was trained on a {'HeteroData' if run.target else 'Data'}")
    if run.target is None:
        return
    if run.target not in data.node_types:
        raise ValueError(f"the graph has no node type {run.target!r}, which the run predicts")
    present = {"__".join(relation) for relation in data.edge_types}
    if missing := [name for name in run.model.schema.relations if name not in present]:
        warnings.warn(f"the graph lacks {missing}, which the run was trained with", stacklevel=3)


def _training_order(graph: Graph, data: Any) -> Tensor | None:
    """Known nodes as in training, new ones by id; None if that is their order already.

    Samples and ties depend on node numbers, and must not depend on the order of a table's rows.
    """
    if not is_hetero(data):
        return None
    order = []
    for known in graph.schema.node_types:
        if known.name in data.node_types:
            ids = node_ids(data[known.name])
            rows = known.rows_of(ids)
            new = sorted((rows < 0).nonzero()[:, 0].tolist(), key=ids.__getitem__)
            rows[new] = known.num_nodes + torch.arange(len(new))
            order.append(graph.nodes((known.name, rows.argsort())))
    joined = torch.cat(order)
    return None if (joined.diff() > 0).all() else joined


def _test_metrics(run: Run, store: Any, logits: Tensor, test: Tensor) -> dict[str, float]:
    if store.get("y") is None:
        return {}
    y, classes = labels_of(store, len(logits), run.task.name)
    test = test[is_labelled(y[test])]
    if not len(test):
        return {}
    return run.task.score_later(logits[test], y[test], classes, run.blend.threshold)


def _columns(numbers: Tensor) -> np.ndarray:
    return numbers.T.contiguous().numpy()


def _write_table(path: Path, columns: dict[str, Any]) -> None:
    """A list is text, and an array is numbers."""
    parquet = path.suffix.lower() == ".parquet"
    for name, cells in columns.items():
        if isinstance(cells, list):
            columns[name] = pa.array(cells if parquet else map(_as_text, cells), pa.string())
    table = pa.table(columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        if parquet:
            pyarrow.parquet.write_table(table, partial)
        else:
            delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
            pyarrow.csv.write_csv(table, partial, pyarrow.csv.WriteOptions(delimiter=delimiter))


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
