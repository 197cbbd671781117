"""Attention and aggregation over explicit lists of pairs, with every intermediate stored."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from hopgt.checks import accumulation_dtype
from hopgt.reference.random import dropout_threshold, random_bits
from hopgt.sets import Sets, unpack


class Inputs(NamedTuple):
    """The differentiable arguments of an operator on sets, or their gradients."""

    q: Tensor | None  # [T, H, D]
    k: Tensor | None  # [N, H, D]
    v: Tensor  # [N, H, Dv]
    att: Tensor | None = None  # [H, D]
    type_emb: Tensor | None = None  # [types, types, H, D]
    edge_emb: Tensor | None = None  # [rows, H, D]
    edge_attr: Tensor | None = None  # [E, rows]: each edge's mix of those rows
    weight: Tensor | None = None  # [E]


class Pairs(NamedTuple):
    """The (member, row) pairs of all edges, or of one hop."""

    member: Tensor
    row: Tensor
    dropout_id: Tensor
    edge: Tensor | None  # Its row of `edge_emb`, or else of `edge_attr` or `weight`.
    type_pair: tuple[Tensor, Tensor] | None


def edge_pairs(edge_index: Tensor, edge_type: Tensor | None, loops: int | None) -> list[Pairs]:
    """`loops` new self-loops replace the given ones, and are numbered after all given edges."""
    (member, row), count = edge_index.long(), edge_index.size(1)
    edge = torch.arange(count, device=row.device)
    if loops is not None:
        kept, new = (member != row).nonzero()[:, 0], torch.arange(loops, device=row.device)
        member, row = torch.cat([member[kept], new]), torch.cat([row[kept], new])
        edge = torch.cat([kept, count + new])
    return [Pairs(member, row, edge, edge if edge_type is None else edge_type[edge], None)]


def hop_pairs(
    sets: Sets,
    num_nodes: int,
    row_type: Tensor | None,
    node_type: Tensor | None,
    edge_type: Tensor | None,
) -> list[Pairs]:
    (rows, hops), lists = sets.counts.shape, []
    numbers = torch.arange(rows, device=sets.counts.device)
    for hop in range(hops):
        member = unpack(sets, numbers * hops + hop, num_nodes)
        row = numbers.repeat_interleave(sets.counts[:, hop])
        types = (
            None if row_type is None or node_type is None else (row_type[row], node_type[member])
        )
        lists.append(Pairs(member, row, member, edge_type if hop == 1 else None, types))
    return lists


def additive_score(q: Tensor, key: Tensor, att: Tensor, slope: float) -> Tensor:
    return (att * leaky_relu(q + key, float(slope))).sum(-1)


def dot_score(q: Tensor, key: Tensor, att: Tensor, slope: float) -> Tensor:
    return (att.detach() * q * key).sum(-1)  # Here `att` is the scale, a constant.


SCORES: dict[str, Callable[..., Tensor]] = {"additive": additive_score, "dot": dot_score}


def reduce_pairs(
    policy: str,
    inputs: Inputs,
    lists: Sequence[Pairs],
    rows: int,
    slope: float = 0.0,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """[rows, lists, H, Dv], in at least float32. `policy` is a score's name or a reduction's."""
    wide = Inputs(*(None if x is None else widen(x) for x in inputs))  # type: ignore[arg-type]
    if policy in SCORES:
        results = [_attend(policy, wide, pairs, rows, slope, dropout, seed) for pairs in lists]
    else:
        results = [_aggregate(policy, wide, pairs, rows) for pairs in lists]
    return torch.stack(results, dim=1)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(accumulation_dtype(tensor.dtype))


def mix_rows(edge_emb: Tensor, edge_attr: Tensor) -> Tensor:
    """[E, H, D], from [F, H, D] and [E, F]."""
    return torch.tensordot(widen(edge_attr), widen(edge_emb), 1)


def _attend(
    policy: str,
    inputs: Inputs,
    pairs: Pairs,
    rows: int,
    slope: float,
    dropout: float,
    seed: Tensor | None,
) -> Tensor:
    q, k, v, att, type_emb, edge_emb, edge_attr, _ = inputs
    assert q is not None and k is not None  # noqa: PT018
    row, heads, key, value = pairs.row, v.shape[1], k[pairs.member], v[pairs.member]
    if type_emb is not None:
        key = key + type_emb[pairs.type_pair]
    if edge_emb is not None and pairs.edge is not None:
        e = edge_emb[pairs.edge] if edge_attr is None else mix_rows(edge_emb, edge_attr[pairs.edge])
        key, value = key + e, value + e if policy == "dot" else value
    score = SCORES[policy](q[row], key, att, slope)

    highest = score.new_zeros(rows, heads).scatter_reduce(
        0, row[:, None].expand_as(score), score.detach(), "amax", include_self=False
    )
    weight = (score - highest[row]).exp()
    weight = weight / weight.new_zeros(rows, heads).index_add(0, row, weight)[row]

    if seed is not None:
        head = torch.arange(heads, device=q.device)
        bits = random_bits(seed, row[:, None], pairs.dropout_id[:, None], head)
        weight = weight * (bits >= dropout_threshold(dropout)) / (1 - dropout if dropout < 1 else 1)
    return v.new_zeros(rows, *v.shape[1:]).index_add(0, row, weight[..., None] * value)


def _aggregate(reduce: str, inputs: Inputs, pairs: Pairs, rows: int) -> Tensor:
    row, value = pairs.row, inputs.v[pairs.member]
    if inputs.weight is not None:
        value = value * inputs.weight[pairs.edge][:, None, None]
    count = row.new_zeros(rows).index_add(0, row, torch.ones_like(row))[:, None, None]
    zeros = value.new_zeros(rows, *value.shape[1:])
    if reduce in ("sum", "mean"):
        total = zeros.index_add(0, row, value)
        return total / count.clamp(min=1) if reduce == "mean" else total
    # Torch counts the starting value among the ties, so that must equal no member.
    index = row[:, None, None].expand_as(value)
    best = (zeros + torch.nan).scatter_reduce(0, index, value, f"a{reduce}", include_self=False)
    return best.masked_fill(count == 0, 0)
