import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest
import torch

import hopgt
from hopgt import _native, backend_for, use_backend
from hopgt.ops import backend, gpu
from hopgt.train.ranks import choose_device


def test_a_choice_nests_and_stays_in_its_thread():
    with use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(backend_for, "knn", "cpu").result() == "native"
        with use_backend("native"):
            assert backend_for("knn", "cpu") == "native"
        assert backend_for("knn", "cpu") == "reference"
    assert backend_for("knn", "cpu") == "native"


def test_triton_affects_attention_and_the_scan_only(monkeypatch):
    with use_backend("triton"):
        assert backend_for("hop_partition", "cpu") == "native"
        assert backend_for("selective_scan", "cuda") == "triton"
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        with pytest.raises(ValueError, match="TRITON_INTERPRET"):
            backend_for("hop_attention", "cpu")


def test_other_devices_get_the_reference_with_one_warning():
    backend._fall_back.cache_clear()
    with pytest.warns(UserWarning, match="mps") as warnings:
        assert {backend_for(name, "mps") for name in ("knn", "hop_attention")} == {"reference"}
    assert len(warnings) == 1


@pytest.fixture
def two_gpus(monkeypatch):
    """A T4 and an A100, as torch would describe them."""
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda x: [(7, 5), (8, 0)][x.index])
    for name in "triton_obstacle", "_fall_back":
        monkeypatch.setattr(backend, name, cache(getattr(backend, name).__wrapped__))


def test_a_gpu_before_ampere_gets_the_reference(two_gpus):
    with pytest.warns(UserWarning, match=r"cuda:0: .*capability 8\.0 or later, not 7\.5") as caught:
        assert {backend_for(name, "cuda:0") for name in backend.TRITON_OPERATORS} == {"reference"}
    assert {backend_for(name, "cuda:1") for name in backend.TRITON_OPERATORS} == {"triton"}
    assert len(caught) == 1


def test_training_defaults_to_the_cpu_where_the_kernels_cannot_run(two_gpus):
    with pytest.warns(UserWarning, match="using the CPU.*capability"):
        assert choose_device(None) == torch.device("cpu")


def test_rocm_gets_no_kernel_for_nvidia(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.warns(UserWarning, match="ROCm"):
        assert backend_for("selective_scan", "cuda:1") == "reference"
    assert "ROCm" in gpu.obstacle(torch.device("cuda:1"))


def test_unknown_names():
    with pytest.raises(ValueError, match="'cuda'"), use_backend("cuda"):
        pass
    with pytest.raises(ValueError, match="'attention'"):
        backend_for("attention", "cpu")


def test_the_reference_runs_no_kernel(monkeypatch):
    monkeypatch.setattr(_native, "cpu", None)
    x = torch.ones(2, 1, 3)
    with use_backend("reference"):
        hops = hopgt.hop_partition(torch.tensor([[0], [1]]), 1)
        assert hopgt.hop_attention(x, x, x, x[0], hops)[:, 1, 0, 0].tolist() == [0, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs ldd")
def test_no_module_links_torch():
    modules = list(Path(_native.__file__).parent.glob("*.so"))
    libraries = subprocess.check_output(["ldd", *modules], text=True)
    assert "libstdc++" in libraries
    assert "libtorch" not in libraries
    assert "libc10" not in libraries


def test_import_loads_neither_triton_nor_pyg():
    code = (
        "import hopgt, sys, torch; hopgt.hop_partition(hopgt.knn_graph(torch.eye(3), 1), 1); "
        "print(*{'triton', 'torch_geometric', 'torch._dynamo'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize(
    "order", ["hopgt, torch.utils.flop_counter", "torch.utils.flop_counter, hopgt"]
)
def test_flops_are_counted_whichever_is_imported_first(order):
    code = f"""import {order}
with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    hopgt.knn_graph(torch.eye(5), 1)
assert counter.get_total_flops() == 2 * 5**3"""
    subprocess.run([sys.executable, "-c", code], check=True)
