"""A CSR matrix with a fixed sparsity pattern, and its product with a dense one."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hopgt.checks import Checks
from hopgt.edges import Edges, Grouping
from hopgt.ops.backend import backend_for
from hopgt.ops.sets.aggregate import aggregate
from hopgt.ops.sets.prepare_edges import group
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

    # A later step may save these for backward.

    @cached_property
    @torch.inference_mode(False)
    def rows(self) -> Tensor:
        return torch.repeat_interleave(self.counts, output_size=len(self.columns))

    @cached_property
    @torch.inference_mode(False)
    def starts(self) -> Tensor:
        return offsets(self.counts)

    @cached_property
    @torch.inference_mode(False)
    def by_column(self) -> Grouping:
        return group(Checks("SparseRows"), self.indices(), len(self), self.width, with_ids=True)

    @cached_property
    @torch.inference_mode(False)
    def edges(self) -> Edges:
        """From the columns to the rows."""
        by_row = Grouping(self.counts[:, None], self.starts[:, None], self.columns.int(), None)
        by_column = (
            self.by_column if backend_for("aggregate", self.counts.device) == "triton" else None
        )
        return Edges((self.width, len(self)), None, 0, True, by_row, by_column)

    def transposed(self) -> "SparseRows":
        counts, _, rows, entries = self.by_column
        return SparseRows(counts[:, 0], rows.long(), self.values[entries], len(self))

    def times(self, weight: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
        """X @ weight [width, d] + bias, where X has this pattern and these `values`."""
        return aggregate(weight, self.edges, "sum", weight=values.to(weight.dtype), bias=bias)
