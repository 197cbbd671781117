"""Sums and softmax over groups of scalars, such as a node's pairs or a graph's nodes."""

import torch
from torch import Tensor


def segment_sum(values: Tensor, group: Tensor, num_groups: int) -> Tensor:
    return values.new_zeros(num_groups, *values.shape[1:]).index_add(0, group, values)


def shares(values: Tensor, group: Tensor, num_groups: int) -> Tensor:
    """Each value over the sum of its group, or over 1 where that is zero."""
    total = segment_sum(values, group, num_groups)
    # The gradient of a reciprocal would overflow for sums below 1e-19.
    return values / total.masked_fill(total == 0, 1).index_select(0, group)


def segment_softmax(
    score: Tensor, group: Tensor, num_groups: int, kept: Tensor | None = None
) -> Tensor:
    """Over the entries where `kept` is 1. Those where it is 0 give 0, but pass it a gradient."""
    counted = score.detach() if kept is None else score.detach().masked_fill(kept == 0, -torch.inf)
    top = counted.new_full([num_groups], -torch.inf).scatter_reduce_(0, group, counted, "amax")
    # Only an entry that is not kept can exceed the top, and it must not overflow.
    power = (score - top.index_select(0, group)).clamp(max=1).exp()
    return shares(power if kept is None else power * kept, group, num_groups)
