"""Votes of the training nodes whose walks end where a node's own do.

A node's profile is its chance to end on each node, over the root of that node's degree. The votes
are a ridge regression on the cosines of profiles. Unlike a walk's mean label, that tells apart the
nodes of a well-mixed region, and does not count alike training nodes again and again.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from hopgt.ops.sets.sparse_rows import SparseRows
from hopgt.train.walks import Walker

RIDGE = 2.0
MOST_KNOWN, MOST_PRODUCTS = 2048, 2**35  # The time is cubic in the first, and linear in the second.
WALKS_AT_ONCE = 64


class Profiles:
    """Of the `known` nodes, for walks of a quarter, a half and all of the walker's steps."""

    @staticmethod
    def affordable(walker: Walker, known: int, candidates: int) -> bool:
        size = len(walker.edges) + len(walker.edges.values)
        return known <= MOST_KNOWN and candidates * size * walker.steps <= MOST_PRODUCTS

    def __init__(self, walker: Walker, known: Tensor) -> None:
        self.gather, self.spread, self.known = walker.edges, walker.edges.transposed(), known
        self.lengths = sorted({max(walker.steps // part, 1) for part in (1, 2, 4)})
        self.weight = 1 / walker.edges.counts.clamp(min=1)
        columns = [
            torch.stack([self._overlaps(ends, length)[known] for length, ends in self._ends(part)])
            for part in known.split(WALKS_AT_ONCE)
        ]
        products = torch.cat(columns, 2).double()
        self.inverse_norms = _inverse_root(products.diagonal(0, 1, 2))[..., None]
        self.cosines = products.mul_(self.inverse_norms).mul_(self.inverse_norms.mT)

    def hidden_votes(self, shown: Tensor, y: Tensor, hidden: Tensor) -> Tensor:
        """[lengths, hidden, classes], from the labels of `shown`. Both index the known nodes."""
        weights = _ridge(self.cosines[:, shown[:, None], shown], y[shown])
        return (self.cosines[:, hidden[:, None], shown] @ weights).float()

    def votes(self, y: Tensor, nodes: Tensor) -> Iterator[Tensor]:
        """[nodes, classes] for each length."""
        squares = [
            torch.stack([self.weight @ ends.square() for _, ends in self._ends(part)])
            for part in nodes.split(WALKS_AT_ONCE)
        ]
        scales = _inverse_root(torch.cat(squares, 1))[..., None]
        weights = (_ridge(self.cosines, y) * self.inverse_norms).float()
        for length, weight, scale in zip(self.lengths, weights, scales, strict=True):
            ends = _power(self.spread, length, self._placed(self.known, weight))
            yield self._overlaps(ends, length)[nodes] * scale

    def _placed(self, nodes: Tensor, rows: Tensor) -> Tensor:
        return rows.new_zeros(len(self.gather), rows.size(1)).index_copy_(0, nodes, rows)

    def _ends(self, starts: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each length, with the chances [all nodes, starts] to end on a node."""
        ends, walked = self._placed(starts, torch.eye(len(starts), device=starts.device)), 0
        for length in self.lengths:
            ends, walked = _power(self.spread, length - walked, ends), length
            yield length, ends

    def _overlaps(self, ends: Tensor, length: int) -> Tensor:
        """The inner product of every node's profile with that of each column."""
        return _power(self.gather, length, ends * self.weight[:, None])


def _power(matrix: SparseRows, times: int, state: Tensor) -> Tensor:
    for _ in range(times):
        state = matrix.times(state, matrix.values)
    return state


def _inverse_root(squares: Tensor) -> Tensor:
    """Zero where all walks die out, or so nearly that float32 loses their products."""
    return squares.rsqrt().where(squares > 1e-30, 0)


def _ridge(cosines: Tensor, y: Tensor) -> Tensor:
    damped = cosines + RIDGE * torch.eye(len(y), device=y.device)
    return torch.cholesky_solve((y - y.mean(0)).double(), torch.linalg.cholesky(damped))
