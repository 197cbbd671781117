"""KA-GMN's alignment of the node types (section 3.9)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hopgt.nn.hop_attention import quiet_linear, score_vector
from hopgt.nn.selection import PAIR_WIDTH, Neighborhood
from hopgt.ops import edge_attention
from hopgt.ops.sets.sparse_rows import SparseRows


class Rows(NamedTuple):
    """The nodes that the head reads. Only those are aligned."""

    nodes: Tensor  # int64 [T]
    neighbors: SparseRows  # [T, N]
    pairs: Tensor  # int64: the position of each entry of `neighbors` among all pairs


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

        kept = mean.nonzero()[:, 0]
        attended = edge_attention(
            self.query(h.index_select(0, rows.nodes))[:, None],
            self.key(h)[:, None],
            h[:, None],
            self.att,
            torch.stack([rows.neighbors.columns[kept], rows.neighbors.rows[kept]]),
            edge_emb=self.relation_emb,
            edge_type=pairs.relation[rows.pairs[kept]],
            negative_slope=0.2,
        )
        aligned, node_type = self.output(attended.squeeze(1)), pairs.node_type[rows.nodes]
        for number, layer in enumerate(self.by_type):
            chosen = (node_type == number).nonzero()[:, 0]
            aligned = aligned.index_add(0, chosen, layer(mixed.index_select(0, chosen)))
        return aligned
