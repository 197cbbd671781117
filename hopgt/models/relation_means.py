"""Σ over relations r of (the mean of a node's neighbours in r) · W[r], as in R-GCN."""

from typing import NamedTuple

import torch
from torch import Tensor

from hopgt.models.graph import Graph
from hopgt.ops.linear import linear
from hopgt.ops.sets.sparse_rows import SparseRows


class RelationMeans(NamedTuple):
    """Each relation is multiplied at the end that has fewer nodes, so before or after its mean.

    With foreign keys that saves most of the work: many flights point to a few airports.
    """

    collect: SparseRows  # [slots, nodes]. A slot is a relation and a node at its smaller end.
    sizes: list[int]  # The slots of each relation.
    spread: SparseRows  # [nodes, slots]

    @classmethod
    def of(cls, graph: Graph, relations: int) -> "RelationMeans":
        (source, destination), relation, nodes = graph.edge_index, graph.edge_type, graph.num_nodes
        senders = (relation * nodes + source).unique()
        receivers, receiver, degrees = (relation * nodes + destination).unique(
            return_inverse=True, return_counts=True
        )
        sending, receiving = (
            (x // nodes).bincount(minlength=relations) for x in (senders, receivers)
        )
        at_source, share = sending < receiving, 1 / degrees[receiver]
        first = at_source[relation]  # For each edge, whether the product comes before the mean.
        keys, slot = (relation * nodes + source.where(first, destination)).unique(
            return_inverse=True
        )
        slots, node, is_source = (
            torch.arange(len(keys)).to(keys),
            keys % nodes,
            at_source[keys // nodes],
        )
        ones = share.new_ones(len(keys))
        collect = _matrix(
            (len(keys), nodes),
            [x[is_source] for x in (slots, node, ones)],
            [x[~first] for x in (slot, source, share)],
        )
        spread = _matrix(
            (nodes, len(keys)),
            [x[first] for x in (destination, slot, share)],
            [x[~is_source] for x in (node, slots, ones)],
        )
        return cls(collect, sending.minimum(receiving).tolist(), spread)

    def add_to(self, z: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        """`x` is [nodes, inputs], and `weights` [relations, inputs, outputs]."""
        parts = self.collect.times(x, self.collect.values).split(self.sizes)
        products = torch.cat([linear(*pair) for pair in zip(parts, weights.mT, strict=True)])
        return self.spread.times(products, self.spread.values, bias=z)


def _matrix(size: tuple[int, int], *entries: list[Tensor]) -> SparseRows:
    """From lists of rows, columns and values."""
    rows, columns, values = map(torch.cat, zip(*entries, strict=True))
    order = rows.argsort(stable=True)
    return SparseRows(rows.bincount(minlength=size[0]), columns[order], values[order], size[1])
