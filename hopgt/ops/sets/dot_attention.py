"""Scaled dot-product attention over edges or hop sets."""

from typing import Any

from torch import Tensor

from hopgt.checks import Checks, accumulation_dtype
from hopgt.ops.sets.front import check_heads, reduce_sets
from hopgt.ops.sets.reduce_sets import register
from hopgt.reference.pairs import Inputs

_operator = register("dot_attention")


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
    """z[i] = Σ softmax(scale · q[i] · (k[w] + e)) (v[w] + e), over the members w of each set of i.

    An empty set gives zeros. The other arguments are those of `edge_attention`.

    Args:
        q: [T, H, D], a row per target.
        k: [N, H, D].
        v: [N, H, Dv]. With `edge_emb`, Dv is D.
        sets: a `Hops`, or edges in any form.
        scale: by default 1 / √D.
        edge_emb: e. For hop sets it is [relations, H, D], and is added at hop 1.

    Returns:
        [T, H, Dv] for edges and [T, K + 1, H, Dv] for hop sets, in the dtype of `v`.
    """
    check = Checks("dot_attention")
    check_heads(check, q, k, v)
    if scale is None:
        scale = max(int(q.shape[2]), 1) ** -0.5
    check.number("scale", scale, -1e30, 1e30)
    if edge_emb is not None:
        check.floats("edge_emb", edge_emb, ["rows", *q.shape[1:]], like=q)
        check.floats("v", v, k.shape)
    att = q.new_full(q.shape[1:], float(scale), dtype=accumulation_dtype(q.dtype))
    inputs = Inputs(q, k, v, att, None, edge_emb, edge_attr)
    return reduce_sets(
        _operator, check, "dot", inputs, sets, edge_type=edge_type, dropout=dropout, bias=bias
    )
