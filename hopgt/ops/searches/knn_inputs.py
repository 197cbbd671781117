"""Checks the arguments of a neighbour search, and lays them out as `Problem` in csrc/knn.h."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import FLOAT_DTYPES, Checks, accumulation_dtype
from hopgt.reference.knn import inverse_power_of_two, rescale_rows

_DENSEST_SPARSE = 0.1  # Sparse tensors with a larger share of entries are searched as dense ones.


class Points(NamedTuple):
    rows: Tensor  # Dense, or coalesced COO.
    magnitude: float


class Plan(NamedTuple):
    segments: Tensor
    counts: Tensor
    starts: Tensor
    x_ids: Tensor | None
    y_ids: Tensor | None
    edges: int


class Features(NamedTuple):
    values: Tensor
    row_starts: Tensor | None = None
    columns: Tensor | None = None


class FeaturePair(NamedTuple):
    x: Features
    y: Features
    width: int


def check_features(check: Checks, name: str, rows: Any, width: int | str) -> Points:
    is_sparse = isinstance(rows, Tensor) and rows.layout != torch.strided
    stand_in = torch.empty((), dtype=rows.dtype, device=rows.device) if is_sparse else None
    if isinstance(rows, Tensor) and rows.dim() == 1:  # As in PyG, these are points on a line.
        rows = rows.unsqueeze(1)
    check.tensor(
        name, rows if stand_in is None else stand_in.expand(rows.shape), ["N", width], FLOAT_DTYPES
    )
    check.integer(f"the number of rows of {name}", len(rows), highest=_native.cpu.KNN_MOST_ROWS)
    values = rows = rows.detach()
    if is_sparse:
        rows = rows.to_sparse_coo()
        for indices, size in zip(rows._indices(), rows.shape, strict=False):
            check.in_range(f"the indices of {name}", indices, size)
        rows = rows.coalesce() if rows.dense_dim() == 0 else rows.to_dense()
        values = rows.values() if rows.is_sparse else rows
    lowest, highest = map(float, torch.aminmax(values)) if values.numel() else (0.0, 0.0)
    for bound in (lowest, highest):
        if not math.isfinite(bound):
            raise ValueError(check.message(name, "to be finite", bound))
    return Points(rows, max(-lowest, highest))


def check_batch(check: Checks, name: str, batch: Any, rows: int, batch_size: Any) -> None:
    limit = None if batch_size is None else check.integer("batch_size", batch_size)
    if batch is not None:
        check.indices(name, batch, [rows])
        check.in_range(name, batch, limit)


def plan_search(
    points: int,
    queries: int,
    k: int | Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    skip_self: bool,
    device: torch.device,
) -> Plan:
    """Sorts the rows by graph, and gives each query its place in the result."""
    if batch_x is None and batch_y is None and isinstance(k, int):
        count = max(0, min(k, points - skip_self))
        segments = torch.tensor([[0, points, 0, queries]], device=device)
        counts = torch.full((queries,), count, device=device)
        starts = torch.arange(0, queries * count, count or 1, device=device)
        return Plan(segments, counts, starts, None, None, queries * count)

    sorted_x, x_ids = _sort_batch(batch_x, points, device)
    is_shared = batch_y is batch_x and points == queries
    sorted_y, y_ids = (sorted_x, x_ids) if is_shared else _sort_batch(batch_y, queries, device)
    graphs, graph_of_query, sizes = sorted_y.unique_consecutive(
        return_inverse=True, return_counts=True
    )
    x_begin, x_end = (torch.searchsorted(sorted_x, graphs, right=end) for end in (False, True))
    y_end = sizes.cumsum(0)
    segments = torch.stack([x_begin, x_end, y_end - sizes, y_end], dim=1)
    available = (x_end - x_begin - int(skip_self)).index_select(0, graph_of_query)
    if y_ids is None:
        counts = available.clamp_(max=k)
        starts = counts.cumsum(0) - counts
    else:
        counts = available.clamp_(max=k if isinstance(k, int) else k[y_ids])
        unsorted = torch.empty_like(counts).index_copy_(0, y_ids, counts)
        starts = unsorted.cumsum(0)[y_ids] - counts
    return Plan(segments, counts, starts, x_ids, y_ids, int(counts.sum()))


def _sort_batch(
    batch: Tensor | None, rows: int, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    if batch is None:
        return torch.zeros(rows, dtype=torch.int64, device=device), None
    batch = batch.long().contiguous()
    if not (batch[1:] < batch[:-1]).any():
        return batch, None
    return batch.sort(stable=True)


def kernel_features(x: Tensor, y: Tensor, plan: Plan, is_self: bool, cosine: bool) -> FeaturePair:
    """Both matrices in one dtype and one layout, with their rows sorted by graph."""
    dtype = accumulation_dtype(torch.promote_types(x.dtype, y.dtype))
    rescale = cosine and dtype == torch.float64
    sides = [(x, plan.x_ids)] if is_self else [(x, plan.x_ids), (y, plan.y_ids)]
    width = x.shape[1]
    if not (x.is_sparse or y.is_sparse):
        features = [_dense(rows.to(dtype), ids, rescale) for rows, ids in sides]
        return FeaturePair(features[0], features[-1], width)

    matrices = [rows.to(dtype).to_sparse() for rows, _ in sides]
    # Columns that are all zero add nothing to any sum, and hashed features have billions of them.
    used, columns = torch.cat([rows.indices()[1] for rows in matrices]).unique(return_inverse=True)
    width = len(used)
    is_dense = len(columns) > _DENSEST_SPARSE * width * sum(len(rows) for rows in matrices)
    features = []
    for matrix, column, (_, ids) in zip(
        matrices, columns.split([rows._nnz() for rows in matrices]), sides, strict=True
    ):
        row, values = matrix.indices()[0], matrix.values()
        if is_dense:
            rows = values.new_zeros(len(matrix), width).index_put_((row, column), values)
            features.append(_dense(rows, ids, rescale))
        else:
            features.append(_sparse(len(matrix), row, column, values, ids, rescale))
    return FeaturePair(features[0], features[-1], width)


def _dense(rows: Tensor, ids: Tensor | None, rescale: bool) -> Features:
    rows = rows if ids is None else rows.index_select(0, ids)
    rows = rescale_rows(rows) if rescale else rows
    return Features(rows if rows.stride(1) == 1 else rows.contiguous())


def _sparse(
    size: int, row: Tensor, column: Tensor, values: Tensor, ids: Tensor | None, rescale: bool
) -> Features:
    if ids is not None:
        row, order = ids.argsort()[row].sort(stable=True)
        column, values = column[order], values[order]
    if rescale:
        largest = values.new_zeros(size).scatter_reduce_(0, row, values.abs(), "amax")
        values = values * inverse_power_of_two(largest)[row]
    row_starts = torch.searchsorted(row.contiguous(), torch.arange(size + 1, device=row.device))
    return Features(values, row_starts, column)
