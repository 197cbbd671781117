"""Checks the arguments of a neighbour search, and lays them out as `Problem` in csrc/knn.h."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import FLOAT_DTYPES, Checks, accumulation_dtype
from hopgt.reference.knn import inverse_power_of_two, rescale_rows

_FLOWS = ("source_to_target", "target_to_source")
_DENSEST_SPARSE = 0.1  # Sparse tensors with a larger share of entries are searched as dense ones.


class Plan(NamedTuple):
    segments: Tensor
    counts: Tensor
    starts: Tensor
    x_ids: Tensor | None
    y_ids: Tensor | None
    edges: int
    most: int  # The largest count.


class Features(NamedTuple):
    values: Tensor
    row_starts: Tensor | None = None
    columns: Tensor | None = None


class FeaturePair(NamedTuple):
    x: Features
    y: Features
    width: int


def check_features(check: Checks, name: str, rows: Any, width: int | str) -> Tensor:
    is_sparse = isinstance(rows, Tensor) and rows.layout != torch.strided
    stand_in = torch.empty((), dtype=rows.dtype, device=rows.device) if is_sparse else None
    if isinstance(rows, Tensor) and rows.dim() == 1:  # As in PyG, these are points on a line.
        rows = rows.unsqueeze(1)
    check.tensor(
        name, rows if stand_in is None else stand_in.expand(rows.shape), ["N", width], FLOAT_DTYPES
    )
    return rows.detach()


def check_sides(check: Checks, x: Any, y: Any, batch_x: Any, batch_y: Any) -> Any:
    """Gives x, batch_x, y and batch_y. The last two are None where they are the first two."""
    points = check_features(check, "x", x, "D")
    queries = points if y is x else check_features(check, "y", y, points.shape[1])
    for side, batch, rows in ("x", batch_x, points), ("y", batch_y, queries):
        if batch is not None:
            check.indices(batch_name(check, side), batch, [rows.shape[0]])
    is_self = y is x and batch_y is batch_x
    return points, batch_x, None if is_self else queries, None if is_self else batch_y


def batch_name(check: Checks, side: str) -> str:
    return f"batch_{side}" if check.operator_name in ("knn", "radius") else "batch"


def is_flipped(check: Checks, flow: str) -> bool:
    """Whether a graph's edges are (neighbour, centre)."""
    if flow not in _FLOWS:
        raise ValueError(check.message("flow", f"to be one of {_FLOWS}", repr(flow)))
    return flow == "source_to_target"


def coalesced(check: Checks, name: str, rows: Tensor) -> Tensor:
    """Dense, or coalesced COO."""
    check.integer(f"the number of rows of {name}", len(rows), highest=_native.cpu.KNN_MOST_ROWS)
    if rows.layout == torch.strided:
        return rows
    rows = rows.to_sparse_coo()
    for indices, size in zip(rows._indices(), rows.shape, strict=False):
        check.in_range(f"the indices of {name}", indices, size)
    return rows.coalesce() if rows.dense_dim() == 0 else rows.to_dense()


def magnitude(check: Checks, name: str, rows: Tensor) -> float:
    values = rows.values() if rows.is_sparse else rows
    lowest, highest = map(float, torch.aminmax(values)) if values.numel() else (0.0, 0.0)
    for bound in (lowest, highest):
        if not math.isfinite(bound):
            raise ValueError(check.message(name, "to be finite", bound))
    return max(-lowest, highest)


class Graphs(NamedTuple):
    """The graphs of a batch that have rows, in ascending order."""

    numbers: Tensor
    sizes: Tensor
    of_row: Tensor  # The place in those two of each sorted row.
    ids: Tensor | None  # The rows in sorted order, or None if they are sorted.

    @classmethod
    def of(cls, batch: Tensor | None, rows: int, device: torch.device) -> "Graphs":
        batch = torch.zeros(rows, dtype=torch.int64, device=device) if batch is None else batch
        numbers, of_row, sizes = batch.unique_consecutive(return_inverse=True, return_counts=True)
        if (numbers[1:] > numbers[:-1]).all():
            return cls(numbers.long(), sizes, of_row, None)
        batch, ids = batch.sort(stable=True)
        return cls.of(batch, rows, device)._replace(ids=ids)


def checked_graphs(
    check: Checks, side: str, batch: Tensor | None, rows: Tensor, batch_size: int | None
) -> Graphs:
    if batch is None:
        return Graphs.of(None, len(rows), rows.device)
    name = batch_name(check, side)
    check.indices(name, batch, [len(rows)])  # A traced program has not checked this.
    graphs = Graphs.of(batch, len(rows), rows.device)
    check.in_range(name, graphs.numbers, batch_size)
    return graphs


def plan_one_graph(
    points: int, queries: int, k: int, skip_self: bool, device: torch.device
) -> Plan:
    count = max(0, min(k, points - skip_self))
    segments = torch.tensor([[0, points, 0, queries]], device=device)
    counts = torch.full((queries,), count, device=device)
    starts = torch.arange(0, queries * count, count, device=device) if count else counts
    return Plan(segments, counts, starts, None, None, queries * count, count)


def plan_search(x: Graphs, y: Graphs, k: int | Tensor, skip_self: bool) -> Plan:
    """Gives each query its graph's points, and its place in the result."""
    y_end = y.sizes.cumsum(0)
    y_begin = y_end - y.sizes
    x_begin, x_end = y_begin, y_end
    if x is not y:
        bounds = prefix_sums(x.sizes)
        x_begin, x_end = (
            bounds[torch.searchsorted(x.numbers, y.numbers, right=end)] for end in (False, True)
        )
    segments = torch.stack([x_begin, x_end, y_begin, y_end], dim=1)
    available = x_end - x_begin - int(skip_self)
    if isinstance(k, int):
        counts = available.clamp_(max=k).take(y.of_row)
    else:
        counts = available.take(y.of_row).clamp_(max=k if y.ids is None else k[y.ids])
    unsorted = counts if y.ids is None else torch.empty_like(counts).index_copy_(0, y.ids, counts)
    sums = prefix_sums(unsorted)
    starts = sums[:-1] if y.ids is None else sums[y.ids]
    most = int(counts.max()) if len(counts) else 0
    return Plan(segments, counts, starts, x.ids, y.ids, int(sums[-1]), most)


def prefix_sums(counts: Tensor) -> Tensor:
    sums = counts.new_zeros(len(counts) + 1)
    torch.cumsum(counts, 0, out=sums[1:])
    return sums


def kernel_features(
    sides: Sequence[tuple[Tensor, Tensor | None]], cosine: bool, keep_half: bool = False
) -> FeaturePair:
    """The points and the queries in one dtype and one layout, with their rows sorted by graph.

    Each side comes with the order of its rows, and a self-search has only one. With `keep_half`, a
    half type may stand in for float32.
    """
    x, y = sides[0][0], sides[-1][0]
    dtype = accumulation_dtype(torch.promote_types(x.dtype, y.dtype))
    rescale = cosine and dtype == torch.float64
    width = x.shape[1]
    if not (x.is_sparse or y.is_sparse):
        as_given = keep_half and dtype == torch.float32
        features = [
            _dense(rows if as_given else rows.to(dtype), ids, rescale) for rows, ids in sides
        ]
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
