"""Attention over a list of pairs, with every intermediate stored."""

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from hopgt.checks import accumulation_dtype
from hopgt.reference.random import draw_seed, dropout_threshold, random_bits


def edge_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    att: Tensor,
    edge_index: Tensor,
    *,
    edge_emb: Tensor | None = None,
    edge_type: Tensor | None = None,
    edge_attr: Tensor | None = None,
    self_loops: bool = False,
    negative_slope: float = 0.0,
    dropout: float = 0.0,
) -> Tensor:
    """See `hopgt.ops.edge_attention`."""
    if self_loops:
        edge_index, _ = replace_loops(edge_index, min(q.size(0), k.size(0)))
    member, row = edge_index.long()
    e = None if edge_emb is None else widen(edge_emb)
    if e is not None and edge_type is not None:
        e = e[edge_type]
    if e is not None and edge_attr is not None:
        e = mix_rows(e, edge_attr)
    seed = draw_seed(q.device) if dropout else None
    edge = torch.arange(len(row), device=row.device)
    return attend(q, k, v, att, member, row, e, negative_slope, dropout, seed, edge).to(v.dtype)


def replace_loops(edge_index: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Drops the self-loops and appends `count`. Also gives the kept columns."""
    columns = torch.ne(*edge_index.unbind()).nonzero().squeeze(1)
    edge_index = edge_index.gather(1, columns.expand(2, -1))
    loops = torch.arange(count, device=edge_index.device).expand(2, -1)
    return torch.cat([edge_index, loops], 1), columns


def mix_rows(edge_emb: Tensor, edge_attr: Tensor) -> Tensor:
    """[E, H, D], from [F, H, D] and [E, F]."""
    return torch.tensordot(widen(edge_attr), widen(edge_emb), 1)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(accumulation_dtype(tensor.dtype))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    att: Tensor,
    member: Tensor,
    row: Tensor,
    e: Tensor | None,
    negative_slope: float,
    dropout: float,
    seed: Tensor | None,
    dropout_id: Tensor,
) -> Tensor:
    """[T, H, Dv]: the softmax-weighted sum of `v` over the pairs (member, row) of each row."""
    q, k, v, att = widen(q), widen(k), widen(v), widen(att)
    rows, heads, _ = q.shape
    hidden = q[row] + k[member]
    if e is not None:
        hidden = hidden + e
    score = (att * leaky_relu(hidden, float(negative_slope))).sum(-1)

    highest = score.new_zeros(rows, heads).scatter_reduce(
        0, row[:, None].expand_as(score), score.detach(), "amax", include_self=False
    )
    weight = (score - highest[row]).exp()
    weight = weight / weight.new_zeros(rows, heads).index_add(0, row, weight)[row]

    if seed is not None:
        head = torch.arange(heads, device=q.device)
        bits = random_bits(seed, row[:, None], dropout_id[:, None], head)
        weight = weight * (bits >= dropout_threshold(dropout)) / (1 - dropout if dropout < 1 else 1)
    return v.new_zeros(rows, *v.shape[1:]).index_add(0, row, weight[..., None] * v[member])
