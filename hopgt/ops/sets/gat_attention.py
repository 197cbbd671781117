"""Attention with GAT's score, which adds one scalar of the target to one of the neighbour."""

from typing import Any

from torch import Tensor

from hopgt.checks import Checks
from hopgt.ops.sets.front import reduce_sets
from hopgt.ops.sets.reduce_sets import register
from hopgt.reference.pairs import Inputs

_operator = register("gat_attention")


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
    """z[i] = Σ softmax(leaky_relu(q[i] + k[w] + e)) v[w], over the members w of each set of i.

    The other arguments are those of `edge_attention`.

    Args:
        q: [T, H], a row per target.
        k: [N, H].
        v: [N, H, Dv].
        sets: a `Hops`, or edges in any form.
        edge_emb: [E, H], or a table of [rows, H].

    Returns:
        [T, H, Dv] for edges and [T, K + 1, H, Dv] for hop sets, in the dtype of `v`.
    """
    check = Checks("gat_attention")
    check.floats("q", q, ["T", "H"])
    check.floats("k", k, ["N", q.shape[1]], like=q)
    check.floats("v", v, [*k.shape, "Dv"], like=q)
    if edge_emb is not None:
        check.floats("edge_emb", edge_emb, ["rows", q.shape[1]], like=q)
        edge_emb = edge_emb[..., None]
    # It is the additive score of one channel.
    inputs = Inputs(
        q[..., None], k[..., None], v, q.new_ones((q.shape[1], 1)), None, edge_emb, edge_attr
    )
    return reduce_sets(
        _operator,
        check,
        "additive",
        inputs,
        sets,
        edge_type=edge_type,
        self_loops=self_loops,
        negative_slope=negative_slope,
        dropout=dropout,
        bias=bias,
    )
