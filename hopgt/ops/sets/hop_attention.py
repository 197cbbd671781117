"""Attention over each hop set of each target."""

from torch import Tensor

from hopgt import reference
from hopgt.checks import Checks
from hopgt.hops import Hops
from hopgt.ops.backend import backend_for
from hopgt.ops.sets.set_attention import Inputs, Labels, check_inputs, set_attention
from hopgt.reference.random import draw_seed
from hopgt.sets import offsets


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
    check_inputs(check, q, k, v, att, negative_slope, dropout)
    if not isinstance(hops, Hops):
        raise TypeError(check.message("hops", "to come from hop_partition", type(hops).__name__))
    check.device("hops", hops.device)
    if q.size(0) != hops.counts.size(0):
        raise ValueError(check.message("q", f"to have a row per target ({len(hops)})", len(q)))
    if k.size(0) != hops.num_nodes:
        raise ValueError(check.message("k", f"to have a row per node ({hops.num_nodes})", len(k)))
    if type_emb is not None:
        check.floats("type_emb", type_emb, ["types", "types", *att.shape], like=q)
        _check_table(
            check,
            "type_emb",
            min(type_emb.size(0), type_emb.size(1)),
            "node_type",
            hops.node_type,
            hops._num_node_types,
        )
    if relation_emb is not None:
        check.floats("relation_emb", relation_emb, ["relations", *att.shape], like=q)
        _check_table(
            check,
            "relation_emb",
            relation_emb.size(0),
            "edge_type",
            hops.edge_type,
            hops._num_relations,
        )

    backend = backend_for("hop_attention", q.device)
    if backend == "reference":
        return reference.hop_attention(
            q,
            k,
            v,
            att,
            hops,
            type_emb=type_emb,
            relation_emb=relation_emb,
            negative_slope=negative_slope,
            dropout=dropout,
        )

    node_type = None if type_emb is None else hops.node_type
    edge_emb = relation_emb if hops.num_hops else None
    labels = Labels(
        row_type=None if node_type is None else node_type[hops.targets],
        node_type=node_type,
        edge_starts=None if edge_emb is None else offsets(hops.counts[:, 1]),
        edge_type=None if edge_emb is None else hops.edge_type,
        edge_ids=None,
        seed=draw_seed(q.device) if dropout else None,
    )
    inputs = Inputs(q, k, v, att, type_emb, edge_emb)
    return set_attention(
        inputs, hops._sets, labels, hops.num_nodes, negative_slope, dropout, backend
    )


def _check_table(
    check: Checks, name: str, rows: int, ids_name: str, ids: Tensor | None, needed_rows: int
) -> None:
    if ids is None:
        raise ValueError(check.message("hops", f"to be made with {ids_name}, for {name}", "none"))
    if rows < needed_rows:
        raise IndexError(
            check.message(name, f"to cover {ids_name} {needed_rows - 1}", f"{rows} rows")
        )
