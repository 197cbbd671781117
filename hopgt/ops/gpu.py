"""Loads the CUDA module on first use, and launches its kernels on torch's current stream."""

import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import cuda

DEVICE_TYPE = "cuda"
NOT_NVIDIA = "the kernels are for NVIDIA GPUs, and this torch is built for ROCm"


def kernel_device(device: torch.device) -> torch.device:
    """Where the searches compute for tensors on `device`: there, or else on the CPU."""
    return device if runs_on(device) else torch.device("cpu")


def runs_on(device: torch.device) -> bool:
    """Whether the CUDA kernels take tensors on `device`. Warns once for a GPU where they cannot."""
    return device.type == DEVICE_TYPE and _is_usable(device)


def launch(name: str, device: torch.device, *arguments: Any) -> None:
    """Calls the module's function `name` with `arguments` and the current stream of `device`."""
    with cuda.device(device):
        getattr(module(), name)(*arguments, cuda.current_stream(device).cuda_stream)


def wait(device: torch.device) -> None:
    cuda.current_stream(device).synchronize()


def module() -> ModuleType:
    return import_module("hopgt._native.cuda")


@cache
def multiprocessors(device: torch.device) -> int:
    with cuda.device(device):
        return module().multiprocessors()


def obstacle(device: torch.device) -> str | None:
    """Why the CUDA kernels cannot run on the GPU `device`, if they cannot."""
    if torch.version.hip:  # Its devices are called "cuda" too.
        return NOT_NVIDIA
    try:
        multiprocessors(device)
    except ModuleNotFoundError:
        return "hopgt was built without its CUDA module; reinstall it with nvcc on the PATH"
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None


@cache
def _is_usable(device: torch.device) -> bool:
    if reason := obstacle(device):
        warnings.warn(
            f"hopgt's searches copy tensors on {device} to the CPU and back: {reason}",
            stacklevel=2,
        )
    return reason is None
