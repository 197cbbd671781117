"""A constant, mostly-zero matrix, and its product with learned weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hopgt.ops.group_edges import InEdges, group_edges
from hopgt.sets import offsets, ranges


@dataclass(frozen=True, eq=False)
class SparseRows:
    counts: Tensor  # int64 [rows]
    columns: Tensor  # int64 [entries], row by row
    values: Tensor  # [entries]
    width: int

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: Tensor) -> "SparseRows":
        counts = self.counts[rows]
        entries = ranges(self.starts[rows], counts)
        return SparseRows(counts, self.columns[entries], self.values[entries], self.width)

    def to(self, device: torch.device | str) -> "SparseRows":
        moved = (tensor.to(device) for tensor in (self.counts, self.columns, self.values))
        return SparseRows(*moved, width=self.width)  # type: ignore[misc, arg-type]

    def to_coo(self) -> Tensor:
        size = len(self), self.width
        return torch.sparse_coo_tensor(self.indices(), self.values, size, check_invariants=False)

    def indices(self) -> Tensor:
        return torch.stack([torch.repeat_interleave(self.counts), self.columns])

    @cached_property
    def starts(self) -> Tensor:
        return offsets(self.counts)

    @cached_property
    def by_column(self) -> InEdges:
        return group_edges(self.indices(), self.width, with_ids=True)

    def times(self, weight: Tensor, values: Tensor) -> Tensor:
        """X @ weight [width, d], where X has this pattern and these `values`."""
        return _Product.apply(weight, values.to(weight.dtype), self)


class _Product(torch.autograd.Function):
    """Keeps the transposed pattern, which torch's own backward would sort anew in each step."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, values: Tensor, matrix: SparseRows) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(values)
        return _multiply(matrix.starts, matrix.columns, values, weight.detach())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        starts, rows, entries = ctx.matrix.by_column
        values = ctx.saved_tensors[0].index_select(0, entries)
        return _multiply(starts[:-1], rows.long(), values, grad.detach().contiguous()), None, None


def _multiply(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    if not len(values):
        return dense.new_zeros(len(starts), dense.size(1))
    return embedding_bag(columns, dense, starts, mode="sum", per_sample_weights=values)
