"""Mamba's convolution as a sum of shifted inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hopgt.checks import accumulation_dtype


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
) -> Tensor:
    """`y_t = silu(bias + Σ_lag weight[:, −1 − lag] x_{t − lag})`. See `hopgt.ops.causal_conv`."""
    time = torch.arange(x.shape[2], device=x.device)
    if cu_seqlens is None:
        sequence = torch.zeros_like(time)
    else:
        sequence = torch.searchsorted(cu_seqlens.contiguous(), time, right=True)
    wide = x.to(accumulation_dtype(x.dtype))
    total = torch.zeros_like(wide) if bias is None else bias[:, None]
    for lag in range(weight.shape[1]):
        shift = -lag if reverse else lag
        seen = (time.roll(shift) == time - shift) & (sequence.roll(shift) == sequence)
        total = total + weight[:, -1 - lag, None] * wide.roll(shift, 2).where(seen, 0)
    return F.silu(total).to(x.dtype)
