"""Checks of `cu_seqlens`, the offsets of sequences that are packed into one row."""

import torch
from torch import Tensor

from hopgt.checks import Checks

STEP_BLOCK, STEP_FIELDS = 256, 5
"""Triton's table of steps has a multiple of STEP_BLOCK rows, and STEP_FIELDS columns."""


def count_sequences(checks: Checks, cu_seqlens: Tensor | None, batch: int) -> int:
    """The number of sequences. It checks shapes but reads no values, so that it compiles."""
    if cu_seqlens is None:
        return batch
    checks.indices("cu_seqlens", cu_seqlens, ["sequences + 1"])
    if batch != 1:
        raise ValueError(checks.message("a batch", "of 1 beside cu_seqlens", batch))
    if cu_seqlens.shape[0] == 0:
        raise ValueError(checks.message("cu_seqlens", "to start at 0", "no entries"))
    return cu_seqlens.shape[0] - 1


def checked_offsets(operator_name: str, cu_seqlens: Tensor | None, length: int) -> Tensor | None:
    """Checks the values of `cu_seqlens`, and returns it contiguous."""
    if cu_seqlens is None:
        return None
    falls = cu_seqlens[1:] < cu_seqlens[:-1]
    first, last, any_fall = torch.stack([cu_seqlens[0], cu_seqlens[-1], falls.any()]).tolist()
    message = Checks(operator_name).message
    if (first, last) != (0, length):
        expected = f"to run from 0 to the length, {length}"
        raise ValueError(message("cu_seqlens", expected, f"{first} to {last}"))
    if any_fall:
        at = int(falls.nonzero()[0])
        actual = f"{cu_seqlens[at : at + 2].tolist()} at index {at}"
        raise ValueError(message("cu_seqlens", "never to decrease", actual))
    return cu_seqlens.contiguous()


def own_offsets(cu_seqlens: Tensor | None) -> Tensor | None:
    """A copy, so that backward sees the offsets that forward did."""
    return None if cu_seqlens is None else cu_seqlens.to(torch.int64, copy=True)
