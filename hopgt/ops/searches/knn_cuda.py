"""Launches the CUDA kernels of KNN: a tree in few dimensions, and otherwise a float16 filter."""

import struct

import torch
from torch import Tensor

from hopgt.ops import gpu
from hopgt.ops.searches.knn_inputs import FeaturePair, Plan

_WORKSPACE_BYTES = 2**29  # For the shortlists. At k = 16, one launch takes 260,000 queries.
_TILE_QUERIES, _TILE_POINTS = 128, 64
_BLOCKS_PER_MULTIPROCESSOR = 3  # What the filter's registers allow.
_SMALLEST_PART = 1024  # Points. Below that, a further shortlist costs more than its block gains.
_MOST_PARTS = 256  # One warp joins a query's lists.
_WIDEST_IN_TREE, _MOST_IN_TREE, _FAN_OUT = 8, 256, 32

Problem = tuple[object, ...]


def plan(
    features: FeaturePair,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    k: int | Tensor,
    batch_size: int | None,
    skip_self: bool,
) -> tuple[Plan | None, float]:
    """The plan and the largest absolute feature. The plan is None for an unsorted or bad batch."""
    x, y = features.x.values, features.y.values
    each_k, one_k = (k, 0) if isinstance(k, Tensor) else (None, k)
    sized = (batch_x, x), (batch_y, y), (each_k, y)
    if any(values is not None and values.shape != rows.shape[:1] for values, rows in sized):
        return None, float("nan")  # A traced program has not checked this.
    limit = len(y) if batch_size is None else min(len(y), batch_size)
    segments, counts = (x.new_empty(shape, dtype=torch.int64) for shape in ((limit, 4), (len(y),)))
    sums = counts.new_zeros(len(y) + 5)  # The prefix sums, and then the kernel's summary.
    request = x, y, batch_x, batch_y, each_k, one_k, limit, skip_self
    gpu.launch("knn_plan", x.device, request, segments, counts, sums[-4:])
    torch.cumsum(counts, 0, out=sums[1:-4])
    edges, graphs, most, bits, is_void = sums[-5:].tolist()
    found = Plan(segments[:graphs], counts, sums[:-5], None, None, edges, most)
    return None if is_void else found, struct.unpack("d", struct.pack("q", bits))[0]


def search(
    problem: Problem, features: FeaturePair, plan: Plan, cosine: bool, is_self: bool
) -> None:
    x, width = features.x.values, features.width
    is_narrow = 0 < width <= _WIDEST_IN_TREE and not cosine and plan.most <= _MOST_IN_TREE
    # As on the CPU: with this many points a tree prunes well, and this many queries repay the sort.
    if is_narrow and len(x) >= len(plan.segments) * (256 << width) and len(plan.counts) >= 512:
        _search_tree(problem, x)
    else:
        _search_filtered(problem, features, plan, cosine, is_self)


def _search_tree(problem: Problem, x: Tensor) -> None:
    size, width = x.shape
    keys = x.new_empty(size, dtype=torch.int64)
    gpu.launch("knn_curve", x.device, problem, keys)
    boxes = size // (_FAN_OUT - 1) + 8  # Each level rounds its number up.
    tree = (
        keys.sort(stable=True).indices,
        x.new_empty(width, size, dtype=torch.float64),
        x.new_empty(width, boxes, 2, dtype=torch.float64),
        x.new_empty(boxes, dtype=torch.int32),
    )
    gpu.launch("knn_tree", x.device, problem, tree)


def _search_filtered(
    problem: Problem, features: FeaturePair, plan: Plan, cosine: bool, is_self: bool
) -> None:
    x, y = features.x.values, features.y.values
    graphs = len(plan.segments)
    rounded_x = _rounded_rows(x, cosine)
    rounded_y = rounded_x if is_self else _rounded_rows(y, cosine)
    centres = x.new_empty(graphs, features.width, dtype=torch.float64)
    gpu.launch("knn_round", x.device, problem, centres, rounded_x, rounded_y)

    capacity = min(2 * plan.most + 32, len(x)) + _TILE_POINTS
    chunk = min(len(y), max(1, _WORKSPACE_BYTES // (16 * capacity)))
    # When the queries are too few to occupy the GPU, blocks also share out the points.
    blocks = _BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors(x.device)
    parts = min(
        blocks // -(-chunk // _TILE_QUERIES),
        len(x) // graphs // max(_SMALLEST_PART, 4 * capacity),
        _WORKSPACE_BYTES // (16 * capacity * chunk),
        _MOST_PARTS,
    )
    lists = x.new_empty(chunk, max(parts, 1), capacity, 2, dtype=torch.int64)
    sizes = x.new_empty(lists.shape[:2], dtype=torch.int32)
    for first in range(0, len(y), chunk):
        workspace = lists[: len(y) - first], sizes
        gpu.launch("knn_filter", x.device, problem, rounded_x, rounded_y, first, *workspace)


def _rounded_rows(rows: Tensor, cosine: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    size, width = rows.shape
    return (
        rows.new_empty(-(-width // 32), size, 32, dtype=torch.float16),
        rows.new_empty(size, 2, dtype=torch.float32),
        rows.new_empty(size, dtype=torch.float64) if cosine else None,
    )
