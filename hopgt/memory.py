"""How much memory a result may take."""

import os
import resource
from functools import cache
from pathlib import Path

import torch

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_limit(device: torch.device) -> int:
    """Bytes: the device's memory, or the process's cap where that is lower."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    return _host_memory() if cap == resource.RLIM_INFINITY else min(cap, _host_memory())


@cache
def _host_memory() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    return physical if container == "max" else min(physical, int(container))
