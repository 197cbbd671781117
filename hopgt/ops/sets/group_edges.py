"""Sorts edges by destination, which is how the partition and edge attention read a graph."""

from typing import NamedTuple

import torch
from torch import Tensor

from hopgt import _native


class InEdges(NamedTuple):
    starts: Tensor  # int64 [rows + 1]
    sources: Tensor  # int32 [E], in the given order within a row
    edge_ids: Tensor | None  # int64 [E]: each one's column in `edge_index`


def group_edges(edge_index: Tensor, num_rows: int, with_ids: bool) -> InEdges:
    """`edge_index` must be checked already."""
    edge_index = edge_index.long()
    if edge_index.device.type != "cpu":
        destinations, edge_ids = edge_index[1].int().sort(stable=True)
        rows = torch.arange(num_rows + 1, dtype=torch.int32, device=edge_index.device)
        sources = edge_index[0].int()[edge_ids]
        return InEdges(torch.searchsorted(destinations, rows), sources, edge_ids)
    num_edges = edge_index.size(1)
    grouped = InEdges(
        edge_index.new_empty(num_rows + 1),
        edge_index.new_empty(num_edges, dtype=torch.int32),
        edge_index.new_empty(num_edges) if with_ids else None,
    )
    _native.cpu.group_edges(edge_index, grouped, torch.get_num_threads())
    return grouped
