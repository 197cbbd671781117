"""Builds csrc/cuda for the host, and puts it in the place of the CUDA module."""

import ctypes
import os
import subprocess
import sys
import sysconfig
from contextlib import nullcontext
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import pybind11
import torch
from filelock import FileLock

from hopgt.ops import gpu
from tests.support import ROOT

STREAM = 0x57  # cuda_runtime.h refuses work on any other.
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")


@cache
def build(target):
    """Brings a target of CMakeLists.txt up to date, and returns its path."""
    folder = ROOT / "build" / f"emulator-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    settings = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    with FileLock(folder / "lock"):
        for arguments in (
            ["-S", Path(__file__).parent, "-B", folder, "-GNinja", *settings],
            ["--build", folder, "--target", target],
        ):
            subprocess.run(["cmake", *arguments], check=True, env=environment)
    return folder / target


@cache
def load():
    variant = "sanitized" if "libasan" in os.environ.get("LD_PRELOAD", "") else "plain"
    spec = spec_from_file_location("emulated.cuda", build(variant) / f"cuda{SUFFIX}")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def install(monkeypatch):
    """Sends CPU tensors through the Python launch code to the emulated kernels."""
    torch_cuda = SimpleNamespace(
        device=lambda device: nullcontext(),
        current_stream=lambda device: SimpleNamespace(cuda_stream=STREAM, synchronize=lambda: None),
    )
    monkeypatch.setitem(sys.modules, "hopgt._native.cuda", load())
    monkeypatch.setattr(gpu, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(gpu, "cuda", torch_cuda)
    device = torch.device("cpu")
    assert gpu.runs_on(device)
    return device


def counter(name):
    """The number of "launches" so far, or of "loads" through `__ldg`."""
    return ctypes.c_int64.in_dll(ctypes.CDLL(load().__file__), f"emulator_{name}").value
