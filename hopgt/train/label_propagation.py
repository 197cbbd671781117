"""Label propagation: logits for each class from the training labels that random walks reach.

A hop set forgets how many paths lead to each member, and a network that memorises its training
nodes never learns how far to trust their labels. So this is fitted apart from the network, on
labels that are hidden from their own walks.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from hopgt.models import Graph
from hopgt.train.metrics import calibrate, score_logits, summed_loss
from hopgt.train.profiles import Profiles
from hopgt.train.task import Split, Task
from hopgt.train.trainer import TrainSettings
from hopgt.train.walks import Walker

FOLDS = 16
ENOUGH_HIDDEN = 2048  # To fit a weight per walk; with many labels, a few folds give as many.
SHRINKAGE = 0.5  # Halves the vote of a node that reaches this share of the usual label mass.
WALK_SHARES = [eighths / 8 for eighths in range(1, 8)]  # Never 1: some nodes reach no label.


class Blend(NamedTuple):
    """Calibrated logits are network · the model's + walks · the propagated ones."""

    network: float
    walks: float
    val_loss: float
    val_accuracy: float

    @classmethod
    def fit(cls, logits: Tensor, propagated: Tensor, y: Tensor) -> "Blend":
        """The blend of lowest loss on the val split."""
        loss, temperature = calibrate(logits, y)
        scale = 1 / temperature
        blends = [cls(scale, 0.0, loss, score_logits(logits, y)["accuracy"])]
        for share in WALK_SHARES if propagated.any() else ():
            mixed = (1 - share) * scale * logits + share * propagated
            loss, temperature = calibrate(mixed, y)
            weights = (1 - share) * scale / temperature, share / temperature
            blends.append(cls(*weights, loss, score_logits(mixed, y)["accuracy"]))
        return min(blends, key=lambda blend: blend.val_loss)

    def __call__(self, logits: Tensor, propagated: Tensor) -> Tensor:
        return self.network * logits + self.walks * propagated


def propagate_to_splits(task: Task, settings: TrainSettings) -> dict[str, Tensor]:
    """`propagate_labels` from the train split, for the other two."""
    if torch.equal(task.val.targets, task.train.targets):
        # Without a val split of its own, nothing could say how far to trust the walks.
        settings = replace(settings, label_walks=0)
    nodes = task.val.targets, task.test.targets
    propagated = propagate_labels(
        task.graph, task.train, len(task.classes), settings, torch.cat(nodes)
    )
    return dict(zip(("val", "test"), propagated.split([*map(len, nodes)]), strict=True))


def propagate_labels(
    graph: Graph, known: Split, classes: int, settings: TrainSettings, nodes: Tensor
) -> Tensor:
    """Logits [nodes, classes] to add to a network's.

    They are zero for a node that reaches no label, and for all if the `known` labels do not
    predict one another in this graph.
    """
    propagated = torch.zeros(len(nodes), classes, device=graph.device)
    if len(known.y) < FOLDS or not settings.label_walks or not graph.edge_index.numel():
        return propagated
    walker, profiles, sources = Walker(graph, settings.label_walks), None, known.targets
    y = (known.y if known.y.dim() == 2 else one_hot(known.y, classes)).float()
    # Training and prediction must decide alike, so this counts all nodes that either could ask for.
    candidates = graph.of_same_types(sources)
    if settings.walk_profiles and Profiles.affordable(walker, len(y), int(candidates.sum())):
        profiles = Profiles(walker, sources)

    folds = list(_folds(len(y), graph.device))
    reached = (walker.walks(sources[shown], y[shown], sources[hidden]) for shown, hidden in folds)
    sums = torch.cat([torch.stack(list(walks)) for walks in reached], 1)
    mass = sums[..., -1:]
    usual = mass.where(mass > 0, torch.nan).nanmedian(1, keepdim=True).values.nan_to_num(1)
    votes = _votes(sums, usual)
    if profiles:
        alike = [profiles.hidden_votes(shown, y, hidden) for shown, hidden in folds]
        votes = torch.cat([votes, torch.cat(alike, 1)])
    if (fit := _fit(votes.double(), known.y[torch.cat([hidden for _, hidden in folds])])) is None:
        return propagated

    weights, reaches_any = iter(fit[0]), torch.zeros_like(propagated[:, :1], dtype=torch.bool)
    for walk, scale in zip(walker.walks(sources, y, nodes), usual, strict=True):
        propagated += next(weights) * _votes(walk, scale)
        reaches_any |= walk[:, -1:] > 0
    asked = candidates[nodes]
    for vote in profiles.votes(y, nodes[asked]) if profiles else ():
        propagated[asked] += next(weights) * vote
        reaches_any[asked] |= vote.any(1, keepdim=True)
    return propagated.add_(fit[1]).mul_(reaches_any)


def _folds(count: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """The shown and the hidden ones among `count` labels."""
    order, done = torch.randperm(count, generator=torch.Generator().manual_seed(0)), 0
    for fold in order.to(device).tensor_split(FOLDS):
        shown = torch.ones(count, dtype=torch.bool, device=device).index_fill_(0, fold, False)
        yield shown.nonzero()[:, 0], fold[:ENOUGH_HIDDEN]
        if (done := done + len(fold)) >= ENOUGH_HIDDEN:
            return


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
