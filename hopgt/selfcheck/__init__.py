"""`hopgt check`: runs each back end of this machine against the reference."""

import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

import hopgt
from hopgt import _native
from hopgt.ops import gpu
from hopgt.ops.backend import CUDA_OPERATORS, TRITON_OPERATORS, Backend, triton_obstacle
from hopgt.selfcheck.cases import CASES, Draw

TOLERANCE = 1e-5  # On ‖out − ref‖ / ‖ref‖, against float64. Integers must be equal.


class Kernels(NamedTuple):
    """A back end on one device."""

    label: str
    operators: Sequence[str]
    device: torch.device
    backend: Backend = "native"
    instruction_set: str = _native.INSTRUCTION_SETS[-1]
    obstacle: str | None = None  # Why it cannot run.


def check() -> bool:
    """Prints a line for each back end and operator. Returns whether all that can run are right."""
    print(
        f"hopgt {hopgt.__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    )
    failures = 0
    for kernels in back_ends():
        print(kernels.label + (f": not used ({kernels.obstacle})" if kernels.obstacle else ""))
        for name in CASES:
            if name in kernels.operators and not kernels.obstacle:
                passed, verdict = _judge(name, kernels)
                failures += not passed
                print(f"  {name:16}{verdict}", flush=True)
    print(f"FAILED: {failures} of these" if failures else "All agree with the reference.")
    return not failures


def back_ends() -> Iterator[Kernels]:
    cpu = torch.device("cpu")
    for name in _native.INSTRUCTION_SETS:
        default = " (default)" if name == _native.INSTRUCTION_SETS[-1] else ""
        yield Kernels(f"C++, {name}{default}", list(CASES), cpu, instruction_set=name)
    if os.environ.get("TRITON_INTERPRET") == "1":
        reason = triton_obstacle(cpu)
        yield Kernels("Triton, interpreter", TRITON_OPERATORS, cpu, "triton", obstacle=reason)
    if not torch.cuda.is_available():
        built = "" if find_spec("hopgt._native.cuda") else "not "
        yield Kernels("GPU", [], cpu, obstacle=f"torch sees none; the CUDA module is {built}built")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        device = torch.device("cuda", index)
        where = f"{device}, {torch.cuda.get_device_name(device)}"
        yield Kernels(f"CUDA, {where}", CUDA_OPERATORS, device, obstacle=gpu.obstacle(device))
        reason = triton_obstacle(device)
        yield Kernels(f"Triton, {where}", TRITON_OPERATORS, device, "triton", obstacle=reason)


def largest_error(name: str, results: Sequence[Tensor]) -> float:
    """The worst relative error of a case's `results`. It is infinite if indices differ."""
    with hopgt.use_backend("reference"):
        expected = CASES[name](Draw(torch.device("cpu"), torch.float64))
    errors = [_error(*pair) for pair in zip(results, expected, strict=True)]
    return float(torch.tensor(errors).max())  # Python's `max` can drop a NaN.


def _error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.detach().cpu(), expected.detach()
    if actual.shape != expected.shape or not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else float("inf")
    return float((actual - expected).norm() / expected.norm())


def _judge(name: str, kernels: Kernels) -> tuple[bool, str]:
    try:
        with hopgt.use_backend(kernels.backend), _instruction_set(kernels.instruction_set):
            results = CASES[name](Draw(kernels.device, torch.float32))
        error = largest_error(name, results)
    except Exception as failure:  # The other back ends may still work.
        return False, f"FAILED  {type(failure).__name__}: {failure}"
    if error <= TOLERANCE:
        return True, f"ok      relative error {error:.1e}" if error else "ok      equal"
    return False, f"FAILED  relative error {error:.1e}"


@contextmanager
def _instruction_set(name: str) -> Iterator[None]:
    previous, _native.cpu = _native.cpu, import_module(f"hopgt._native.{name}")
    try:
        yield
    finally:
        _native.cpu = previous
