"""H²Gormer's graph encoder: residual attention over direct edges, with relation embeddings."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hopgt.models.receptive_field import Block
from hopgt.nn.dropout import Dropout
from hopgt.nn.hop_attention import head_width, score_vector
from hopgt.nn.submodules import project
from hopgt.ops import edge_attention

RECOMPUTE_FROM = 2**25
"""A layer with this many output elements keeps only its input, and is run again in backward."""


class GraphEncoder(nn.Module):
    """h_u += Σ_v α_uv h_v, α_uv = softmax_v(a · leaky_relu(W h_u + W h_v + e_r)), in each layer.

    Messages are not transformed: that validated better, and leaves one product a layer. Where
    edges have features, e is a projection of them, and `num_relations` is their width.
    """

    def __init__(
        self, width: int, layers: int, heads: int, num_relations: int, dropout: float
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            _Layer(width, heads, max(num_relations, 1), dropout) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, h: Tensor, blocks: list[Block]) -> Tensor:
        """[input nodes, width] → [output nodes of the last block, width]."""
        for layer, block in zip(self.layers, blocks, strict=True):
            h = run_layer(layer, h, block, len(h if block.own_row is None else block.own_row))
        return self.norm(h)


def run_layer(layer: nn.Module, h: Tensor, edges: object, rows: int) -> Tensor:
    """`rows` of the width of `h` say how much it keeps for backward."""
    if rows * h.size(1) >= RECOMPUTE_FROM and h.requires_grad:
        return checkpoint(layer, h, edges, use_reentrant=False)
    return layer(h, edges)


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, num_relations: int, dropout: float) -> None:
        super().__init__()
        head = heads, head_width("GraphEncoder", width, heads)
        self.key = nn.Linear(width, width, bias=False)
        self.att = score_vector(*head)
        self.relation_emb = nn.Parameter(torch.randn(num_relations, *head))
        self.dropout = Dropout(dropout)

    def forward(self, h: Tensor, block: Block) -> Tensor:
        def own(rows: Tensor) -> Tensor:
            return rows if block.own_row is None else rows.index_select(0, block.own_row)

        x = self.dropout(h)
        k = project(self.key, x).unflatten(1, self.att.shape)
        return edge_attention(
            own(k),
            k,
            x.unflatten(1, self.att.shape),
            self.att,
            block.edges,
            edge_emb=self.relation_emb,
            edge_attr=None if block.edge_inputs is None else block.edge_inputs.to(k.dtype),
            negative_slope=0.2,
            bias=own(h).unflatten(1, self.att.shape),
        ).flatten(1)
