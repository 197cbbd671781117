"""`predict`: a run's labels, probabilities and embeddings for the nodes of a graph."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
from torch import Tensor
from tqdm import tqdm

from hopgt.checks import Checks
from hopgt.data import load_graph
from hopgt.data.labels import LABEL_SEPARATOR
from hopgt.models import Graph
from hopgt.models.parts import is_hetero, node_ids
from hopgt.models.schema import positions
from hopgt.train.label_propagation import propagate_labels
from hopgt.train.loader import SMALLEST_BATCH
from hopgt.train.metrics import decide, scores
from hopgt.train.run import Run
from hopgt.train.storage import replacing
from hopgt.train.task import Split, is_labelled, node_store, read_labels

BATCHES_PER_PLAN = 16
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@－＝＋＠]")
_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """A row per node of the run's target type, in the graph's order, on the CPU."""

    ids: list[str]
    classes: list[str]
    labels: list[str]  # Several labels of a node are joined by "|".
    probabilities: Tensor  # [n, classes]
    embeddings: Tensor  # [n, width]
    test_metrics: dict[str, float]  # On those of the run's test nodes that have a label here.

    def write(self, path: str | Path) -> None:
        """Columns id, label and p_CLASS, as Parquet if the suffix says so, or else as CSV."""
        names = [f"p_{name}" for name in self.classes]
        _write_table(Path(path), {"id": self.ids, "label": self.labels}, names, self.probabilities)

    def write_embeddings(self, path: str | Path) -> None:
        """Columns id, e0, e1, ..."""
        names = [f"e{column}" for column in range(self.embeddings.size(1))]
        _write_table(Path(path), {"id": self.ids}, names, self.embeddings)


@torch.no_grad()
def predict(
    run: Run | str | Path, data: Any, *, batch_size: int | None = None, progress: bool = False
) -> Prediction:
    """`data` is a PyG graph or what `hopgt.data.load_graph` takes. It needs no labels."""
    run = run if isinstance(run, Run) else Run.load(run)
    if data is None or isinstance(data, str | Path):
        data = load_graph(data, directed=run.directed)
    model, trained_size = run.model.eval(), run.training.batch_size or SMALLEST_BATCH
    batch_size = trained_size if batch_size is None else batch_size
    Checks("predict").integer("batch_size", batch_size, lowest=1)
    graph = model.flatten(data)
    _check_complete(run, data)
    store, nodes = node_store(data, run.target), graph.nodes(run.target)
    if (order := _training_order(graph, data)) is not None:
        graph, nodes = graph.renumbered(order), order.argsort()[nodes]

    ids = node_ids(store)
    test = positions(run.test_ids, ids)
    test = test[test >= 0]
    others = torch.ones(len(ids), dtype=torch.bool).index_fill_(0, test, False).nonzero()[:, 0]
    others = others[nodes.cpu()[others].argsort()]
    # Test nodes are planned as in training, so that sampled sets are the same too.
    groups = [test[rank :: run.num_ranks] for rank in range(run.num_ranks)]
    groups += others.split(BATCHES_PER_PLAN * trained_size)

    logits = torch.empty(len(ids), len(run.classes), dtype=torch.float32)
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

    propagated = _propagated(run, graph, nodes, ids).cpu()
    logits = run.blend(logits, propagated) if propagated.any() else logits / run.temperature
    decided = decide(logits, run.multi_label)
    if run.multi_label:
        sets = (zip(run.classes, flags, strict=True) for flags in decided.tolist())
        labels = [LABEL_SEPARATOR.join(name for name, has in pairs if has) for pairs in sets]
    else:
        labels = [run.classes[index] for index in decided.tolist()]
    probabilities = logits.sigmoid() if run.multi_label else logits.softmax(1)
    metrics = _test_metrics(run, store, decided, test)
    return Prediction(ids, run.classes, labels, probabilities, embeddings, metrics)


def _propagated(run: Run, graph: Graph, nodes: Tensor, ids: list[str]) -> Tensor:
    """From those of the run's training nodes that are in this graph, never from its own labels."""
    rows = positions(run.known.ids, ids).to(graph.device)
    y = torch.tensor(run.known.y, device=graph.device)
    known = Split(nodes[rows[rows >= 0]], y[rows >= 0])
    return propagate_labels(graph, known, len(run.classes), run.training, nodes)


def _check_complete(run: Run, data: Any) -> None:
    if is_hetero(data) != (run.target is not None):
        raise ValueError(f"the run was trained on a {'HeteroData' if run.target else 'Data'}")
    if run.target is None:
        return
    if run.target not in data.node_types:
        raise ValueError(f"the graph has no node type {run.target!r}, which the run classifies")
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


def _test_metrics(run: Run, store: Any, decided: Tensor, test: Tensor) -> dict[str, float]:
    if "y" not in store:
        return {}
    y = read_labels(store, len(decided))
    test = test[is_labelled(y[test])]
    if not len(test):
        return {}
    y, decided = y[test], decided[test]
    # Classes go by name. One that the run does not know can only be missed.
    count = y.size(1) if y.dim() == 2 else int(y.max()) + 1
    names = [str(name) for name in store.get("classes", range(count))]
    classes = list(dict.fromkeys(run.classes + names))
    number = positions(names, classes)
    if y.dim() == 1 and not run.multi_label:
        return scores(decided, number[y])

    def flags(values: Tensor, columns: Tensor) -> Tensor:
        if values.dim() == 1:
            values = torch.nn.functional.one_hot(values, len(columns))
        return torch.zeros(len(test), len(classes)).index_copy_(1, columns, values.float())

    return scores(flags(decided, torch.arange(len(run.classes))).bool(), flags(y, number))


def _write_table(path: Path, text: dict[str, list[str]], names: list[str], numbers: Tensor) -> None:
    parquet = path.suffix.lower() == ".parquet"
    columns = [
        pa.array(cells if parquet else map(_as_text, cells), pa.string()) for cells in text.values()
    ]
    table = pa.table([*columns, *numbers.T.contiguous().numpy()], names=[*text, *names])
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
