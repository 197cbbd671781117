"""Compiles, without a GPU, the Triton kernels that a call of the public API would launch.

The launches come from the real launch code and go through Triton's own specialisation, so a check
cannot drift from what runs. No kernel is executed: the call's results are garbage.
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import pytest

import hopgt

triton = pytest.importorskip("triton")

ARCHITECTURES = (80, 90)
SHARED_BYTES_LIMIT = 99 * 1024  # Of sm_86 and sm_89. A100 and H100 allow more.


class Compiled(NamedTuple):
    name: str
    key: str  # Differs whenever Triton compiles again.
    registers: int
    stack_bytes: int  # Spilled registers live here.
    shared_bytes: int
    ptx: str


def compile_launches(architecture, call, *arguments):
    """A `Compiled` for each launch of `call(*arguments)`, a module-level function."""
    return _worker().submit(_record, architecture, call, arguments).result()


def assert_fits(kernels, may_spill=False):
    assert kernels, "nothing was launched"
    for name, _, registers, stack_bytes, shared_bytes, ptx in kernels:
        threads = int(re.search(r"\.reqntid (\d+)", ptx)[1])
        assert registers * threads <= 2**16, f"{name}: {threads} threads of {registers} registers"
        assert shared_bytes <= SHARED_BYTES_LIMIT, f"{name}: {shared_bytes} bytes of shared memory"
        assert may_spill or not stack_bytes, f"{name}: {stack_bytes} bytes spilled"


@cache
def _worker():
    """Triton picks the interpreter or the compiler at import, so this needs its own process."""
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with patch.dict(os.environ, TRITON_INTERPRET="0"):
        worker.submit(_accept_cpu_tensors).result()
    return worker


def _accept_cpu_tensors():
    triton.knobs.runtime.interpret = False
    os.environ["TRITON_INTERPRET"] = "1"  # From here on, only hopgt reads it.


class _Driver(NamedTuple):
    architecture: int

    def get_current_device(self):
        return self.architecture  # Triton keeps its kernels by device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.architecture, 32)


def _record(architecture, call, arguments):
    run, kernels = triton.JITFunction.run, []

    def compile_only(function, *arguments, warmup, **options):
        kernels.append(run(function, *arguments, warmup=True, **options))

    triton.runtime.driver.set_active(_Driver(architecture))
    with patch.object(triton.JITFunction, "run", compile_only), hopgt.use_backend("triton"):
        call(*arguments)
    return [_describe(kernel) for kernel in kernels]


@cache
def _describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    shared_bytes = kernel.metadata.shared
    return Compiled(
        kernel.name, kernel.hash, registers, stack_bytes, shared_bytes, kernel.asm["ptx"]
    )
