"""The candidate pairs of `SelectiveKNNConv`: a graph's edges plus its nearest neighbours."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import sets
from hopgt.adjacency import as_edge_index
from hopgt.checks import Checks
from hopgt.edges import Edges
from hopgt.ops import knn_graph
from hopgt.ops.sets.prepare_edges import as_edges
from hopgt.ops.sets.segments import segment_sum, shares
from hopgt.ops.sets.sparse_rows import SparseRows
from hopgt.tracing import refuse_tracing

KNN_RELATION = 0
"""The relation of a pair that only KNN joins. The graph's own relation r becomes r + 1."""


class Pairs(NamedTuple):
    """A symmetric set of P pairs (source → target), sorted by target and then by source."""

    nodes: SparseRows  # [N, N]: a row per target, a column per source
    relations: SparseRows  # [N, relations + 1]: the same entries, in the columns of their relations
    proposed: Tensor  # int64 [2, K]: each KNN-only pair as its target found it, and its mirror
    node_type: Tensor  # int64 [N]
    edge_attr: Tensor | None  # [P, features]
    num_node_types: int  # Known here, so that a layer checks it without reading from the device.

    @property
    def source(self) -> Tensor:
        return self.nodes.columns

    @property
    def target(self) -> Tensor:
        return self.nodes.rows

    @property
    def relation(self) -> Tensor:
        return self.relations.columns

    def of_targets(self, targets: Tensor) -> tuple[SparseRows, Tensor]:
        """These rows of `nodes`, and the positions of their entries among all pairs."""
        entries = sets.ranges(self.nodes.starts[targets], self.nodes.counts[targets])
        return self.nodes[targets], entries


def knn_pairs(
    x: Tensor,
    edge_index: Any,
    batch: Tensor | None = None,
    *,
    node_type: Tensor | None = None,
    edge_type: Tensor | None = None,
    edge_attr: Tensor | None = None,
    k_min: int = 2,
    k_max: int = 8,
    cosine: bool = False,
) -> Pairs:
    """The edges, and each node's K_v = clip(⌈log deg⌉, k_min, k_max) nearest of its type and graph.

    Args:
        x: [N, features].
        edge_index: [2, E], or edges in another form.
        batch, node_type: [N].
        edge_type: [E].
        edge_attr: [E, edge features].
    """
    refuse_tracing("knn_pairs")
    check = Checks("knn_pairs")
    check.floats("x", x, ["N", "features"])
    if edge_type is None and isinstance(edge_index, Edges):
        edge_type = edge_index.edge_type
    edge_index = check_graph(check, len(x), edge_index, batch)
    edge_index, num_edges = edge_index.long(), edge_index.size(1)
    node_type = _ids(check, "node_type", node_type, len(x), edge_index)
    edge_type = _ids(check, "edge_type", edge_type, num_edges, edge_index)
    if edge_attr is not None:
        check.floats("edge_attr", edge_attr, [num_edges, "features"])
    group = node_type
    if batch is not None:
        group = batch.long() * check.in_range("node_type", node_type) + node_type
    k = adaptive_k(edge_index, len(x), k_min, k_max)
    nearest = knn_graph(x.detach(), k, group, cosine=cosine)
    return join_pairs(edge_index, nearest, node_type, edge_type, edge_attr)


def adaptive_k(edge_index: Tensor, num_nodes: int, k_min: int, k_max: int) -> Tensor:
    """int64 [N]: clip(⌈log in-degree⌉, k_min, k_max)."""
    check = Checks("knn_pairs")
    check.integer("k_max", k_max, lowest=check.integer("k_min", k_min))
    degree = edge_index[1].bincount(minlength=num_nodes)
    return degree.clamp(min=1).float().log().ceil().long().clamp(k_min, k_max)


def join_pairs(
    edge_index: Tensor,
    nearest: Tensor,
    node_type: Tensor,
    edge_type: Tensor,
    edge_attr: Tensor | None,
) -> Pairs:
    """The union of the edges, of `nearest` [2, K] and of the mirrors of both.

    A pair takes the smallest relation and the mean features of its edges, or if it has none,
    those of its mirror's edges.
    """
    num_nodes, num_edges = len(node_type), edge_index.size(1)
    source, target = torch.cat([edge_index, edge_index.flip(0), nearest, nearest.flip(0)], 1)
    keys, pair = (target * num_nodes + source).unique(return_inverse=True)
    of_edge = pair[: 2 * num_edges]
    proposed = pair[2 * num_edges :].view(2, nearest.size(1))

    has_edge = torch.zeros_like(keys, dtype=torch.bool).index_fill_(0, of_edge[:num_edges], True)
    used = ~has_edge[of_edge]
    used[:num_edges] = True
    of_edge, edges = of_edge[used], used.nonzero()[:, 0] % max(num_edges, 1)
    relation = torch.full_like(keys, KNN_RELATION)
    relation.scatter_reduce_(0, of_edge, edge_type[edges] + 1, "amin", include_self=False)
    if edge_attr is not None:
        share = shares(edge_attr.new_ones(len(edges)), of_edge, len(keys))
        edge_attr = segment_sum(edge_attr[edges] * share[:, None], of_edge, len(keys))

    counts = (keys // num_nodes).bincount(minlength=num_nodes)
    ones = torch.ones(1, device=keys.device).expand(len(keys))
    return Pairs(
        SparseRows(counts, keys % num_nodes, ones, num_nodes),
        SparseRows(counts, relation, ones, int(relation.max()) + 1 if len(keys) else 1),
        proposed[:, relation[proposed[0]] == KNN_RELATION],
        node_type,
        edge_attr,
        int(node_type.max()) + 1 if num_nodes else 0,
    )


def check_graph(check: Checks, num_nodes: int, graph: Any, batch: Tensor | None) -> Tensor:
    """Gives edges of any form as an `edge_index`."""
    if isinstance(graph, Edges):
        edges = as_edges(check, graph, num_nodes, num_nodes)
        edge_index = edges._derive("edge_index", lambda: edges.edge_index)
    else:
        check.indices("edge_index", edge_index := as_edge_index(graph)[0], [2, "E"])
        check.in_range("edge_index", edge_index, num_nodes)
    if batch is None:
        return edge_index
    check.indices("batch", batch, [num_nodes])
    check.in_range("batch", batch)
    source, target = (batch.index_select(0, end) for end in edge_index)
    if not torch.equal(source, target):
        edge = edge_index[:, source != target][:, 0].tolist()
        raise ValueError(check.message("edge_index", "to stay within each graph of batch", edge))
    return edge_index


def _ids(check: Checks, name: str, ids: Tensor | None, count: int, like: Tensor) -> Tensor:
    if ids is None:
        return like.new_zeros(count)
    check.indices(name, ids, [count])
    check.in_range(name, ids)
    return ids.long()
