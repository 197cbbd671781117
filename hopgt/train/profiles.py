"""Votes of the training nodes whose walks end where a node's own do.

A node's profile is its chance to end on each node, over the root of that node's degree. The votes
are a ridge regression on the cosines of profiles. Unlike a walk's mean label, that tells apart the
nodes of a well-mixed region, and does not count alike training nodes again and again.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hopgt.models.parts import is_hetero, node_ids
from hopgt.ops.sets.sparse_rows import SparseRows
from hopgt.reference.random import random_bits
from hopgt.train.walks import Walker

RIDGE = 2.0
WALKS_AT_ONCE = 64


def node_keys(data: Any) -> Tensor:
    """int64 [N]: a hash of each node's type and id, which no other node changes."""
    stores = data.node_items() if is_hetero(data) else [("", data.node_stores[0])]
    names = (f"{name}/{node}" for name, store in stores for node in node_ids(store))
    return torch.tensor(
        [zlib.crc32(name.encode(errors="replace")) for name in names], dtype=torch.int64
    )


class Profiles:
    """For walks of a quarter, a half and all of the walker's steps."""

    def __init__(self, walker: Walker, keys: Tensor) -> None:
        self.gather, self.spread = walker.edges, walker.edges.transposed()
        self.lengths = sorted({max(walker.steps // part, 1) for part in (1, 2, 4)})
        self.weight = 1 / walker.edges.counts.clamp(min=1)
        squares = self.squared_norms(keys.to(self.weight.device))
        # Zero where all walks die out, or so nearly that float32 loses their products.
        self.scales = squares.rsqrt().where(squares > 1e-30, 0)[..., None]

    def squared_norms(self, keys: Tensor) -> Tensor:
        """[lengths, N], on 64 random directions. That validates as well as the true norms do, which
        take a walk from every node.
        """
        places = torch.arange(32, device=keys.device)
        words = random_bits(keys.new_zeros(1), keys[:, None], places[:2]).int()
        signs = (words[..., None] >> places.int() & 1).flatten(1).float().mul_(2).sub_(1)
        start = signs.mul_(self.weight.sqrt()[:, None])
        return torch.stack(
            [state.square().mean(1) for state in self._at_lengths(self.gather, start)]
        )

    def ends(self, starts: Tensor) -> Iterator[Tensor]:
        """For each length, the chances [N, starts] to end on a node."""
        ones = torch.eye(len(starts), device=starts.device, dtype=self.weight.dtype)
        return self._at_lengths(self.spread, self._placed(starts, ones))

    def cosines(self, nodes: Tensor) -> Tensor:
        """float64 [lengths, nodes, nodes]."""
        columns = [
            torch.stack(
                [
                    self._overlaps(*pair)[nodes]
                    for pair in zip(self.ends(part), self.lengths, strict=True)
                ]
            )
            for part in nodes.split(WALKS_AT_ONCE)
        ]
        scales = self.scales[:, nodes].double()
        return torch.cat(columns, 2).double().mul_(scales).mul_(scales.mT)

    def votes(self, voters: Tensor, ballots: Tensor, nodes: Tensor) -> Iterator[Tensor]:
        """For each length, the cosines of `nodes` with `voters`, times their `ballots`."""
        for length, ballot, scale in zip(self.lengths, ballots, self.scales, strict=True):
            ends = _power(self.spread, length, self._placed(voters, ballot * scale[voters]))
            yield self._overlaps(ends, length)[nodes] * scale[nodes]

    def _placed(self, nodes: Tensor, rows: Tensor) -> Tensor:
        return rows.new_zeros(len(self.gather), rows.size(1)).index_copy_(0, nodes, rows)

    def _at_lengths(self, matrix: SparseRows, state: Tensor) -> Iterator[Tensor]:
        for walked, length in zip([0, *self.lengths], self.lengths, strict=False):
            yield (state := _power(matrix, length - walked, state))

    def _overlaps(self, ends: Tensor, length: int) -> Tensor:
        """The inner product of every node's profile with that of each column."""
        return _power(self.gather, length, ends * self.weight[:, None])


def _power(matrix: SparseRows, times: int, state: Tensor) -> Tensor:
    for _ in range(times):
        state = matrix.times(state, matrix.values)
    return state


def ridge(cosines: Tensor, y: Tensor) -> Tensor:
    """The ballots [lengths, voters, outputs] whose votes fit the centred labels."""
    damped = cosines + RIDGE * torch.eye(len(y), device=y.device)
    return torch.cholesky_solve((y - y.mean(0)).double(), torch.linalg.cholesky(damped))
