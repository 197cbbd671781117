"""KA-GMN's alignment of the node types (section 3.9)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hopgt.edges import Edges
from hopgt.nn.hop_attention import quiet_linear, score_vector
from hopgt.nn.pairs import Pairs
from hopgt.nn.selection import PAIR_WIDTH, Neighborhood
from hopgt.ops import edge_attention, prepare_edges
from hopgt.ops.sets.segments import gather, segment_sum
from hopgt.ops.sets.sparse_rows import SparseRows

_EXCLUDED = -6e4  # The lowest that float16 holds, about.


class Rows(NamedTuple):
    """The nodes that the head reads. Only those are aligned."""

    nodes: Tensor  # int64 [T]
    neighbors: SparseRows  # [T, N]
    pairs: Tensor  # int64: the position of each entry of `neighbors` among all pairs
    by_type: list[Tensor]  # The positions in `nodes` of each type's nodes.
    edges: Edges  # `neighbors` again, prepared.

    @classmethod
    def of(cls, pairs: Pairs, nodes: Tensor, num_types: int) -> "Rows":
        neighbors, entries = pairs.of_targets(nodes)
        by_type = [
            (pairs.node_type[nodes] == number).nonzero()[:, 0] for number in range(num_types)
        ]
        edges = prepare_edges(neighbors.indices().flip(0), (neighbors.width, len(nodes)))
        return cls(nodes, neighbors, entries, by_type, edges)


class Alignment(nn.Module):
    """Σ_i w_i TypeConv_i(v) + W Σ_u α_u h_u over v's kept neighbours, to be added to h_v.

    TypeConv_i is the mean of local layer i's output, times a matrix for that layer and v's type.
    """

    def __init__(self, width: int, layers: int, num_types: int, num_relations: int) -> None:
        super().__init__()
        self.mix = nn.Parameter(torch.ones(layers))
        self.by_type = nn.ModuleList(quiet_linear(layers * width, width) for _ in range(num_types))
        self.query = nn.Linear(width, PAIR_WIDTH)
        self.key = nn.Linear(width, PAIR_WIDTH, bias=False)
        self.relation_emb = nn.Parameter(torch.randn(num_relations + 1, 1, PAIR_WIDTH))
        self.att = score_vector(1, PAIR_WIDTH)
        self.output = quiet_linear(width, width)

    def forward(
        self, h: Tensor, states: list[Tensor], neighborhood: Neighborhood, rows: Rows
    ) -> Tensor:
        """h and each of `states` are [N, width]. Gives [T, width]."""
        pairs, mean = neighborhood.pairs, neighborhood.mean.index_select(0, rows.pairs)
        means = (rows.neighbors.times(state.to(mean.dtype), mean) for state in states)
        mixed = torch.cat([w * x.to(h.dtype) for w, x in zip(self.mix, means, strict=True)], 1)

        # Dropped pairs stay among the edges, whose number would otherwise depend on the weights.
        # Their embedding gives them no attention, through a further channel.
        relation = gather(self.relation_emb, pairs.relation[rows.pairs])
        exclusion = (mean == 0).to(relation.dtype)[:, None, None] * _EXCLUDED
        attended = edge_attention(
            pad(self.query(gather(h, rows.nodes))[:, None], [0, 1]),
            pad(self.key(h)[:, None], [0, 1]),
            h[:, None],
            pad(self.att, [0, 1], value=1),
            rows.edges,
            edge_emb=torch.cat([relation, exclusion], 2),
            negative_slope=0.2,
        )
        has_any = segment_sum(mean, rows.neighbors.rows, len(rows.nodes)) > 0
        aligned = self.output(attended.squeeze(1) * has_any[:, None])
        for layer, chosen in zip(self.by_type, rows.by_type, strict=True):
            aligned = aligned.index_add(0, chosen, layer(mixed.index_select(0, chosen)))
        return aligned
