"""Mamba-2's scan as a loop over time. The kernels also use its step sizes and its gate."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hopgt.checks import accumulation_dtype

NO_MEMORY = -800.0
"""A logarithm whose exponential is zero, even in float64."""


class SsdTensors(NamedTuple):
    """The arguments of the recurrence, or their gradients."""

    x: Tensor  # [b, L, heads, p]
    size: Tensor  # [b, L, heads]: Δ
    log_decay: Tensor  # [b, L, heads]: Δ A
    B: Tensor  # [b, L, groups, n]
    C: Tensor
    D: Tensor | None  # [heads]
    initial: Tensor | None  # [sequences, heads, p, n]


def ssd_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int | None = None,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
) -> Any:
    """See `hopgt.ssd_scan`."""
    steps = step_sizes(
        dt, A, dt_bias, dt_softplus, dt_limit, seq_idx if cu_seqlens is None else None
    )
    inputs = SsdTensors(x, *steps, B, C, D, initial_states)
    y, final = gated(lambda inputs: recurrence(inputs, cu_seqlens), inputs, z)
    return (y, final) if return_final_states else y


def step_sizes(
    dt: Tensor,
    A: Tensor,
    bias: Tensor | None,
    softplus: bool,
    limit: Sequence[float],
    seq_idx: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Δ and Δ A, in at least float32. A step that begins a new `seq_idx` forgets the state."""
    size = dt.to(accumulation_dtype(dt.dtype))
    size = size if bias is None else size + bias
    size = (F.softplus(size) if softplus else size).clamp(float(limit[0]), float(limit[1]))
    log_decay = size * A
    if seq_idx is not None:
        begins = seq_idx.diff(prepend=seq_idx[:, :1]) != 0
        log_decay = log_decay.masked_fill(begins[..., None], NO_MEMORY)
    return size, log_decay


def gated(scan: Callable[[SsdTensors], Any], inputs: SsdTensors, z: Tensor | None) -> Any:
    """`scan(inputs)`, with the gate and with a `D` for each channel."""
    x, D = inputs.x, inputs.D
    by_channel = D is not None and D.dim() == 2
    y, final = scan(inputs._replace(D=None) if by_channel else inputs)
    if D is not None and by_channel:
        y = y + D * x.to(inputs.size.dtype)
    if z is not None:
        y = y * F.silu(z.to(inputs.size.dtype))
    return y.to(x.dtype), final


def recurrence(inputs: SsdTensors, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    x, size, log_decay, B, C, D, initial = inputs
    (batch, length, heads, width), wide = x.shape, x.to(size.dtype)
    B, C = (part.to(size.dtype).repeat_interleave(heads // part.size(2), 2) for part in (B, C))
    drive = (size[..., None] * wide)[..., None] * B[..., None, :]
    decay = log_decay.exp()[..., None, None]

    bounds = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    if initial is None:
        initial = wide.new_zeros(batch * (len(bounds) - 1), heads, width, B.size(3))
    first_states = initial.to(size.dtype).unflatten(0, (len(bounds) - 1, batch))
    states, decays, finals = (
        list(drive.unbind(1)),
        decay.unbind(1),
        [first_states.flatten(0, 1)[:0]],
    )
    for state, (start, end) in zip(first_states, pairwise(bounds), strict=True):
        for t in range(start, end):
            state = states[t] = decays[t] * state + states[t]
        finals.append(state)

    y = ((torch.stack(states, 1) if states else decay * drive) * C[..., None, :]).sum(-1)
    return (y if D is None else y + D[:, None] * wide).to(x.dtype), torch.cat(finals)
