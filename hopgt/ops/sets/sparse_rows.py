"""A mostly-zero matrix of a fixed pattern, and its product with a dense one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hopgt.ops.sets.group_edges import InEdges, group_edges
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
        return torch.stack([self.rows, self.columns])

    @cached_property
    def rows(self) -> Tensor:
        with torch.inference_mode(False):  # A later step may save it for backward.
            return torch.repeat_interleave(self.counts)

    @cached_property
    def starts(self) -> Tensor:
        return offsets(self.counts)

    @cached_property
    def by_column(self) -> InEdges:
        return group_edges(self.indices(), self.width, with_ids=True)

    def transposed(self) -> "SparseRows":
        starts, rows, entries = self.by_column
        return SparseRows(starts.diff(), rows.long(), self.values[entries], len(self))

    def times(self, weight: Tensor, values: Tensor) -> Tensor:
        """X @ weight [width, d], where X has this pattern and these `values`."""
        return _Product.apply(weight, values.to(weight.dtype), self)


class _Product(torch.autograd.Function):
    """Keeps the transposed pattern, which torch's own backward would sort anew in each step."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, values: Tensor, matrix: SparseRows) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(values, weight if ctx.needs_input_grad[1] else None)
        return _multiply(matrix.starts, matrix.columns, values.detach(), weight.detach())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        matrix, (values, weight), grad = ctx.matrix, ctx.saved_tensors, grad.detach().contiguous()
        grad_weight = grad_values = None
        if ctx.needs_input_grad[0]:
            starts, rows, entries = matrix.by_column
            transposed = values.detach().index_select(0, entries)
            grad_weight = _multiply(starts[:-1], rows.long(), transposed, grad)
        if weight is not None and len(values):  # grad[row] · weight[column], for each entry.
            grad_values = torch.ops.aten._embedding_bag_per_sample_weights_backward(
                grad, weight, matrix.columns, matrix.starts, matrix.rows, mode=0
            )
        return grad_weight, grad_values, None


def _multiply(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    if not len(values) or not dense.numel():
        return dense.new_zeros(len(starts), dense.size(1))
    return embedding_bag(columns, dense.contiguous(), starts, mode="sum", per_sample_weights=values)
