"""Label propagation: evidence from the training labels that random walks reach.

A hop set forgets how many paths lead to each member, and a network that memorises its training
nodes never learns how far to trust their labels. So this is fitted apart from the network, on
labels that are hidden from their own walks.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hopgt.models import Graph
from hopgt.train.kinds import TaskKind
from hopgt.train.profiles import Profiles, ridge
from hopgt.train.task import Split
from hopgt.train.walks import Walker

FOLDS = 16
ENOUGH_HIDDEN = 2048  # To fit a weight per walk; with many labels, a few folds give as many.
SHRINKAGE = 0.5  # Halves the vote of a node that reaches this share of the usual label mass.


class Evidence(NamedTuple):
    logits: Tensor  # [T, outputs]
    reached: Tensor  # bool [T, 1]: whether a node reaches any label. If not, its logits are zero.

    @classmethod
    def none(cls, size: int, outputs: int, device: torch.device) -> "Evidence":
        logits = torch.zeros(size, outputs, device=device)
        return cls(logits, logits[:, :1].bool())


@dataclass(frozen=True, eq=False)
class Propagation:
    """All that was fitted. A prediction then depends only on where a node's own walks lead."""

    columns: Tensor  # [known, outputs + 1]: `_centred` labels.
    usual_mass: Tensor  # [walks]
    weights: Tensor  # [walks + lengths of profiles]
    bias: Tensor  # [outputs]
    voters: Tensor  # int64: those of the known nodes whose profiles vote.
    ballots: Tensor  # [lengths, voters, outputs]

    @classmethod
    def fit(cls, walks: "Walks", known: Split, kind: TaskKind, voters: int) -> "Propagation | None":
        """None if the `known` labels do not predict one another. At most `voters` profiles vote."""
        if len(known.y) < FOLDS or not walks.steps or not walks.graph.edge_index.numel():
            return None
        y, sources, walker = kind.columns(known.y), known.targets, walks.walker
        folds = list(_folds(len(y), y.device))
        reached = (
            walker.walks(sources[shown], _centred(y[shown]), sources[hidden])
            for shown, hidden in folds
        )
        sums = torch.cat([torch.stack(list(each)) for each in reached], 1)
        mass, hidden = sums[..., -1], torch.cat([hidden for _, hidden in folds])
        usual = mass.where(mass > 0, torch.nan).nanmedian(1).values.nan_to_num(1)
        votes, ballots = _votes(sums, usual[:, None, None]), y.new_empty(0, 0, y.size(1))
        if voters:
            hidden, votes = hidden[:ENOUGH_HIDDEN], votes[:, :ENOUGH_HIDDEN]
            voting, others = hidden[:voters], hidden[voters:]
            cosines = walks.profiles.cosines(sources[voting])
            ballots = ridge(cosines, y[voting]).float()
            alike = [_hidden_votes(cosines, y[voting])]
            if len(others):
                for_others = walks.profiles.votes(sources[voting], ballots, sources[others])
                alike.append(torch.stack([*for_others]))
            votes = torch.cat([votes, torch.cat(alike, 1)])
        if (fit := _fit(votes.double(), known.y[hidden], kind)) is None:
            return None
        return cls(_centred(y), usual, *fit, hidden[: ballots.size(1)], ballots)

    def evidence(self, walks: "Walks", sources: Tensor, nodes: Tensor) -> Evidence:
        """`sources` has the node of each known label in this graph, or -1."""
        columns, usual, weights, bias, voters, ballots = (
            x.to(nodes.device) for x in vars(self).values()
        )
        logits, reached = Evidence.none(len(nodes), len(bias), nodes.device)
        sums = walks.walker.walks(sources[sources >= 0], columns[sources >= 0], nodes)
        for walk, mass, weight in zip(sums, usual, weights, strict=False):
            logits += weight * _votes(walk, mass)
            reached |= walk[:, -1:] > 0
        if (present := sources[voters] >= 0).any():
            alike = walks.profiles.votes(sources[voters[present]], ballots[:, present], nodes)
            for vote, weight in zip(alike, weights[len(usual) :], strict=True):
                logits += weight * vote
                reached |= vote.any(1, keepdim=True)
        return Evidence(logits.add_(bias).mul_(reached), reached)


@dataclass(frozen=True, eq=False)
class Walks:
    """The walks of one graph, prepared when they are first needed."""

    graph: Graph
    steps: int
    keys: Callable[[], Tensor]

    @cached_property
    def walker(self) -> Walker:
        return Walker(self.graph, self.steps)

    @cached_property
    def profiles(self) -> Profiles:
        return Profiles(self.walker, self.keys())


def most_voters(graph: Graph) -> int:
    """Each voter costs a walk over all edges, so a larger graph gets fewer, in the same time."""
    return min(max(2**30 // max(graph.edge_index.size(1), 1), 128), ENOUGH_HIDDEN)


def _centred(y: Tensor) -> Tensor:
    """With a last column of ones, which measures how much of a walk ends on a label."""
    return torch.cat([y - y.mean(0), y.new_ones(len(y), 1)], 1) / len(y)


def _hidden_votes(cosines: Tensor, y: Tensor) -> Tensor:
    """[lengths, voters, outputs]: the votes for each fold, from the others."""
    voters, votes = torch.arange(len(y), device=y.device), []
    for hidden in voters.tensor_split(FOLDS):
        shown = voters[~torch.isin(voters, hidden)]
        ballots = ridge(cosines[:, shown[:, None], shown], y[shown])
        votes.append(cosines[:, hidden[:, None], shown] @ ballots)
    return torch.cat(votes, 1).float()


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


def _fit(votes: Tensor, y: Tensor, kind: TaskKind) -> tuple[Tensor, Tensor] | None:
    """A ridge fit on [walks, targets, outputs]: a weight per walk, and a bias."""
    size = votes.square().mean((1, 2)).sqrt().clamp(min=1e-4)
    problems = 1 if y.dim() == 1 else y.size(1)

    def solve(columns: Tensor) -> tuple[float, Tensor, Tensor]:
        weights = columns.new_zeros(len(columns), requires_grad=True)
        bias = columns.new_zeros(columns.size(2), requires_grad=True)
        optimizer = torch.optim.LBFGS([weights, bias], max_iter=200, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            logits = torch.tensordot(weights, columns, 1) + bias
            total = problems * kind.summed_loss(logits, y) + weights.square().sum()
            total.backward()
            return total.detach()

        with torch.enable_grad():
            optimizer.step(loss)
            return float(loss()), weights.detach(), bias.detach()

    loss, weights, bias = solve(votes / size[:, None, None])
    # By chance, the loss falls by at most a half for each walk.
    return (weights / size, bias) if solve(votes[:0])[0] - loss > len(votes) else None
