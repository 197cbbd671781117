"""Attention with GATv2's score, over each hop set of each target."""

from torch import Tensor

from hopgt.checks import Checks
from hopgt.hops import Hops
from hopgt.ops.sets.front import check_heads, reduce_sets
from hopgt.ops.sets.reduce_sets import register
from hopgt.reference.pairs import Inputs

_operator = register("hop_attention")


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
    """z[i, j] = Σ_w softmax_w(att · leaky_relu(q[i] + k[w] + e)) v[w], over w in S_j(targets[i]).

    Nothing is stored per pair. An empty set gives zeros.

    Args:
        q: [T, H, D], a row per target.
        k: [N, H, D].
        v: [N, H, Dv].
        att: [H, D].
        type_emb: [types, types, H, D]. Adds its entry for (target's type, member's type) to e.
        relation_emb: [relations, H, D]. Adds the row of the edge's relation to e, at hop 1.
        dropout: the share of attention weights that are dropped.

    Returns:
        [T, K + 1, H, Dv], in the dtype of `v`.
    """
    check = Checks("hop_attention")
    check_heads(check, q, k, v)
    check.floats("att", att, q.shape[1:], like=q)
    if not isinstance(hops, Hops):
        raise TypeError(check.message("hops", "to come from hop_partition", type(hops).__name__))
    if type_emb is not None:
        check.floats("type_emb", type_emb, ["types", "types", *att.shape], like=q)
    if relation_emb is not None:
        check.floats("relation_emb", relation_emb, ["relations", *att.shape], like=q)
    inputs = Inputs(q, k, v, att, type_emb, relation_emb)
    return reduce_sets(
        _operator, check, "additive", inputs, hops, negative_slope=negative_slope, dropout=dropout
    )
