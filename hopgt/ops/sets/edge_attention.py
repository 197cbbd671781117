"""Attention with GATv2's score, over the incoming edges of each node."""

from typing import Any

from torch import Tensor

from hopgt.checks import Checks
from hopgt.hops import Hops
from hopgt.ops.sets.front import check_heads, reduce_sets
from hopgt.ops.sets.reduce_sets import register
from hopgt.reference.pairs import Inputs

_operator = register("edge_attention")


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
    """z[i] = Σ softmax(att · leaky_relu(q[i] + k[w] + e)) v[w], over the edges w → i.

    Repeated edges each count, and a row without edges gives zeros.

    Args:
        q: [T, H, D], a row per destination.
        k: [N, H, D], a row per source.
        v: [N, H, Dv].
        att: [H, D].
        edge_index: [2, E], as (source, destination), or edges in another form.
        edge_emb: e, as [E, H, D]; or a table, with one of the next two.
        edge_type: [E], the row of `edge_emb` for each edge.
        edge_attr: [E, rows of `edge_emb`], for e = edge_attr · edge_emb.
        self_loops: whether to replace the given loops with one for each index below T and N.
            A per-edge `edge_emb` or `edge_attr` then ends with their rows. Not with `edge_type`.
        dropout: the share of attention weights that are dropped.
        bias: [H, Dv] or [T, H, Dv], which is added to the result.

    Returns:
        [T, H, Dv], in the dtype of `v`.
    """
    check = Checks("edge_attention")
    check_heads(check, q, k, v)
    check.floats("att", att, q.shape[1:], like=q)
    if isinstance(edge_index, Hops):
        raise TypeError(check.message("edge_index", "to be edges", "hop sets"))
    if edge_emb is not None:
        check.floats("edge_emb", edge_emb, ["rows", *q.shape[1:]], like=q)
    inputs = Inputs(q, k, v, att, None, edge_emb, edge_attr)
    return reduce_sets(
        _operator,
        check,
        "additive",
        inputs,
        edge_index,
        edge_type=edge_type,
        self_loops=self_loops,
        negative_slope=negative_slope,
        dropout=dropout,
        bias=bias,
    )
