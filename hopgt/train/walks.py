"""Random walks over a graph, computed exactly as sparse products."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hopgt.models import Graph
from hopgt.ops.sets.sparse_rows import SparseRows


class Walker:
    """One kind of walk picks an edge at random, the other a relation and then one of its edges."""

    def __init__(self, graph: Graph, steps: int) -> None:
        self.steps = steps
        counts, _, sources, edge_ids = graph.in_edges
        degrees = counts[:, 0]
        node = torch.repeat_interleave(degrees)
        relations = max(len(graph.schema.relations), 1)
        groups, group, sizes = (node * relations + graph.edge_type[edge_ids]).unique(
            return_inverse=True, return_counts=True
        )
        choices = (groups // relations).bincount(minlength=graph.num_nodes)
        self.chances = 1 / degrees[node], 1 / (choices[node] * sizes[group])
        self.edges = SparseRows(degrees, sources.long(), self.chances[0], graph.num_nodes)

    def walks(self, known: Tensor, columns: Tensor, nodes: Tensor) -> Iterator[Tensor]:
        """For each kind and length of walk from `nodes`, the expected `columns` where it ends."""
        for chances in self.chances:
            state = columns.new_zeros(len(self.edges), columns.size(1))
            state[known] = columns
            for _ in range(self.steps):
                state = self.edges.times(state, chances)
                yield state[nodes]
