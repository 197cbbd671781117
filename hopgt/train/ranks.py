"""The processes that `torchrun` starts. Alone, a process is rank 0 of 1."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hopgt.ops.backend import triton_obstacle


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def count() -> int:
    return dist.get_world_size() if is_distributed() else 1


def summed(tensor: Tensor) -> Tensor:
    """Sums over the ranks, in place."""
    if is_distributed():
        dist.all_reduce(tensor)
    return tensor


def from_first(value: Any) -> Any:
    """Rank 0's value, on every rank."""
    box = [value]
    if is_distributed():
        dist.broadcast_object_list(box)
    return box[0]


def choose_device(name: str | torch.device | None) -> torch.device:
    """By default a GPU that the kernels run on; under `torchrun`, that of the local rank."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    try:
        device = torch.device(name or _default_device(local_rank))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", local_rank)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # Each is raised by some build.
        raise ValueError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from None
    return device


def _default_device(index: int) -> str:
    if not torch.cuda.is_available():
        return "cpu"
    # Without the CUDA module only the searches, which run once, go through the CPU.
    if reason := triton_obstacle(torch.device("cuda", index)):
        warnings.warn(f"using the CPU and not the GPU: {reason}", stacklevel=3)
        return "cpu"
    return "cuda"


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Joins the other ranks if `torchrun` started this process, and the caller has not."""
    if is_distributed() or not (dist.is_available() and dist.is_torchelastic_launched()):
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield
    dist.destroy_process_group()  # Not after an error: it could wait for the other ranks.
