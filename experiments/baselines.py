"""What users would try otherwise, untuned: scikit-learn's boosting, and PyG's GraphSAGE."""

from typing import Any, ClassVar, NamedTuple

import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from torch import Tensor
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import to_torch_csr_tensor

import hopgt
from hopgt.models import Graph, GraphModel, ModelSettings, Output, Schema
from hopgt.models.base import ALL_TARGETS
from hopgt.models.graph import NodeInputs, dense
from hopgt.train import Task
from hopgt.train.kinds import Classification, Regression

MOST_COLUMNS = 256  # Of one table. Boosting on a whole bag of words takes minutes.


class Batch(NamedTuple):
    inputs: NodeInputs
    adjacency: Tensor
    targets: Tensor


class Sage(GraphModel):
    """Two layers on the whole graph, after hopgt's input projection and in its training loop."""

    settings_type = ModelSettings
    training_defaults: ClassVar[dict[str, Any]] = {
        "batch_size": ALL_TARGETS,
        "lr": 0.01,
        "input_l2": 0.0005,
        "label_smoothing": 0.0,
        "label_walks": 0,
    }

    def __init__(self, data: Any, num_classes: int, **settings: Any) -> None:
        super().__init__(data, num_classes, **settings | {"input_dropout": 0.0})
        width = self.settings.width
        self.layers = GraphSAGE(width, width, 2, num_classes, dropout=0.2)

    def plan(self, graph: Graph, targets: Tensor) -> Batch:
        adjacency = to_torch_csr_tensor(graph.edge_index.flip(0), size=graph.num_nodes)
        return Batch(graph.inputs(), adjacency, targets)

    def batch(self, plan: Batch, rows: Tensor | None) -> Batch:
        return plan if rows is None else plan._replace(targets=plan.targets[rows])

    def run(self, batch: Batch) -> Output:
        h = self.projection(batch.inputs)
        return Output(self.layers(h, batch.adjacency)[batch.targets], h[batch.targets])


def _columns(store: Any) -> Tensor:
    """A wide table keeps its most varied columns, and a category is its number."""
    x = dense(store.get("x", torch.empty(store.num_nodes, 0))).float()
    if x.size(1) > MOST_COLUMNS:
        x = x[:, x.var(0).topk(MOST_COLUMNS).indices]
    return torch.cat([x, store.codes], 1) if "codes" in store else x


def boost(data: Any, target: str, split: str = "test", neighbors: bool = True) -> dict[str, float]:
    """On a node's columns, and in each relation its number of neighbours and their mean."""
    task = Task.of(data, Graph.of(data, Schema.of(data)), target)
    parts, size = [_columns(data[target])], data[target].num_nodes
    for (source, _, destination), store in data.edge_items() if neighbors else ():
        if destination == target:
            edges = hopgt.prepare_edges(store.edge_index, (data[source].num_nodes, size))
            parts.append(hopgt.aggregate(_columns(data[source]), edges))
            parts.append(store.edge_index[1].bincount(minlength=size)[:, None])
    x, kind, scored = torch.cat(parts, 1), task.kind, getattr(task, split)
    known, asked = (x[task.graph.type_row[s.targets]].numpy() for s in (task.train, scored))
    if isinstance(kind, Regression):
        fit = HistGradientBoostingRegressor(loss="absolute_error", random_state=0)
        logits = torch.from_numpy(fit.fit(known, task.train.y).predict(asked))[:, None]
    elif isinstance(kind, Classification):
        # Without a penalty it diverges on classes of a few nodes.
        fit = HistGradientBoostingClassifier(l2_regularization=1, random_state=0).fit(
            known, task.train.y
        )
        logits = torch.full((len(asked), kind.outputs), -torch.inf, dtype=torch.float64)
        logits[:, fit.classes_] = torch.from_numpy(fit.predict_proba(asked)).log()
    else:
        fits = (
            HistGradientBoostingClassifier(random_state=0).fit(known, y) for y in task.train.y.T
        )
        logits = torch.stack([torch.from_numpy(fit.decision_function(asked)) for fit in fits], 1)
    return kind.score(logits, scored.y)
