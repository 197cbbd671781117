"""The distance between the two ends of each pair, with no tensor of [pairs, width]."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopgt.edges import Edges, Grouping
from hopgt.ops.registry import Differentiable, Tensors
from hopgt.ops.sets.aggregate import aggregate
from hopgt.ops.sets.segments import segment_sum
from hopgt.ops.sets.sparse_rows import SparseRows
from hopgt.sets import offsets

_BLOCK_PAIRS = 2**16


def pair_distance(p: Tensor, pairs: SparseRows) -> Tensor:
    """[P]: ‖p[row] − p[column]‖ for each entry of a symmetric pattern."""
    mirror = pairs.by_column.ids  # Transposing a symmetric pattern only permutes it.
    assert mirror is not None
    return _operator(_Arguments(p, pairs.counts, pairs.rows, pairs.columns, mirror))[0]


class _Arguments(NamedTuple):
    p: Tensor
    counts: Tensor
    rows: Tensor
    columns: Tensor
    mirror: Tensor


def _reference(a: _Arguments) -> Tensors:
    squares = (a.p[a.columns] - a.p[a.rows]).square().sum(1)
    # Every derivative at distance 0 is 0.
    return [squares.masked_fill(squares == 0, 1).sqrt().masked_fill(squares == 0, 0)]


def _forward(a: _Arguments, training: bool) -> Tensors:
    blocks = zip(a.columns.split(_BLOCK_PAIRS), a.rows.split(_BLOCK_PAIRS), strict=True)
    differences = (a.p.index_select(0, u).sub_(a.p.index_select(0, v)) for u, v in blocks)
    distance = torch.cat([torch.linalg.vector_norm(block, dim=1) for block in differences])
    return distance, distance.clone()


def _backward(a: _Arguments, upstream: Tensors, saved: Tensors, needs: Sequence[bool]) -> Tensors:
    (grad,), (distance,), p = upstream, saved, a.p.detach().contiguous()
    pull = ((grad + grad.index_select(0, a.mirror)) / distance).masked_fill_(distance == 0, 0)
    by_row = Grouping(a.counts[:, None], offsets(a.counts)[:, None], a.columns.int(), None)
    edges = Edges((len(p), len(p)), None, 0, True, by_row, None)
    return [
        segment_sum(pull, a.rows, len(p))[:, None] * p - aggregate(p, edges, "sum", weight=pull)
    ]


_operator = Differentiable(
    "pair_distance",
    _Arguments,
    inputs=1,
    saved=1,
    kernel=_forward,
    fake=lambda a, training: [a.p.new_empty(a.rows.shape) for _ in range(2)],
    reference=_reference,
    backward=_backward,
    flops=lambda a: 3 * a.rows.numel() * a.p.shape[1],
)
