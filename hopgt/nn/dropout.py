"""Dropout that draws its CPU mask 64 bits at a time."""

import numpy as np
import torch
from torch import Tensor, nn

from hopgt.checks import Checks
from hopgt.reference.random import draw_seed

_LEVELS = 2**16
_FEW_ELEMENTS = 4096  # Below this, seeding a generator costs more than it saves.


class Dropout(nn.Module):
    """`torch.nn.Dropout`, whose CPU kernel draws one number at a time on one thread.

    On the CPU, `p` is rounded to a multiple of 2⁻¹⁶. The mask follows torch's seed.
    """

    def __init__(self, p: float) -> None:
        super().__init__()
        Checks("Dropout").number("dropout", p, 0, 1)
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        dropped = round(self.p * _LEVELS)
        if (
            torch.compiler.is_compiling()
            or not x.is_cpu
            or x.numel() < _FEW_ELEMENTS
            or dropped == _LEVELS
        ):
            return nn.functional.dropout(x, self.p)
        words = np.random.SFC64(int(draw_seed(x.device))).random_raw((x.numel() + 3) // 4)
        levels = torch.from_numpy(words.view(np.int16)[: x.numel()]).view(x.shape)
        kept = levels.ge_(dropped - _LEVELS // 2).to(x.dtype)
        return x * kept.mul_(_LEVELS / (_LEVELS - dropped))

    def extra_repr(self) -> str:
        return f"p={self.p}"
