"""Attention and aggregation. Each lists its (target, member) pairs, and pairs.py reduces them."""

from typing import Any

import torch
from torch import Tensor

from hopgt.adjacency import as_edge_index, stated_size
from hopgt.edges import Edges
from hopgt.hops import Hops
from hopgt.reference.pairs import Inputs, edge_pairs, hop_pairs, reduce_pairs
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
    inputs = Inputs(q, k, v, att, type_emb, relation_emb)
    return _reduce("additive", inputs, hops, slope=negative_slope, dropout=dropout)


def edge_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    att: Tensor,
    edge_index: Any,
    *,
    edge_emb: Tensor | None = None,
    edge_type: Tensor | None = None,
    edge_attr: Tensor | None = None,
    self_loops: bool = False,
    negative_slope: float = 0.0,
    dropout: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """See `hopgt.ops.edge_attention`."""
    inputs = Inputs(q, k, v, att, None, edge_emb, edge_attr)
    return _reduce(
        "additive", inputs, edge_index, edge_type, self_loops, negative_slope, dropout, bias
    )


def gat_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sets: Any,
    *,
    edge_emb: Tensor | None = None,
    edge_type: Tensor | None = None,
    edge_attr: Tensor | None = None,
    self_loops: bool = False,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """See `hopgt.ops.gat_attention`."""
    edge_emb = None if edge_emb is None else edge_emb[..., None]
    inputs = Inputs(q[..., None], k[..., None], v, q.new_ones(()), None, edge_emb, edge_attr)
    return _reduce("additive", inputs, sets, edge_type, self_loops, negative_slope, dropout, bias)


def dot_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sets: Any,
    *,
    scale: float | None = None,
    edge_emb: Tensor | None = None,
    edge_type: Tensor | None = None,
    edge_attr: Tensor | None = None,
    dropout: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """See `hopgt.dot_attention`."""
    scale = max(q.size(2), 1) ** -0.5 if scale is None else scale
    att = q.new_full((), scale, dtype=torch.promote_types(q.dtype, torch.float32))
    inputs = Inputs(q, k, v, att, None, edge_emb, edge_attr)
    return _reduce("dot", inputs, sets, edge_type, dropout=dropout, bias=bias)


def aggregate(
    x: Tensor,
    sets: Any,
    reduce: str = "mean",
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """See `hopgt.aggregate`."""
    values = x.reshape(x.size(0), 1, x.shape[1:].numel())
    result = _reduce(reduce, Inputs(None, None, values, weight=weight), sets)
    result = result.reshape(*result.shape[:-2], *x.shape[1:])
    return result if bias is None else (result + bias).to(x.dtype)


def _reduce(
    policy: str,
    inputs: Inputs,
    sets: Any,
    edge_type: Tensor | None = None,
    self_loops: bool = False,
    slope: float = 0.0,
    dropout: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    nodes = inputs.v.size(0)
    seed = draw_seed(inputs.v.device) if dropout else None
    if isinstance(sets, Hops):
        row_type = None if sets.node_type is None else sets.node_type[sets.targets]
        lists = hop_pairs(sets._sets, sets.num_nodes, row_type, sets.node_type, sets.edge_type)
        result = reduce_pairs(policy, inputs, lists, len(sets), slope, dropout, seed)
    else:
        rows = (stated_size(sets) or (nodes, nodes))[1] if inputs.q is None else inputs.q.size(0)
        is_table = inputs.edge_emb is not None and inputs.edge_attr is None
        if isinstance(sets, Edges) and edge_type is None and is_table:
            edge_type = sets.edge_type
        lists = edge_pairs(
            as_edge_index(sets)[0], edge_type, min(rows, nodes) if self_loops else None
        )
        result = reduce_pairs(policy, inputs, lists, rows, slope, dropout, seed).squeeze(1)
    return (result if bias is None else result + bias).to(inputs.v.dtype)
