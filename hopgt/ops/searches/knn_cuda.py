"""The CUDA neighbour search: round the rows, then filter and settle the queries in chunks."""

import torch
from torch import Tensor

from hopgt.ops import gpu
from hopgt.ops.searches.knn_inputs import FeaturePair, Plan

_WORKSPACE_BYTES = 2**29  # For the shortlists. At k = 16, one launch takes 350,000 queries.
_TILE_QUERIES = 16
_WARPS_PER_MULTIPROCESSOR = 12  # What the filter's registers allow.
_SMALLEST_PART = 1024  # Points. Below that, a further shortlist costs more than its warp gains.
_MOST_PARTS = 256  # One warp joins a query's lists.


def search(
    problem: tuple[object, ...], features: FeaturePair, plan: Plan, cosine: bool, is_self: bool
) -> None:
    x, y = features.x.values, features.y.values
    graphs = len(plan.segments)
    rounded_x = _rounded_rows(x, cosine)
    rounded_y = rounded_x if is_self else _rounded_rows(y, cosine)
    centres = x.new_empty(graphs, features.width, dtype=torch.float64)
    gpu.launch("knn_round", x.device, problem, centres, rounded_x, rounded_y)

    capacity = min(2 * int(plan.counts.max()) + 32, len(x)) + 32
    chunk = min(len(y), max(1, _WORKSPACE_BYTES // (16 * capacity)))
    # When the queries are too few to occupy the GPU, warps also share out the points.
    warps = _WARPS_PER_MULTIPROCESSOR * gpu.multiprocessors(x.device)
    parts = min(
        warps * _TILE_QUERIES // chunk,
        len(x) // graphs // max(_SMALLEST_PART, 4 * capacity),
        _WORKSPACE_BYTES // (16 * capacity * chunk),
        _MOST_PARTS,
    )
    lists = x.new_empty(chunk, max(parts, 1), capacity, 2, dtype=torch.int64)
    sizes = x.new_empty(lists.shape[:2], dtype=torch.int32)
    for first in range(0, len(y), chunk):
        workspace = lists[: len(y) - first], sizes
        gpu.launch("knn_search", x.device, problem, rounded_x, rounded_y, first, *workspace)


def _rounded_rows(rows: Tensor, cosine: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    size, width = rows.shape
    return (
        rows.new_empty(-(-width // 32), size, 64, dtype=torch.uint8),
        rows.new_empty(size, 2, dtype=torch.float32),
        rows.new_empty(size, dtype=torch.float64) if cosine else None,
    )
