"""Sums and softmax over groups of scalars, such as a node's pairs or a graph's nodes."""

import torch
from torch import Tensor

from hopgt.ops.backend import backend_for


def _has_atomics(x: Tensor) -> bool:
    """Whether `index_add` would sum in a varying order. `index_put` sorts, so is reproducible."""
    return backend_for("aggregate", x.device) == "triton" or x.is_cuda


def gather(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, for an index with repeats."""
    return values[index] if _has_atomics(values) else values.index_select(0, index)


def segment_sum(values: Tensor, group: Tensor, num_groups: int) -> Tensor:
    zeros = values.new_zeros(num_groups, *values.shape[1:])
    if _has_atomics(values):
        return zeros.index_put((group,), values, accumulate=True)
    return zeros.index_add(0, group, values)


def shares(values: Tensor, group: Tensor, num_groups: int) -> Tensor:
    """Each value over the sum of its group, or over 1 where that is zero."""
    total = segment_sum(values, group, num_groups)
    # The gradient of a reciprocal would overflow for sums below 1e-19.
    return values / gather(total.masked_fill(total == 0, 1), group)


def segment_softmax(
    score: Tensor, group: Tensor, num_groups: int, kept: Tensor | None = None
) -> Tensor:
    """Over the entries where `kept` is 1. Those where it is 0 give 0, but pass it a gradient."""
    counted = score.detach() if kept is None else score.detach().masked_fill(kept == 0, -torch.inf)
    top = counted.new_full([num_groups], -torch.inf).scatter_reduce_(0, group, counted, "amax")
    # Only an entry that is not kept can exceed the top, and it must not overflow.
    power = (score - top.index_select(0, group)).clamp(max=1).exp()
    return shares(power if kept is None else power * kept, group, num_groups)
