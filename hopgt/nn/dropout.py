"""Dropout with a faster random mask on the CPU."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hopgt.checks import Checks
from hopgt.ops.registry import Operator, Tensors
from hopgt.reference.random import draw_seed
from hopgt.tracing import is_recorded

_LEVELS = 2**16
_FEW_ELEMENTS = 4096  # Below this, seeding a generator costs more than it saves.


class Dropout(nn.Module):
    """`torch.nn.Dropout`, but the CPU mask takes four values from each 64-bit random number.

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
        if is_recorded() or not x.is_cpu or x.numel() < _FEW_ELEMENTS or dropped == _LEVELS:
            return nn.functional.dropout(x, self.p)
        return x * _mask(_Arguments(x.detach(), draw_seed(x.device), dropped))[0]

    def extra_repr(self) -> str:
        return f"p={self.p}"


class _Arguments(NamedTuple):
    like: Tensor
    seed: Tensor
    dropped: int  # Of the `_LEVELS` that an element can draw.


def _draw(a: _Arguments) -> Tensors:
    words = np.random.SFC64(int(a.seed)).random_raw((a.like.numel() + 3) // 4)
    levels = torch.from_numpy(words.view(np.int16)[: a.like.numel()]).view(a.like.shape)
    kept = levels.ge_(a.dropped - _LEVELS // 2).to(a.like.dtype)
    return [kept.mul_(_LEVELS / (_LEVELS - a.dropped))]


_mask = Operator(
    "dropout_mask",
    _Arguments,
    outputs=1,
    kernel=_draw,
    fake=lambda a: [a.like.new_empty(a.like.shape)],
)
