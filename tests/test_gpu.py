"""Streams, devices, and what happens where the CUDA module cannot run."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from hopgt import selfcheck
from hopgt.cli import main
from hopgt.data import generate_graph, write_tables
from hopgt.models import MODELS
from hopgt.ops import gpu
from hopgt.ops.backend import CUDA_OPERATORS
from hopgt.train import Run, predict
from tests.support import ROOT

each_operator = pytest.mark.parametrize("name", selfcheck.CASES)


def on_gpus(count):
    skip = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"fewer than {count} GPUs")
    return lambda test: pytest.mark.gpu(skip(test))


def run_case(name, device):
    results = selfcheck.CASES[name](selfcheck.Draw(device, torch.float32))
    assert all(result.device == device for result in results)
    return [result.cpu() for result in results]


def assert_right(name, results):
    assert selfcheck.largest_error(name, results) <= selfcheck.TOLERANCE


@on_gpus(1)
@each_operator
def test_a_side_stream(name):
    device, side = torch.device("cuda", 0), torch.cuda.Stream()
    with torch.cuda.stream(side):
        run_case(name, device)  # Loading a kernel or getting memory would wait for every stream.
    torch.cuda._sleep(2 * 10**9)  # A kernel on the default stream now comes a second too late.
    with torch.cuda.stream(side):
        results = run_case(name, device)
    assert_right(name, results)
    torch.cuda.synchronize()


@on_gpus(2)
@each_operator
def test_a_device_that_is_not_the_current_one(name):
    assert_right(name, run_case(name, torch.device("cuda", 1)))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
def test_a_model_trains_and_predicts(tmp_path, model):
    """On the GPU if there is one. Its stored run gives the same probabilities on the CPU."""
    graph, folder = str(tmp_path / "graph"), str(tmp_path / "run")
    write_tables(generate_graph(600, 4000), graph)
    assert (
        main(["train", graph, "--model", model, "--epochs", "8", "--out", folder, "--no-plots"])
        == 0
    )
    run = Run.load(folder)
    assert next(run.model.parameters()).is_cuda == torch.cuda.is_available()
    first, *_, last = run.results[0].history
    assert last.train_loss < first.train_loss
    expected = predict(Run.load(folder, "cpu"), graph).probabilities
    assert (predict(run, graph).probabilities - expected).abs().mean() < 1e-3


@pytest.mark.parametrize("name", sorted(selfcheck.CASES.keys() & CUDA_OPERATORS))
def test_several_host_threads(cuda_device, name):
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(run_case, [name] * 3, [cuda_device] * 3):
            assert_right(name, results)


@pytest.fixture
def nothing_loaded():
    caches = gpu.multiprocessors, gpu._is_usable
    for function in caches:
        function.cache_clear()
    yield
    for function in caches:
        function.cache_clear()


def _old_driver():
    raise RuntimeError("CUDA: CUDA driver version is insufficient")


@pytest.mark.parametrize(
    ("module", "reason"),
    [(None, "without its CUDA module"), (SimpleNamespace(multiprocessors=_old_driver), "driver")],
)
def test_an_unusable_module_warns_once_and_the_cpu_takes_over(
    cuda_device, nothing_loaded, monkeypatch, module, reason
):
    monkeypatch.setitem(sys.modules, "hopgt._native.cuda", module)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in 2 * sorted(selfcheck.CASES.keys() & CUDA_OPERATORS):
            assert_right(name, run_case(name, cuda_device))
    assert len([warning for warning in caught if reason in str(warning.message)]) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.usefixtures("nothing_loaded")
def test_the_real_module_imports_without_a_gpu_and_says_why_it_cannot_run(monkeypatch):
    pytest.importorskip("hopgt._native.cuda")
    monkeypatch.setattr(gpu, "cuda", SimpleNamespace(device=lambda device: nullcontext()))
    with pytest.warns(UserWarning, match="CPU and back: CUDA: "):
        assert gpu.kernel_device(torch.device("cuda", 0)) == torch.device("cpu")


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["tests", "bench"])
def test_the_gpu_script_collects_without_libraries_that_gpu_images_lack(folder):
    program = f"""
import sys, pytest
missing = "clevercsv", "faiss", "graphblas", "mambapy", "optuna", "rdflib"
sys.modules.update(dict.fromkeys(missing))
sys.exit(pytest.main(["-qq", "--collect-only", "-m", "gpu", "{folder}"]))"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
