"""Sorts edges by destination, which is how the partition and edge attention read a graph."""

from typing import NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.ops.registry import Operator, Tensors


class InEdges(NamedTuple):
    starts: Tensor  # int64 [rows + 1]
    sources: Tensor  # int32 [E], in the given order within a row
    edge_ids: Tensor | None  # int64 [E]: each one's column in `edge_index`


def group_edges(edge_index: Tensor, num_rows: int, with_ids: bool) -> InEdges:
    """`edge_index` must be checked already."""
    starts, sources, edge_ids = _operator(_Arguments(edge_index.long(), num_rows, with_ids))
    return InEdges(starts, sources, edge_ids if with_ids else None)


class _Arguments(NamedTuple):
    edge_index: Tensor
    num_rows: int
    with_ids: bool


def _new_outputs(a: _Arguments) -> Tensors:
    new, num_edges = a.edge_index.new_empty, a.edge_index.size(1)
    return new(a.num_rows + 1), new(num_edges, dtype=torch.int32), new(num_edges * a.with_ids)


def _group(a: _Arguments) -> Tensors:
    if not a.edge_index.is_cpu:
        destinations, edge_ids = a.edge_index[1].int().sort(stable=True)
        rows = torch.arange(a.num_rows + 1, dtype=torch.int32, device=a.edge_index.device)
        sources = a.edge_index[0].int()[edge_ids]
        return (
            torch.searchsorted(destinations, rows),
            sources,
            edge_ids if a.with_ids else edge_ids[:0],
        )
    starts, sources, edge_ids = _new_outputs(a)
    grouped = starts, sources, edge_ids if a.with_ids else None
    _native.cpu.group_edges(a.edge_index, grouped, torch.get_num_threads())
    return starts, sources, edge_ids


_operator = Operator("group_edges", _Arguments, outputs=3, kernel=_group, fake=_new_outputs)
