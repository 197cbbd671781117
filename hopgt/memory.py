"""How much memory a result may take."""

import os
import resource
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch

_PROCESS = Path("/proc/self")
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# `ulimit -v` and `ulimit -d`, each with the field of statm that counts against it.
_CAPS = ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5))


def memory_limit(device: torch.device) -> int:
    """Bytes: the device's memory, or what the process's caps leave where that is less."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limit = _host_memory()
    for kind, field in _CAPS:
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            pages = _read(_PROCESS / "statm").split()
            limit = min(limit, max(0, cap - int(pages[field] if pages else 0) * _PAGE_BYTES))
    return limit


@cache
def _host_memory() -> int:
    limits = [int(text) for path in _limit_files() if (text := _read(path)).isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES, *limits])


def _limit_files() -> Iterator[Path]:
    """A container's limit is that of its root group. Slurm and systemd set theirs further down."""
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        path = Path(group.lstrip("/"))
        for folder in path, *path.parents:
            if not controllers:
                yield _CONTROL_GROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CONTROL_GROUPS / "memory" / folder / "memory.limit_in_bytes"


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # Not Linux, or a group without a limit.
        return ""
