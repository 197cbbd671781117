"""One token through the convolution, the state and the gate of a Mamba or Mamba-2 block."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hopgt.checks import accumulation_dtype


class StepInputs(NamedTuple):
    """Mamba has `x_proj` and `dt_proj`, and a head for each of its d channels.

    Mamba-2 has `dt`, and convolves each group's B and then C after its d channels.
    """

    x: Tensor  # [b, channels]
    z: Tensor | None  # [b, d]
    dt: Tensor | None  # [b, heads]
    conv_state: Tensor  # [b, channels, width]
    state: Tensor  # [b, d, n]
    conv_weight: Tensor  # [channels, width]
    conv_bias: Tensor | None
    x_proj: Tensor | None  # [rank + 2 n, d]
    dt_proj: Tensor | None  # [d, rank]
    dt_bias: Tensor | None  # [heads]
    A_log: Tensor  # [heads] or [d, n]
    D: Tensor  # [heads] or [d]


def coefficients(inputs: StepInputs, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """dt, and B and C as [b, groups, n], from the convolution's result."""
    _, inner, states = inputs.state.shape
    dt, both = inputs.dt, u[:, inner:]
    if inputs.x_proj is not None and inputs.dt_proj is not None:
        with torch.autocast(u.device.type, enabled=False):
            low, both = F.linear(u, inputs.x_proj.to(u.dtype)).tensor_split([-2 * states], 1)
            dt = F.linear(low, inputs.dt_proj.to(u.dtype))
    assert dt is not None
    B, C = both.unflatten(1, (2, -1, states)).unbind(1)
    return dt, B, C


def decode_step(inputs: StepInputs, lowest: float, highest: float) -> tuple[Tensor, Tensor, Tensor]:
    """y, and both new states. The step size is clamped to [lowest, highest]."""
    dtype, inner = accumulation_dtype(inputs.x.dtype), inputs.state.size(1)
    window = torch.cat([inputs.conv_state[..., 1:].to(dtype), inputs.x[..., None].to(dtype)], 2)
    u = (window * inputs.conv_weight).sum(2)
    u = F.silu(u if inputs.conv_bias is None else u + inputs.conv_bias)
    dt, B, C = coefficients(inputs, u)
    dt = dt.to(dtype) if inputs.dt_bias is None else dt.to(dtype) + inputs.dt_bias

    def by_channel(x: Tensor, dim: int) -> Tensor:
        return x.repeat_interleave(inner // x.size(dim), dim)

    size, u = by_channel(F.softplus(dt).clamp(lowest, highest), 1)[..., None], u[:, :inner]
    rate = by_channel(inputs.A_log.to(dtype).exp(), 0).view(inner, -1)
    state = (-size * rate).exp() * inputs.state + size * u[..., None] * by_channel(B, 1)
    y = (state * by_channel(C, 1)).sum(2) + by_channel(inputs.D, 0) * u
    y = y if inputs.z is None else y * F.silu(inputs.z.to(dtype))
    return y.to(inputs.x.dtype), window.to(inputs.conv_state.dtype), state.to(inputs.state.dtype)
