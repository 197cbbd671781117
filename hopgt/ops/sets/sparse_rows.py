"""A mostly-zero matrix of a fixed pattern, and its product with a dense one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hopgt.ops.registry import Differentiable, Tensors
from hopgt.ops.sets.group_edges import InEdges, group_edges
from hopgt.private import sampled_product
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

    # A later step may save these three for backward.

    @cached_property
    @torch.inference_mode(False)
    def rows(self) -> Tensor:
        return torch.repeat_interleave(self.counts)

    @cached_property
    @torch.inference_mode(False)
    def starts(self) -> Tensor:
        return offsets(self.counts)

    @cached_property
    @torch.inference_mode(False)
    def by_column(self) -> InEdges:
        return group_edges(self.indices(), self.width, with_ids=True)

    def transposed(self) -> "SparseRows":
        starts, rows, entries = self.by_column
        return SparseRows(starts.diff(), rows.long(), self.values[entries], len(self))

    def times(self, weight: Tensor, values: Tensor) -> Tensor:
        """X @ weight [width, d], where X has this pattern and these `values`."""
        # Kept with the matrix, the transposed pattern is sorted once and not in each backward.
        trains = weight.requires_grad and torch.is_grad_enabled()
        by_column: Any = self.by_column if trains else [None] * 3
        pattern = (
            self.counts,
            self.starts,
            self.columns,
            self.rows if values.requires_grad else None,
        )
        return _operator(_Arguments(weight, values.to(weight.dtype), *pattern, *by_column))[0]


class _Arguments(NamedTuple):
    weight: Tensor
    values: Tensor
    counts: Tensor
    starts: Tensor
    columns: Tensor
    # These only spare backward some work. Under vmap, forward cannot see who needs gradients.
    rows: Tensor | None
    column_starts: Tensor | None
    column_rows: Tensor | None
    column_entries: Tensor | None

    def row_of_entries(self) -> Tensor:
        return torch.repeat_interleave(self.counts) if self.rows is None else self.rows


def _reference(a: _Arguments) -> Tensors:
    terms = a.values[:, None] * a.weight[a.columns]
    zeros = terms.new_zeros(len(a.counts), a.weight.shape[1])
    return [zeros.index_add(0, a.row_of_entries(), terms)]


def _backward(a: _Arguments, upstream: Tensors, saved: Tensors, needs: Sequence[bool]) -> Tensors:
    grad, grad_weight, grad_values = upstream[0].contiguous(), None, None
    if needs[0]:
        by_column: Any = a.column_starts, a.column_rows, a.column_entries
        if a.column_starts is None:
            by_column = group_edges(
                torch.stack([a.row_of_entries(), a.columns]), len(a.weight), True
            )
        starts, rows, entries = by_column
        grad_weight = _multiply(starts[:-1], rows.long(), a.values.index_select(0, entries), grad)
    if needs[1] and len(a.values):
        grad_values = sampled_product(grad, a.weight, a.row_of_entries(), a.starts, a.columns)
    elif needs[1]:
        grad_values = torch.zeros_like(a.values)
    return grad_weight, grad_values


def _multiply(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    if not len(values) or not dense.numel():
        return dense.new_zeros(len(starts), dense.size(1))
    dense, values = dense.detach().contiguous(), values.detach()
    return embedding_bag(columns, dense, starts, mode="sum", per_sample_weights=values)


_operator = Differentiable(
    "sparse_product",
    _Arguments,
    inputs=2,
    kernel=lambda a, training: [_multiply(a.starts, a.columns, a.values, a.weight)],
    fake=lambda a, training: [a.weight.new_empty((a.counts.shape[0], a.weight.shape[1]))],
    reference=_reference,
    backward=_backward,
    flops=lambda a: 2 * a.values.numel() * a.weight.shape[1],
)
