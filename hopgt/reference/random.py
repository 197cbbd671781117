"""The hash of (seed, row, member, head) that all back ends use for dropout and sampling."""

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF


def draw_seed(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """An int64 tensor of shape [1]."""
    source = device if generator is None else generator.device
    return torch.randint(2**62, (1,), generator=generator, device=source).to(device)


def random_bits(seed: Tensor, row: Tensor, member: Tensor, head: Tensor | int = 0) -> Tensor:
    """Uniform in [0, 2³²), and one-to-one in `member`. Arguments are int64 and broadcast."""
    stream = _mix(_mix(seed ^ row) + (seed >> 32) + head)
    return _mix(member * 0x9E3779B1 + stream)


def dropout_threshold(dropout: float) -> int:
    """A weight is dropped where its random bits are below this."""
    return int(float(dropout) * 2**32)


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = x & _LOW_32
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_32
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_32
    return x ^ (x >> 16)
