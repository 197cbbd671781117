"""Finds the nodes and edges that a batch needs, so that nothing else is computed."""

from typing import NamedTuple

import torch
from torch import Tensor

from hopgt import sets
from hopgt.edges import Edges
from hopgt.hops import Hops
from hopgt.models.graph import Graph
from hopgt.ops import prepare_edges


class Block(NamedTuple):
    """The edges of one message-passing layer, from its input rows to its output rows."""

    edges: Edges  # With their types, unless they have `edge_inputs`.
    own_row: Tensor | None  # Each output's row in the input; None if the rows are the same.
    edge_inputs: Tensor | None = None


def receptive_field(graph: Graph, nodes: Tensor, layers: int) -> tuple[Tensor, list[Block]]:
    """The input nodes and the blocks, first to last, that give `nodes` (distinct, ascending)."""
    counts, starts, sources, edge_ids = graph.in_edges
    assert edge_ids is not None
    blocks: list[Block] = []
    for _ in range(layers):
        if blocks and blocks[0].own_row is None:
            blocks.insert(0, blocks[0])
            continue
        degrees = counts[nodes, 0]
        edges = sets.ranges(starts[nodes, 0], degrees)
        neighbors = sources.index_select(0, edges)
        inputs, row = _union(graph.num_nodes, nodes, neighbors)
        edge_index = torch.stack([row.index_select(0, neighbors), torch.repeat_interleave(degrees)])
        ids, size = edge_ids.index_select(0, edges), (len(inputs), len(nodes))
        own_row = None if len(inputs) == len(nodes) else row[nodes]
        if graph.edge_inputs is None:
            edge_type = graph.edge_type.index_select(0, ids)
            blocks.insert(0, Block(prepare_edges(edge_index, size, edge_type=edge_type), own_row))
        else:
            blocks.insert(
                0, Block(prepare_edges(edge_index, size), own_row, graph.edge_inputs[ids])
            )
        nodes = inputs
    return nodes, blocks


def compact(hops: Hops) -> tuple[Tensor, Hops]:
    """The nodes in the sets, and the same sets over those nodes alone.

    If a set is a bitmap it alone holds over 1/32 of the graph, and all nodes are kept.
    """
    counts, _, members, bitmaps = hops._sets
    if len(bitmaps):
        return torch.arange(hops.num_nodes, device=hops.device), hops
    nodes, row = _union(hops.num_nodes, members)
    stored = sets.pack(counts, row.index_select(0, members), len(nodes))
    node_type = None if hops.node_type is None else hops.node_type[nodes]
    return nodes, Hops._of(stored, row[hops.targets], len(nodes), node_type, hops.edge_type)


def _union(num_nodes: int, *lists: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct nodes of the lists, ascending, and each node's position among them."""
    present = torch.zeros(num_nodes, dtype=torch.bool, device=lists[0].device)
    for nodes in lists:
        present.index_fill_(0, nodes.long(), True)
    return present.nonzero()[:, 0], present.cumsum(0).sub_(1)
