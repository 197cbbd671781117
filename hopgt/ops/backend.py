"""Chooses an operator's back end: "native" (C++ or CUDA), "triton" or "reference" (PyTorch)."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Literal, get_args

import torch
from torch.torch_version import TorchVersion

from hopgt.ops import gpu
from hopgt.private import constant

Backend = Literal["native", "triton", "reference"]

OLDEST_TRITON = "3.6"
TRITON_OPERATORS = (
    "hop_attention",
    "edge_attention",
    "gat_attention",
    "dot_attention",
    "aggregate",
    "selective_scan",
    "ssd_scan",
    "causal_conv",
)
CUDA_OPERATORS = ("hop_partition", "knn", "knn_graph", "radius", "radius_graph", "fps")


class _Choice(threading.local):  # torch.compile cannot trace a ContextVar.
    def __init__(self) -> None:
        self.forced: Backend | None = None


_choice = _Choice()


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Forces a back end in this thread. `"triton"` affects the sets and the scans only."""
    if backend not in get_args(Backend):
        raise ValueError(f"use_backend: expected one of {get_args(Backend)}, got {backend!r}")
    previous, _choice.forced = _choice.forced, backend
    try:
        yield
    finally:
        _choice.forced = previous


def backend_for(name: str, device: torch.device | str) -> Backend:
    """The back end that the operator `name` would use now for tensors on `device`."""
    if name not in TRITON_OPERATORS + CUDA_OPERATORS:
        known = TRITON_OPERATORS + CUDA_OPERATORS
        raise ValueError(f"backend_for: expected a name among {known}, got {name!r}")
    return _resolve(name, torch.device(device), _choice.forced)


@constant
def _resolve(name: str, device: torch.device, forced: Backend | None) -> Backend:
    device_type = device.type
    if forced == "reference":
        return "reference"
    if name in CUDA_OPERATORS:
        return "native" if device_type in ("cpu", "cuda") else _fall_back(device)
    if forced == "triton":
        if device_type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError(
                f"{name}: the triton back end needs CUDA tensors or TRITON_INTERPRET=1, "
                f"got {device_type} tensors"
            )
        return "triton"
    if device_type == "cpu":
        return "native"
    if forced == "native":
        raise ValueError(
            f"{name}: the native back end needs CPU tensors, got {device_type} tensors"
        )
    if device_type != "cuda":
        return _fall_back(device)
    return _fall_back(device, reason) if (reason := triton_obstacle(device)) else "triton"


@cache
def triton_obstacle(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on `device`, or None. A CPU means the interpreter."""
    if device.type == "cuda" and torch.cuda.is_available():
        if torch.version.hip:
            return gpu.NOT_NVIDIA
        if (found := torch.cuda.get_device_capability(device)) < (8, 0):
            return f"the kernels need compute capability 8.0 or later, not {found[0]}.{found[1]}"
    if find_spec("triton") and TorchVersion(import_module("triton").__version__) >= OLDEST_TRITON:
        return None
    return f"the kernels need Triton {OLDEST_TRITON} or later"


@cache
def _fall_back(device: torch.device, reason: str = "it has no kernels for it") -> Backend:
    warnings.warn(f"hopgt uses the slower reference on {device}: {reason}", stacklevel=2)
    return "reference"
