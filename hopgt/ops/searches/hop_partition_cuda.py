"""Launches the CUDA kernels of the hop partition.

A target that reaches few nodes is searched alone, in shared memory: by a warp, or else by a block.
The others are searched 32 at a time, with a bit for each. Counting finds each target's route, and
synchronises once per route that it tries. Filling reuses those routes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import sets
from hopgt.memory import memory_limit
from hopgt.ops import gpu

WARP_CAPACITY = 512  # Nodes. At 12 bytes each, about 30 warps fit on a multiprocessor.
BLOCK_CAPACITY = 4096
WORKSPACE_SHARE = 1 / 16  # Of the device's memory.
ROWS_PER_LAUNCH = 8 * 32  # For each block. Ctrl-C takes effect between launches.


class InEdges(NamedTuple):
    starts: Tensor  # int64 [rows + 1]
    sources: Tensor  # int32 [E]
    edge_ids: Tensor | None  # int64 [E]: each one's column in `edge_index`


class CudaSearch:
    """A graph prepared for the CUDA search. Each set keeps its `keep` lowest-hashing members."""

    def __init__(
        self,
        edge_index: Tensor,
        edge_type: Tensor | None,
        num_nodes: int,
        num_hops: int,
        keep: int,
        seed: int,
    ) -> None:
        self.device = edge_index.device
        self.graph = _in_edges(edge_index.long(), num_nodes, with_ids=edge_type is not None)
        self.edge_type = None if edge_type is None else edge_type.long()
        self.num_nodes, self.num_hops, self.keep, self.seed = num_nodes, num_hops, keep, seed
        # Where a block's capacity is a good part of the graph, targets share most of their nodes.
        is_large = num_nodes > 16 * BLOCK_CAPACITY
        self.capacities = [WARP_CAPACITY, BLOCK_CAPACITY] if is_large else [WARP_CAPACITY]

    def count(self, targets: Tensor) -> sets.Layout:
        counts = targets.new_zeros(len(targets), self.num_hops + 1)
        search = self.graph, targets, self.keep, self.seed, (counts, None, None, None)
        rows = torch.arange(len(targets), device=self.device)
        self.alone: list[tuple[Tensor, int, Tensor]] = []
        for capacity in self.capacities:
            too_large = torch.zeros_like(rows, dtype=torch.bool)
            gpu.launch("search_each", self.device, search, rows, capacity, too_large)
            tried, rows = rows, rows[too_large]
            if len(rows) < len(tried):
                self.alone.append((tried, capacity, too_large))
            if not len(rows):
                break
        self.together = rows
        self._search_together(search)
        return sets.Layout.of(counts, self.num_nodes)

    def fill(self, targets: Tensor, stored: sets.Sets, relations: Tensor | None) -> None:
        """`targets` are those that were counted last."""
        stored.bitmaps.zero_()
        search = self.graph, targets, self.keep, self.seed, stored
        for stage in self.alone:
            gpu.launch("search_each", self.device, search, *stage)
        self._search_together(search)
        if relations is not None and len(relations):
            relations.fill_(torch.iinfo(torch.int64).max)
            offsets = sets.offsets(stored.counts[:, 1])
            gpu.launch("fill_relations", self.device, search, self.edge_type, offsets, relations)

    def _search_together(self, search: tuple[Any, ...]) -> None:
        if not len(self.together):
            return
        words = gpu.module().workspace_words(self.num_nodes)
        affordable = max(1, int(memory_limit(self.device) * WORKSPACE_SHARE) // (4 * words))
        blocks = min(gpu.multiprocessors(self.device), affordable, len(self.together))
        workspace = torch.empty(blocks, words, dtype=torch.int32, device=self.device)
        for index, rows in enumerate(self.together.split(blocks * ROWS_PER_LAUNCH)):
            if index:
                gpu.wait(self.device)
            gpu.launch("search_together", self.device, search, rows, workspace)


def _in_edges(edge_index: Tensor, num_nodes: int, with_ids: bool) -> InEdges:
    """Grouped by destination without a sort: a search does not mind the order within a row."""
    num_edges = edge_index.size(1)
    graph = InEdges(
        edge_index.new_zeros(num_nodes + 1),
        edge_index.new_empty(num_edges, dtype=torch.int32),
        edge_index.new_empty(num_edges) if with_ids else None,
    )
    gpu.launch("count_in_edges", edge_index.device, edge_index, graph.starts)
    graph.starts.cumsum_(0)
    gpu.launch("place_in_edges", edge_index.device, edge_index, graph)
    return graph
