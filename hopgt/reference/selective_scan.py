"""The selective scan as a loop over time."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from hopgt.checks import accumulation_dtype


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`h_t = exp(Δ_t A) h_{t−1} + Δ_t B_t u_t` and `y_t = (C_t · h_t + D u_t) silu(z_t)`.

    See `hopgt.selective_scan`.
    """
    batch, channels, length = u.shape
    dtype = accumulation_dtype(u.dtype)
    x, delta = u.to(dtype), delta.to(dtype)
    if delta_bias is not None:
        delta = delta + delta_bias[:, None]
    if delta_softplus:
        delta = F.softplus(delta)

    # Each of these is [b, d, L, n].
    decay = torch.exp(delta[..., None] * A[:, None])
    drive = (delta * x)[..., None] * _per_channel(B.to(dtype), channels)
    readout = _per_channel(C.to(dtype), channels)

    bounds = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    if initial_state is None:
        initial_state = x.new_zeros(batch * (len(bounds) - 1), *A.shape)
    first_states = initial_state.to(dtype).unflatten(0, (len(bounds) - 1, batch))
    states, last_states = list(drive.unbind(2)), []
    decays = decay.unbind(2)
    for h, (start, end) in zip(first_states, pairwise(bounds), strict=True):
        for t in reversed(range(start, end)) if reverse else range(start, end):
            h = states[t] = decays[t] * h + states[t]
        last_states.append(h)

    y = ((torch.stack(states, 2) if states else decay * drive) * readout).sum(-1)
    if D is not None:
        y = y + D[:, None] * x
    if z is not None:
        y = y * F.silu(z.to(dtype))
    if not return_last_state:
        return y.to(u.dtype)
    return y.to(u.dtype), torch.cat(last_states) if last_states else initial_state.to(dtype)


def _per_channel(coefficients: Tensor, channels: int) -> Tensor:
    """Any form of `B` or `C`, as a tensor that broadcasts to `[b, d, L, n]`."""
    if coefficients.dim() == 2:
        return coefficients[:, None]
    if coefficients.dim() == 3:
        return coefficients.mT[:, None]
    return coefficients.mT.repeat_interleave(channels // coefficients.shape[1], dim=1)
