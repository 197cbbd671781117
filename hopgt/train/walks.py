"""Evidence for each class from the training labels that random walks reach.

A hop set forgets how many paths lead to each member, and a network that memorises its training
nodes never learns how far to trust their labels. So this is fitted apart from the network, on
labels that are hidden from their own walks.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from hopgt.models import Graph
from hopgt.ops.sparse_rows import SparseRows
from hopgt.train.metrics import calibrate, score_logits, summed_loss
from hopgt.train.task import Split, Task

FOLDS = 16
ENOUGH_HIDDEN = 2048  # To fit a weight per walk; with many labels, a few folds give as many.
SHRINKAGE = 0.5  # Halves the vote of a node that reaches this share of the usual label mass.
WALK_SHARES = [eighths / 8 for eighths in range(1, 8)]  # Never 1: some nodes reach no label.


class Blend(NamedTuple):
    """Calibrated logits are network · the model's + walks · the evidence."""

    network: float
    walks: float
    val_loss: float
    val_accuracy: float

    @classmethod
    def fit(cls, logits: Tensor, evidence: Tensor, y: Tensor) -> "Blend":
        """The blend of lowest loss on the val split."""
        loss, temperature = calibrate(logits, y)
        scale = 1 / temperature
        blends = [cls(scale, 0.0, loss, score_logits(logits, y)["accuracy"])]
        for share in WALK_SHARES if evidence.any() else ():
            mixed = (1 - share) * scale * logits + share * evidence
            loss, temperature = calibrate(mixed, y)
            weights = (1 - share) * scale / temperature, share / temperature
            blends.append(cls(*weights, loss, score_logits(mixed, y)["accuracy"]))
        return min(blends, key=lambda blend: blend.val_loss)

    def __call__(self, logits: Tensor, evidence: Tensor) -> Tensor:
        return self.network * logits + self.walks * evidence


def split_evidence(task: Task, steps: int) -> dict[str, Tensor]:
    """`walk_evidence` from the train split, for the other two."""
    if torch.equal(task.val.targets, task.train.targets):
        steps = 0  # Without a val split of its own, nothing could say how far to trust the walks.
    nodes = task.val.targets, task.test.targets
    evidence = walk_evidence(task.graph, task.train, len(task.classes), steps, torch.cat(nodes))
    return dict(zip(("val", "test"), evidence.split([*map(len, nodes)]), strict=True))


def walk_evidence(graph: Graph, known: Split, classes: int, steps: int, nodes: Tensor) -> Tensor:
    """Logits [nodes, classes] to add to a network's, from walks of 1 to `steps` edges.

    They are zero for a node that reaches no label, and for all if the `known` labels do not
    predict one another in this graph.
    """
    evidence = torch.zeros(len(nodes), classes, device=graph.device)
    if len(known.y) < FOLDS or not steps or not graph.edge_index.numel():
        return evidence
    walker = _Walker(graph, classes, steps)
    order = torch.randperm(len(known.y), generator=torch.Generator().manual_seed(0))
    hidden, reached = [], []
    for fold in order.to(graph.device).tensor_split(FOLDS):
        shown = torch.ones_like(known.targets, dtype=torch.bool).index_fill_(0, fold, False)
        hidden.append(fold[:ENOUGH_HIDDEN])
        sources = Split(known.targets[shown], known.y[shown])
        reached.append(torch.stack(list(walker.walks(sources, known.targets[hidden[-1]]))))
        if sum(map(len, hidden)) >= ENOUGH_HIDDEN:
            break
    sums = torch.cat(reached, 1)
    mass = sums[..., -1:]
    usual = mass.where(mass > 0, torch.nan).nanmedian(1, keepdim=True).values.nan_to_num(1)
    if (fit := _fit(_votes(sums, usual).double(), known.y[torch.cat(hidden)])) is None:
        return evidence
    (weights, bias), reaches_any = fit, torch.zeros_like(evidence[:, :1], dtype=torch.bool)
    for walk, weight, scale in zip(walker.walks(known, nodes), weights, usual, strict=True):
        evidence += weight * _votes(walk, scale)
        reaches_any |= walk[:, -1:] > 0
    return evidence.add_(bias).mul_(reaches_any)


class _Walker:
    """One kind of walk picks an edge at random, the other a relation and then one of its edges."""

    def __init__(self, graph: Graph, classes: int, steps: int) -> None:
        self.classes, self.steps = classes, steps
        starts, sources, edge_ids = graph.in_edges
        degrees = starts.diff()
        node = torch.repeat_interleave(degrees)
        relations = max(len(graph.schema.relations), 1)
        groups, group, sizes = (node * relations + graph.edge_type[edge_ids]).unique(
            return_inverse=True, return_counts=True
        )
        choices = (groups // relations).bincount(minlength=graph.num_nodes)
        self.chances = 1 / degrees[node], 1 / (choices[node] * sizes[group])
        self.edges = SparseRows(degrees, sources.long(), self.chances[0], graph.num_nodes)

    def walks(self, known: Split, nodes: Tensor) -> Iterator[Tensor]:
        """[nodes, classes + 1] for each walk: the centred labels where it ends, and their mass."""
        y = (known.y if known.y.dim() == 2 else one_hot(known.y, self.classes)).float()
        columns = torch.cat([y - y.mean(0), y.new_ones(len(y), 1)], 1) * (len(self.edges) / len(y))
        for chances in self.chances:
            state = columns.new_zeros(len(self.edges), self.classes + 1)
            state[known.targets] = columns
            for _ in range(self.steps):
                state = self.edges.times(state, chances)
                yield state[nodes]


def _votes(sums: Tensor, usual_mass: Tensor) -> Tensor:
    return sums[..., :-1] / (sums[..., -1:] + SHRINKAGE * usual_mass)


def _fit(votes: Tensor, y: Tensor) -> tuple[Tensor, Tensor] | None:
    """Ridge logistic regression on [walks, targets, classes]: a weight per walk, and a bias."""
    size = votes.square().mean((1, 2)).sqrt().clamp(min=1e-4)
    problems = 1 if y.dim() == 1 else y.size(1)

    def solve(columns: Tensor) -> tuple[float, Tensor, Tensor]:
        weights = columns.new_zeros(len(columns), requires_grad=True)
        bias = columns.new_zeros(columns.size(2), requires_grad=True)
        optimizer = torch.optim.LBFGS([weights, bias], max_iter=200, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            logits = torch.tensordot(weights, columns, 1) + bias
            total = problems * summed_loss(logits, y) + weights.square().sum()
            total.backward()
            return total.detach()

        with torch.enable_grad():
            optimizer.step(loss)
            return float(loss()), weights.detach(), bias.detach()

    loss, weights, bias = solve(votes / size[:, None, None])
    # By chance, the loss falls by at most a half for each walk.
    return (weights / size, bias) if solve(votes[:0])[0] - loss > len(votes) else None
