"""How much memory a result may take."""

import os
import resource
from functools import cache
from pathlib import Path

import torch

_CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def memory_limit(device: torch.device) -> int:
    """Bytes: the device's memory, or the process's cap where that is lower."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    return _host_memory() if cap == resource.RLIM_INFINITY else min(cap, _host_memory())


@cache
def _host_memory() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([physical, *(int(limit) for limit in limits if limit != "max")])
