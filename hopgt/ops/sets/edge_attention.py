"""Attention over the incoming edges of each node."""

from typing import NamedTuple

import torch
from torch import Tensor

from hopgt import _native, reference
from hopgt.checks import Checks
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Operator, Tensors
from hopgt.ops.sets.group_edges import group_edges
from hopgt.ops.sets.set_attention import Inputs, Labels, check_inputs, set_attention
from hopgt.reference.edge_attention import mix_rows, replace_loops
from hopgt.reference.random import draw_seed
from hopgt.sets import MAX_NODES, Sets

MOST_FUSED_FEATURES = 64
"""Beyond this, storing each edge's embedding costs less than computing it in both directions."""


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
    """z[i] = Σ softmax(att · leaky_relu(q[i] + k[w] + e)) v[w], over the edges w → i.

    Repeated edges each count, and a row without edges gives zeros.

    Args:
        q: [T, H, D], a row per destination.
        k: [N, H, D], a row per source.
        v: [N, H, Dv].
        att: [H, D].
        edge_index: [2, E], as (source, destination).
        edge_emb: e, as [E, H, D]; or a table, with one of the next two.
        edge_type: [E], the row of `edge_emb` for each edge.
        edge_attr: [E, rows of `edge_emb`], for e = edge_attr · edge_emb.
        self_loops: whether to replace the given loops with one for each index below T and N.
            They have no embedding, so `edge_emb` must be None.
        dropout: the share of attention weights that are dropped.

    Returns:
        [T, H, Dv], in the dtype of `v`.
    """
    check = Checks("edge_attention")
    check_inputs(check, q, k, v, att, negative_slope, dropout)
    check.indices("edge_index", edge_index, [2, "E"])
    _check_embeddings(check, q, edge_index.size(1), edge_emb, edge_type, edge_attr)
    if self_loops and edge_emb is not None:
        raise ValueError(check.message("edge_emb", "to be None beside self_loops", "a tensor"))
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
            edge_attr=edge_attr,
            self_loops=self_loops,
            negative_slope=negative_slope,
            dropout=dropout,
        )

    if (
        edge_emb is not None
        and edge_attr is not None
        and (backend == "triton" or edge_attr.size(1) > MOST_FUSED_FEATURES)
    ):
        edge_emb, edge_attr = mix_rows(edge_emb, edge_attr), None
    if self_loops and backend == "triton":
        edge_index, self_loops = replace_loops(edge_index, min(sizes[:2]))[0], False
    with_ids = backend == "triton" or edge_emb is not None or bool(dropout)
    rows, nodes, relations = (edge_index.new_empty((size, 0)) for size in sizes)
    counts, bounds, sources, edge_ids = _in_edges(
        _Arguments(
            edge_index, edge_type, rows, nodes, relations, bool(self_loops), with_ids, backend
        )
    )
    starts = bounds[:-1]
    labels = Labels(
        row_type=None,
        node_type=None,
        edge_starts=starts if with_ids else None,
        edge_type=None if edge_type is None else edge_type.long().index_select(0, edge_ids),
        edge_ids=edge_ids if with_ids else None,
        seed=draw_seed(q.device) if dropout else None,
    )
    inputs = Inputs(q, k, v, att, None, edge_emb, edge_attr)
    sets = Sets(counts, starts, sources, counts.new_empty((0, 0)))
    return set_attention(inputs, sets, labels, None, negative_slope, dropout, backend).squeeze(1)


def _check_embeddings(
    check: Checks,
    q: Tensor,
    num_edges: int,
    edge_emb: Tensor | None,
    edge_type: Tensor | None,
    edge_attr: Tensor | None,
) -> None:
    rows: int | str = num_edges
    if edge_type is not None:
        check.indices("edge_type", edge_type, [num_edges])
        if edge_attr is not None:
            raise ValueError(check.message("edge_type or edge_attr", "to be None", "both"))
        rows = "relations"
    if edge_attr is not None:
        check.floats("edge_attr", edge_attr, [num_edges, "features"], like=q)
        rows = edge_attr.size(1)
    if edge_emb is not None:
        check.floats("edge_emb", edge_emb, [rows, *q.shape[1:]], like=q)
    elif edge_type is not None or edge_attr is not None:
        raise ValueError(check.message("edge_emb", "beside edge_type or edge_attr", None))


def _check_indices(
    edge_index: Tensor, edge_type: Tensor | None, num_rows: int, num_nodes: int, num_relations: int
) -> None:
    check = Checks("edge_attention")
    check.integer("the number of nodes", max(num_rows, num_nodes), highest=MAX_NODES)
    sources, destinations = edge_index.unbind()
    check.in_range("edge_index[0]", sources, num_nodes)
    check.in_range("edge_index[1]", destinations, num_rows)
    if edge_type is not None:
        check.in_range("edge_type", edge_type, num_relations)


class _Arguments(NamedTuple):
    """For Triton, `self_loops` is off and `with_ids` is on."""

    edge_index: Tensor
    edge_type: Tensor | None
    # Only the lengths of these three count. As numbers, `jit.trace` would freeze them.
    rows: Tensor
    nodes: Tensor
    relations: Tensor
    self_loops: bool
    with_ids: bool
    backend: str


def _group(a: _Arguments) -> Tensors:
    """The counts, bounds and members of `Sets`, and each member's column in `edge_index`."""
    sizes = a.rows.shape[0], a.nodes.shape[0], a.relations.shape[0]
    if a.backend == "triton" or a.edge_type is not None or max(sizes) > MAX_NODES:
        _check_indices(a.edge_index, a.edge_type, *sizes)
    if a.backend == "triton":
        bounds, members, edge_ids = group_edges(a.edge_index, sizes[0], with_ids=True)
        return bounds.diff()[:, None], bounds[:, None], members, edge_ids
    counts, bounds, members, edge_ids = _new_sets(a)
    grouped = bounds, members, edge_ids if a.with_ids else None
    threads = torch.get_num_threads()
    if not _native.cpu.edge_sets(
        a.edge_index.long(), sizes[1], a.self_loops, counts, grouped, threads
    ):
        _check_indices(a.edge_index, a.edge_type, *sizes)  # It names the index.
    return counts, bounds, members, edge_ids


def _new_sets(a: _Arguments) -> Tensors:
    rows = a.rows.shape[0]
    size = a.edge_index.shape[1] + (torch.sym_min(rows, a.nodes.shape[0]) if a.self_loops else 0)
    counts = a.edge_index.new_empty((rows, 1), dtype=torch.int64)
    members = counts.new_empty(size, dtype=torch.int32)
    edge_ids = counts.new_empty(size if a.with_ids else 0)
    return counts, counts.new_empty((rows + 1, 1)), members, edge_ids


_in_edges = Operator("in_edges", _Arguments, outputs=4, kernel=_group, fake=_new_sets)
