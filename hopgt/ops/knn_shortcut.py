"""The usual CPU search in one or two native calls, which plan it and check the values.

The general way takes a dozen torch calls: several times a tiny search, and a second pass over the
points. This one raises nothing. It declines, and the general way then says what is wrong.
"""

from typing import Any

import torch
from torch import Tensor

from hopgt import _native
from hopgt.memory import memory_limit
from hopgt.ops.backend import searches_in_cpp
from hopgt.ops.knn_inputs import MOST_ROWS

_CPU = torch.device("cpu")


def shortcut(
    x: Any,
    y: Any,
    k: Any,
    batch_x: Any,
    batch_y: Any,
    cosine: bool,
    skip_self: bool,
    flip: bool,
    return_distance: bool,
) -> Tensor | tuple[Tensor, Tensor] | None:
    """Takes contiguous float32 features, one `k`, and sorted batches or none."""
    if not (_is_plain(x, torch.float32, 2) and searches_in_cpp(x)):
        return None
    if type(k) is not int or not 0 < k <= MOST_ROWS:
        return None
    points, width = x.shape
    if y is x:
        queries = points
    elif _is_plain(y, torch.float32, 2) and (shape := y.shape)[1] == width:
        queries = shape[0]
    else:
        return None
    if not width or points > MOST_ROWS or queries > MOST_ROWS:
        return None
    if batch_x is None and batch_y is None:
        count = queries * min(k, points - skip_self)
    elif _is_batch(batch_x, points) and _is_batch(batch_y, queries):
        count = _native.cpu.knn_count_edges(batch_x, batch_y, k, skip_self)
    else:
        return None
    if count <= 0 or (count > 2**12 and 16 * count > memory_limit(_CPU)):
        return None
    edges = torch.empty(2, count, dtype=torch.int64, device=_CPU)
    distances = torch.empty(count, dtype=torch.float32, device=_CPU) if return_distance else None
    y = None if y is x and batch_y is batch_x else y
    threads = torch.get_num_threads()
    if not _native.cpu.knn_sorted(
        x, y, batch_x, batch_y, k, bool(cosine), skip_self, flip, edges, distances, threads
    ):
        return None
    return edges if distances is None else (edges, distances)


def _is_plain(value: Any, dtype: torch.dtype, rank: int) -> bool:
    return (
        type(value) is Tensor
        and value.dtype is dtype
        and value.is_cpu
        and value.layout is torch.strided
        and value.ndim == rank
        and value.is_contiguous()
    )


def _is_batch(batch: Any, rows: int) -> bool:
    return _is_plain(batch, torch.int64, 1) and batch.shape[0] == rows
