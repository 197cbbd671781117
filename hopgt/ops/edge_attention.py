"""Attention over the incoming edges of each node."""

import torch
from torch import Tensor

from hopgt import reference
from hopgt.checks import Checks
from hopgt.ops.backend import backend_for
from hopgt.ops.group_edges import group_edges
from hopgt.ops.set_attention import Inputs, Labels, check_inputs, set_attention
from hopgt.reference.random import draw_seed
from hopgt.sets import MAX_NODES, Sets


def edge_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    att: Tensor,
    edge_index: Tensor,
    *,
    edge_emb: Tensor | None = None,
    edge_type: Tensor | None = None,
    negative_slope: float = 0.0,
    dropout: float = 0.0,
) -> Tensor:
    """z[i] = Σ softmax(att · leaky_relu(q[i] + k[w] + e)) v[w], over the edges w → i.

    Repeated edges each count, and a row without edges gives zeros.

    Args:
        q: [T, H, D], a row per destination.
        k: [N, H, D], a row per source.
        v: [N, H, Dv].
        att: [H, D].
        edge_index: [2, E], as (source, destination).
        edge_emb: e, as [E, H, D], or as [relations, H, D] with `edge_type`.
        edge_type: [E], the row of `edge_emb` for each edge.
        dropout: the share of attention weights that are dropped.

    Returns:
        [T, H, Dv], in the dtype of `v`.
    """
    check = Checks("edge_attention")
    check_inputs(check, q, k, v, att, negative_slope, dropout)
    check.indices("edge_index", edge_index, [2, "E"])
    num_edges = edge_index.size(1)
    if edge_type is not None:
        check.indices("edge_type", edge_type, [num_edges])
        if edge_emb is None:
            raise ValueError(check.message("edge_emb", "beside edge_type", None))
    if edge_emb is not None:
        rows = num_edges if edge_type is None else "relations"
        check.floats("edge_emb", edge_emb, [rows, *att.shape], like=q)
    sizes = q.size(0), k.size(0), 0 if edge_emb is None else edge_emb.size(0)

    backend = backend_for("edge_attention", q.device)
    if backend == "reference":
        _check_indices(edge_index, edge_type, *sizes)
        return reference.edge_attention(
            q,
            k,
            v,
            att,
            edge_index,
            edge_emb=edge_emb,
            edge_type=edge_type,
            negative_slope=negative_slope,
            dropout=dropout,
        )

    bounds, sources, edge_ids = _in_edges(edge_index, edge_type, *sizes)
    starts = bounds[:-1]
    sets = Sets((bounds[1:] - starts)[:, None], starts[:, None], sources, bounds.new_empty(0, 0))
    labels = Labels(
        row_type=None,
        node_type=None,
        edge_starts=starts,
        edge_type=None if edge_type is None else edge_type.long().index_select(0, edge_ids),
        edge_ids=edge_ids,
        seed=draw_seed(q.device) if dropout else None,
    )
    inputs = Inputs(q, k, v, att, None, edge_emb)
    return set_attention(inputs, sets, labels, negative_slope, dropout, backend).squeeze(1)


def _check_indices(
    edge_index: Tensor, edge_type: Tensor | None, num_rows: int, num_nodes: int, num_relations: int
) -> None:
    check = Checks("edge_attention")
    check.integer("the number of nodes", max(num_rows, num_nodes), highest=MAX_NODES)
    check.in_range("edge_index[0]", edge_index[0], num_nodes)
    check.in_range("edge_index[1]", edge_index[1], num_rows)
    if edge_type is not None:
        check.in_range("edge_type", edge_type, num_relations)


@torch.library.custom_op("hopgt::in_edges", mutates_args=())
def _in_edges(
    edge_index: Tensor, edge_type: Tensor | None, num_rows: int, num_nodes: int, num_relations: int
) -> tuple[Tensor, Tensor, Tensor]:
    _check_indices(edge_index, edge_type, num_rows, num_nodes, num_relations)
    starts, sources, edge_ids = group_edges(edge_index, num_rows, with_ids=True)
    assert edge_ids is not None
    return starts, sources, edge_ids


@_in_edges.register_fake
def _(
    edge_index: Tensor, edge_type: Tensor | None, num_rows: int, num_nodes: int, num_relations: int
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        edge_index.new_empty(num_rows + 1, dtype=torch.int64),
        edge_index.new_empty(edge_index.size(1), dtype=torch.int32),
        edge_index.new_empty(edge_index.size(1), dtype=torch.int64),
    )
