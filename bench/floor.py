"""The least time that a GPU needs for some work, from ceilings measured on that GPU."""

from functools import cache
from typing import NamedTuple

import torch


class Work(NamedTuple):
    """What no implementation can avoid."""

    nbytes: float  # Each input read once, and each output written once.
    flops: float = 0  # On the float32 units. A fused multiply-add is two.
    tensor_flops: float = 0  # On the tensor cores, at their bfloat16 rate.


@cache
def ceilings():
    """The `Work` that this GPU does in a second, in a large copy and in large products."""
    source, copy = torch.randn(2, 2**27, device="cuda")
    single = source[: 8192**2].view(8192, 8192)
    half = single.bfloat16()
    return Work(
        2 * source.nbytes / _seconds(lambda: copy.copy_(source)),
        2 * 8192**3 / _seconds(lambda: single @ single),
        2 * 8192**3 / _seconds(lambda: half @ half),
    )


def floor(work):
    """The seconds that the scarcest resource needs, and its name."""
    resources = zip(work, ceilings(), ["memory", "float32", "tensor cores"], strict=True)
    return max((amount / rate, name) for amount, rate, name in resources)


def _seconds(function, repeats=10):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    function()
    start.record()
    for _ in range(repeats):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats
