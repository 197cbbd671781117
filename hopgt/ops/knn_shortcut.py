"""The usual CPU search in one or two native calls, which plan it and check the values.

The general way takes a dozen torch calls: several times a tiny search, and a second pass over the
points. This one raises nothing. It declines, and the general way then says what is wrong.
"""

from typing import Any

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import FLOAT_DTYPES
from hopgt.memory import memory_limit
from hopgt.ops.backend import is_plain, searches_in_cpp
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
    """Takes contiguous features of one dtype, one `k`, and sorted batches or none."""
    dtype = x.dtype if type(x) is Tensor else None
    if dtype not in FLOAT_DTYPES or not (is_plain(x, dtype, 2) and searches_in_cpp(x)):
        return None
    if cosine and dtype is torch.float64:  # Its rows must be rescaled.
        return None
    if type(k) is not int or not 0 < k <= MOST_ROWS:
        return None
    points, width = x.shape
    if y is x:
        queries = points
    elif is_plain(y, dtype, 2) and (shape := y.shape)[1] == width:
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
    y = None if y is x and batch_y is batch_x else y
    if dtype is not torch.float32 and dtype is not torch.float64:
        x, y = x.float(), None if y is None else y.float()
    distances = torch.empty(count, dtype=x.dtype, device=_CPU) if return_distance else None
    threads = torch.get_num_threads()
    if not _native.cpu.knn_sorted(
        x, y, batch_x, batch_y, k, bool(cosine), skip_self, flip, edges, distances, threads
    ):
        return None
    return edges if distances is None else (edges, distances)


def _is_batch(batch: Any, rows: int) -> bool:
    return is_plain(batch, torch.int64, 1) and batch.shape[0] == rows
