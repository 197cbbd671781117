import os
from importlib import import_module

import pytest
import torch
from hypothesis import HealthCheck, is_hypothesis_test, settings
from hypothesis.internal.conjecture import providers

if not torch.cuda.is_available():  # Before anything imports Triton, as torch.compile does.
    os.environ["TRITON_INTERPRET"] = "1"

import hopgt
from hopgt import _native
from tests import emulator
from tests.support import require_cuda_kernels

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws literals from the modules imported so far, which depend on test order.
providers._get_local_constants = providers.Constants

CUDA_KERNELS = ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "threads" in item.fixturenames:
            item.extra_keyword_matches.add("threads")
        # Each random example takes a second in Triton's interpreter, and a compilation on a GPU.
        if "[triton" in item.name and (
            is_hypothesis_test(item.obj) or item.path.stem == "test_properties"
        ):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _poison_fresh_buffers(monkeypatch):
    """Makes `torch.empty` return NaN, so that an output that a kernel skips is noticed."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture(params=_native.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(_native, "cpu", import_module(f"hopgt._native.{request.param}"))


@pytest.fixture(params=[5] if "HOPGT_SANITIZER" in os.environ else [1, 2, 5])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.fixture
def routes(request):
    """A function that gives the names of the C++ routes taken since it was last called."""
    for name in {"instruction_set", "search_device", "float_device"} & {*request.fixturenames}:
        request.getfixturevalue(name)  # Each module has its own log.
    module = _native.cpu
    module.reset_route_log(True)
    yield lambda: module.reset_route_log(True)
    module.reset_route_log(False)


@pytest.fixture
def triton_device(monkeypatch):
    """Runs a test on the Triton kernels: on a GPU, or else in the interpreter. Gives the device."""
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        interpreter = import_module("tests.triton_interpreter")
        interpreter.speed_up(monkeypatch)
        interpreter.fuse_fma(monkeypatch)
    with hopgt.use_backend("triton"):
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=[*_native.INSTRUCTION_SETS, pytest.param("triton", marks=pytest.mark.gpu)])
def float_device(request, monkeypatch):
    """Runs a test of attention or the scan on each of their kernels. Gives the device to use."""
    if request.param == "triton":
        yield request.getfixturevalue("triton_device")
    else:
        monkeypatch.setattr(_native, "cpu", import_module(f"hopgt._native.{request.param}"))
        yield torch.device("cpu")


@pytest.fixture(params=[*_native.INSTRUCTION_SETS, *CUDA_KERNELS])
def search_device(request, monkeypatch):
    """Runs a test of the partition or KNN on each of their kernels. Gives the device to use."""
    if request.param not in _native.INSTRUCTION_SETS:
        return _use_cuda_kernels(request.param, monkeypatch)
    monkeypatch.setattr(_native, "cpu", import_module(f"hopgt._native.{request.param}"))
    return torch.device("cpu")


@pytest.fixture(params=CUDA_KERNELS)
def cuda_device(request, monkeypatch):
    """Like `search_device`, for the CUDA kernels alone."""
    return _use_cuda_kernels(request.param, monkeypatch)


def _use_cuda_kernels(name, monkeypatch):
    return emulator.install(monkeypatch) if name == "emulated" else require_cuda_kernels()
