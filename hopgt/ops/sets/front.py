"""The common entry of the operators on sets: checks the edges or hop sets, then calls one."""

from typing import Any

from torch import Tensor

from hopgt.adjacency import stated_size
from hopgt.checks import Checks
from hopgt.edges import Edges
from hopgt.hops import Hops
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Differentiable
from hopgt.ops.sets.prepare_edges import as_edges, checked_ids
from hopgt.ops.sets.reduce_sets import Arguments, reference
from hopgt.reference.pairs import Inputs, mix_rows
from hopgt.reference.random import draw_seed
from hopgt.sets import offsets

MOST_FUSED_FEATURES = 64
"""Beyond this, storing each edge's embedding costs less than computing it in both directions."""


def check_heads(check: Checks, q: Tensor, k: Tensor, v: Tensor) -> None:
    check.floats("q", q, ["T", "H", "D"])
    check.floats("k", k, ["N", *q.shape[1:]], like=q)
    check.floats("v", v, [k.shape[0], q.shape[1], "Dv"], like=q)


def reduce_sets(
    operator: Differentiable[Arguments],
    check: Checks,
    policy: str,
    inputs: Inputs,
    sets: Any,
    *,
    edge_type: Tensor | None = None,
    self_loops: bool = False,
    negative_slope: float = 0.0,
    dropout: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """The caller has checked `q`, `k`, `v` and `att`, and all but the tables' numbers of rows."""
    check.number("negative_slope", negative_slope, -1e30, 1e30)
    check.number("dropout", dropout, 0, 1)
    if isinstance(sets, Hops):
        for name, value in (
            ("edge_type", edge_type),
            ("edge_attr", inputs.edge_attr),
            ("weight", inputs.weight),
            ("self_loops", self_loops or None),
        ):
            if value is not None:
                raise ValueError(check.message(name, "only with edges", "hop sets"))
        inputs, structure, num_nodes = _of_hops(check, inputs, sets)
    else:
        inputs, structure, num_nodes = _of_edges(
            check, inputs, sets, edge_type, self_loops, bool(dropout)
        )
    q, k, v, *tables = inputs
    backend = backend_for(check.operator_name, v.device)
    seed = draw_seed(v.device) if dropout else None
    tensors: Any = q, None if k is v else k, v, *tables, bias, *structure[:9], seed, *structure[9:]
    settings: Any = (
        num_nodes,
        policy,
        bool(self_loops),
        float(negative_slope),
        float(dropout),
        backend,
    )
    arguments = Arguments(*tensors, *settings)
    if bias is not None:
        is_row = isinstance(bias, Tensor) and bias.dim() == 2
        check.floats("bias", bias, v.shape[1:] if is_row else arguments.result_shape(), like=v)
    return (reference if backend == "reference" else operator)(arguments)[0]


def _of_hops(check: Checks, inputs: Inputs, hops: Hops) -> tuple[Inputs, Any, int | None]:
    check.device("hops", hops.device)
    if inputs.q is not None and inputs.q.size(0) != hops.counts.size(0):
        raise ValueError(
            check.message("q", f"to have a row per target ({len(hops)})", len(inputs.q))
        )
    if inputs.v.size(0) != hops.num_nodes:
        name, expected = (
            "x" if inputs.k is None else "k",
            f"to have a row per node ({hops.num_nodes})",
        )
        raise ValueError(check.message(name, expected, len(inputs.v)))
    row_type = node_type = edge_starts = edge_type = None
    if (table := inputs.type_emb) is not None:
        rows = min(table.size(0), table.size(1))
        node_type = _covered(
            check, "type_emb", rows, "node_type", hops.node_type, hops._num_node_types
        )
        row_type = node_type[hops.targets]
    if (table := inputs.edge_emb) is not None:
        name = "relation_emb" if check.operator_name == "hop_attention" else "edge_emb"
        ids = _covered(check, name, table.size(0), "edge_type", hops.edge_type, hops._num_relations)
        if hops.num_hops:
            edge_starts, edge_type = offsets(hops.counts[:, 1]), ids
        else:
            inputs = Inputs(*inputs[:5])
    labels = row_type, node_type, edge_starts, edge_type, None
    return inputs, (*hops._sets, *labels, *[None] * 4), hops.num_nodes


def _covered(
    check: Checks, name: str, rows: int, ids_name: str, ids: Tensor | None, needed: int
) -> Tensor:
    if ids is None:
        raise ValueError(check.message("hops", f"to be made with {ids_name}, for {name}", "none"))
    if rows < needed:
        raise IndexError(check.message(name, f"to cover {ids_name} {needed - 1}", f"{rows} rows"))
    return ids


def _of_edges(
    check: Checks,
    inputs: Inputs,
    graph: Any,
    edge_type: Tensor | None,
    self_loops: bool,
    drops: bool,
) -> tuple[Inputs, Any, int | None]:
    q, k, v, att, _, table, edge_attr, weight = inputs
    nodes = v.size(0)
    rows = (stated_size(graph) or (nodes, nodes))[1] if q is None else q.size(0)
    edges = as_edges(check, graph, nodes, rows, drops or table is not None or weight is not None)
    count = edges.num_edges + (min(rows, nodes) if self_loops else 0)
    if weight is not None:
        check.floats("weight", weight, [count], like=v)
    if table is None:
        if edge_type is not None or edge_attr is not None:
            raise ValueError(check.message("edge_emb", "beside edge_type or edge_attr", None))
    elif edge_attr is not None:
        if edge_type is not None:
            raise ValueError(check.message("edge_type or edge_attr", "to be None", "both"))
        check.floats("edge_attr", edge_attr, [count, "features"], like=v)
        check.floats("edge_emb", table, [edge_attr.size(1), *table.shape[1:]])
        if edge_attr.size(1) > MOST_FUSED_FEATURES:
            inputs = Inputs(q, k, v, att, None, mix_rows(table, edge_attr))
    elif edge_type is None and edges.edge_type is None:
        check.floats("edge_emb", table, [count, *table.shape[1:]])
    elif self_loops:
        raise ValueError(check.message("edge_type", "to be None beside self_loops", "a tensor"))
    elif edge_type is None:
        edge_type = _covered(
            check, "edge_emb", table.size(0), "edge_type", edges.edge_type, edges._num_relations
        )
    else:
        check.indices("edge_type", edge_type, [count])
        edge_type = checked_ids(check, "edge_type", edge_type, table.size(0))
    counts, starts, members, ids = edges._by_target
    labels = None, None, None, edge_type, ids
    by_source = [None] * 4 if edges._by_source is None else edges._by_source
    # Edges that were grouped for this call have its sizes.
    num_nodes = edges.size[0] if isinstance(graph, Edges) else None
    return inputs, (counts, starts, members, None, *labels, *by_source), num_nodes
