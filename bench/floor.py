"""The least time that some work needs, from ceilings measured on this CPU or GPU."""

from functools import cache
from time import perf_counter
from typing import NamedTuple

import torch
import torch.nn.functional as F

RESOURCES = ("memory", "float32", "narrow products")


class Work(NamedTuple):
    """What no implementation can avoid."""

    nbytes: float  # Each input read once, and each output written once.
    flops: float = 0  # On the float32 units. A fused multiply-add is two.
    tensor_flops: float = 0  # In products of narrow types: on tensor cores, or in a CPU's int8.


def floor(work, device):
    """The seconds that the scarcest resource needs, and its name."""
    resources = zip(work, ceilings(device, torch.get_num_threads()), RESOURCES, strict=True)
    return max((amount / rate, name) for amount, rate, name in resources)


@cache
def ceilings(device, threads):
    """The `Work` of a second, in a large copy and in large products. `threads` keys the cache."""
    size, side = (2**25, 1024) if device == "cpu" else (2**27, 8192)
    source, copy = torch.ones(2, size, device=device)
    single = torch.randn(side, side, device=device)
    if device == "cpu":  # MKL's product leaves AVX-512 unused on AMD's processors; oneDNN does not.
        blocked, narrow = single.to_mkldnn(), single.to(torch.int8)
        wide = min(_seconds(lambda: single @ single), _seconds(lambda: F.linear(blocked, blocked)))
        products = wide, min(wide, _seconds(lambda: torch._int_mm(narrow, narrow)))
    else:
        half = single.bfloat16()
        products = _seconds(lambda: single @ single), _seconds(lambda: half @ half)
    copy_rate = 2 * source.nbytes / _seconds(lambda: copy.copy_(source))
    return Work(copy_rate, *(2 * side**3 / seconds for seconds in products))


def _seconds(function, repeats=6):
    times = []
    for _ in range(repeats):
        start = perf_counter()
        if function().is_cuda:
            torch.cuda.synchronize()
        times.append(perf_counter() - start)
    return min(times)
