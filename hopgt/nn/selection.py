"""Which candidate pairs `SelectiveKNNConv` keeps, and how it weighs them.

The symbols are those of sections 3.2 and 3.3 of the KA-GMN paper. See docs/kagmn.md.
"""

from typing import Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopgt.checks import Checks, accumulation_dtype
from hopgt.nn.hop_attention import quiet_linear
from hopgt.nn.pairs import KNN_RELATION, Pairs
from hopgt.ops.sets.pair_distance import pair_distance
from hopgt.ops.sets.segments import gather, segment_softmax, segment_sum, shares

Weighting = Literal["similarity", "mlp", "uniform"]

PAIR_WIDTH = 8
"""Whatever is computed per pair works on projections of this width."""
LOG_GAIN = 8.0
"""Scales learned logits, which Adam would otherwise move by only the learning rate per step."""


class Neighborhood(NamedTuple):
    """The selected graph. Each tensor is [P], and zero on the pairs that were dropped."""

    pairs: Pairs
    kept: Tensor  # A, which is 0 or 1
    adjacency: Tensor  # Ã
    weight: Tensor  # W
    mean: Tensor  # A over its row sums, without gradient


class NeighborSelection(nn.Module):
    """Keeps the graph's edges, and a nearest neighbour u of v if γ(u, v) > τ(v) or the reverse."""

    def __init__(
        self, width: int, num_types: int, num_relations: int, learned: bool, weighting: Weighting
    ) -> None:
        super().__init__()
        if weighting not in get_args(Weighting):
            expected = f"to be one of {get_args(Weighting)}"
            raise ValueError(Checks("SelectiveKNNConv").message("weighting", expected, weighting))
        self.margin = _Margin(width, num_types) if learned else None
        self.score: nn.Module | None = None
        if weighting == "mlp":
            self.score = _PairMLP(width)
        elif weighting == "similarity":
            self.score = _Similarity(width, num_types, num_relations)

    def forward(self, h: Tensor, pairs: Pairs) -> Neighborhood:
        source, target, dtype = pairs.source, pairs.target, accumulation_dtype(h.dtype)
        h = F.layer_norm(h, h.shape[1:])
        kept = h.new_ones(len(source), dtype=dtype)
        if self.margin is not None:
            margin = self.margin(h, pairs, pairs.proposed[0]).to(dtype)
            soft = margin.sigmoid()
            refused = (margin <= 0).to(dtype) - (soft - soft.detach())  # Straight-through.
            optional = (pairs.relation == KNN_RELATION).to(dtype)
            by_target, by_source = (optional.index_copy(0, at, refused) for at in pairs.proposed)
            kept = 1 - by_target * by_source

        scale = segment_sum(kept, target, len(h)).clamp(min=1).rsqrt()
        adjacency = kept * gather(scale, target) * gather(scale, source)
        score = torch.zeros_like(kept) if self.score is None else self.score(h, pairs).to(dtype)
        weight = segment_softmax(score, target, len(h), kept)
        return Neighborhood(pairs, kept, adjacency, weight, shares(kept.detach(), target, len(h)))


def by_type_pair(table: Tensor, pairs: Pairs) -> Tensor:
    """[P]: table[the target's type, the source's type]."""
    cell = (pairs.node_type * len(table)).index_select(0, pairs.target)
    return gather(table.flatten(), cell + pairs.node_type.index_select(0, pairs.source))


class _PairMLP(nn.Module):
    """MLP([p_u; p_v; |p_u − p_v|; p_u ⊙ p_v]), with p a projection of h."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, PAIR_WIDTH)
        self.hidden = nn.Linear(4 * PAIR_WIDTH, PAIR_WIDTH)
        self.output = quiet_linear(PAIR_WIDTH, 1)

    def forward(self, h: Tensor, pairs: Pairs) -> Tensor:
        return self.between(h, pairs.source, pairs.target)

    def between(self, h: Tensor, source: Tensor, target: Tensor, e: Tensor | None = None) -> Tensor:
        p = self.project(h)
        u, v = gather(p, source), gather(p, target)
        hidden = self.hidden(torch.cat([u, v, (u - v).abs(), u * v], 1))
        return self.output((hidden if e is None else hidden + e).relu()).squeeze(1)


class _Margin(nn.Module):
    """γ(u, v) − τ(v). It starts near 1: a selection that starts empty does not recover."""

    def __init__(self, width: int, num_types: int) -> None:
        super().__init__()
        self.compatibility = _PairMLP(width)
        # Candidates are all of one relation, so what tells them apart is their nodes' type.
        self.type_emb = nn.Parameter(torch.zeros(num_types, PAIR_WIDTH))
        self.threshold = quiet_linear(width, 1)
        self.offset = nn.Parameter(torch.ones(()))

    def forward(self, h: Tensor, pairs: Pairs, chosen: Tensor) -> Tensor:
        source, target = pairs.source[chosen], pairs.target[chosen]
        kind = gather(self.type_emb, pairs.node_type[target])
        threshold = self.threshold(h).squeeze(1) - self.offset
        return self.compatibility.between(h, source, target, kind) - threshold[target]


class _Similarity(nn.Module):
    """−α ‖p_u − p_v‖ + TypeSim + EdgeSim. The two tables are learned, and absorb β and γ."""

    def __init__(self, width: int, num_types: int, num_relations: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, PAIR_WIDTH, bias=False)
        self.alpha = nn.Parameter(torch.tensor(0.1))
        self.types = nn.Parameter(torch.zeros(num_types, num_types))
        self.relations = nn.Parameter(torch.zeros(num_relations + 1))

    def forward(self, h: Tensor, pairs: Pairs) -> Tensor:
        distance = pair_distance(self.project(h).to(accumulation_dtype(h.dtype)), pairs.nodes)
        tables = by_type_pair(self.types, pairs) + gather(self.relations, pairs.relation)
        return LOG_GAIN * tables - self.alpha * distance
