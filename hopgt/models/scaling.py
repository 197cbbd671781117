"""Takes the units out of features: x' = (x − shift) · gain, column by column."""

import torch
from torch import Tensor

from hopgt.ops.sets.sparse_rows import SparseRows

SPARSE_BELOW = 0.15  # The share of non-zero entries below which the sparse product is faster.
_BLOCK_ELEMENTS = 2**20


def fit_scaling(x: Tensor) -> Tensor:
    """float64 [2, columns]: shift and gain, which give rows of mean square length 1.

    A column that is mostly non-zero is standardised. Any other is divided by the typical size of
    its non-zero entries, so zeros stay zeros and a rare word does not outweigh a common one.
    A constant column gets no gain.
    """
    x = x.detach()
    if x.sum().isnan():  # Gaps, which count as their column's mean.
        x = x.where(~x.isnan(), x.nanmean(0, dtype=torch.float64).nan_to_num().to(x.dtype))
    if (entries := _entries(x)) is not None:
        column, values = entries[1], x[entries].double().cpu()
        filled = column.cpu().bincount(minlength=x.size(1))
        squares = values.new_zeros(x.size(1)).index_add_(0, column.cpu(), values.square())
    else:
        filled = sum(block.count_nonzero(0) for block in _blocks(x)).cpu()  # type: ignore[union-attr]
        squares = _squares(x, torch.zeros(x.size(1), dtype=torch.float64))
    shift = torch.zeros_like(squares)
    if (full := 2 * filled > len(x)).any():
        columns = x if full.all() else x[:, full.to(x.device)]
        first = columns[0].cpu().double()  # Sums from here are exactly zero in a constant column.
        total = sum((block.cpu().double() - first).sum(0) for block in _blocks(columns))
        shift[full] = first + total / len(x)
        squares[full], filled[full] = _squares(columns, shift[full]), len(x)
    varies = squares > 0
    gain = (filled / squares * len(x) / filled[varies].sum()).sqrt().where(varies, 0)
    return torch.stack([shift, gain])


def apply_scaling(x: Tensor, scaling: Tensor) -> Tensor | SparseRows:
    """The scaled features: sparse if few are non-zero, and `x` needs no gradient. A gap is 0."""
    is_far = bool((scaling.prod(0).abs() > 1e4).any())  # float32 would round the shift by much.
    dtype = torch.float64 if x.dtype == torch.float64 or is_far else torch.float32
    shift, gain = scaling.to(x.device, dtype)
    if x.sum().isnan():
        x = torch.where(x.isnan(), shift, x)
    if x.requires_grad or (entries := _entries(x, always=shift != 0)) is None:
        return (x - shift).mul_(gain)
    row, column = entries
    values = (x[entries] - shift[column]) * gain[column]
    return SparseRows(row.bincount(minlength=len(x)), column, values, x.size(1))


def _entries(x: Tensor, always: Tensor | None = None) -> tuple[Tensor, Tensor] | None:
    """Rows and columns of the non-zero entries and of the columns `always`; None if many."""
    kept = x.bool() if always is None else x.bool() | always
    if kept.count_nonzero() >= SPARSE_BELOW * x.numel():
        return None
    row, column = kept.nonzero(as_tuple=True)
    return row.contiguous(), column.contiguous()


def _blocks(x: Tensor) -> tuple[Tensor, ...]:
    return x.split(max(1, _BLOCK_ELEMENTS // max(1, x.size(1))))


def _squares(x: Tensor, shift: Tensor) -> Tensor:
    total = torch.zeros_like(shift)
    for block in _blocks(x):
        total += (block.cpu().double() - shift).square_().sum(0)
    return total
