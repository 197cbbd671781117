"""Hop attention, a hop at a time."""

import torch
from torch import Tensor

from hopgt.hops import Hops
from hopgt.reference.edge_attention import attend, widen
from hopgt.reference.random import draw_seed


def hop_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    att: Tensor,
    hops: Hops,
    *,
    type_emb: Tensor | None = None,
    relation_emb: Tensor | None = None,
    negative_slope: float = 0.0,
    dropout: float = 0.0,
) -> Tensor:
    """See `hopgt.hop_attention`."""
    seed = draw_seed(q.device) if dropout else None
    tokens = []
    for hop in range(hops.num_hops + 1):
        member, row = hops.edge_index(hop)
        e = None
        if type_emb is not None:
            assert hops.node_type is not None
            e = widen(type_emb)[hops.node_type[hops.targets[row]], hops.node_type[member]]
        if relation_emb is not None and hop == 1:
            relation = widen(relation_emb)[hops.edge_type]
            e = relation if e is None else e + relation
        tokens.append(attend(q, k, v, att, member, row, e, negative_slope, dropout, seed, member))
    return torch.stack(tokens, dim=1).to(v.dtype)
