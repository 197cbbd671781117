"""What only the CUDA search has. test_knn.py covers it too."""

import re
import shutil
import subprocess

import pytest
import torch

import hopgt
from hopgt import _native
from hopgt.ops import gpu
from hopgt.ops.searches import knn_cuda
from tests import emulator
from tests.device_work import device_work
from tests.searches.knn_cases import CLOUDS, assert_exact
from tests.support import ROOT, require_cuda_kernels


@pytest.fixture
def device(cuda_device, monkeypatch):
    monkeypatch.delattr(_native.cpu, "knn")
    return cuda_device


@pytest.fixture
def workspaces(monkeypatch):
    """The shape of the shortlists in each launch of the search."""
    shapes, launch = [], gpu.launch

    def record(name, *arguments):
        if name == "knn_filter":
            shapes.append(arguments[-2].shape)
        launch(name, *arguments)

    monkeypatch.setattr(gpu, "launch", record)
    return shapes


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("cloud", ["gaussian", "grid", "duplicates", "sorted line", "far clusters"])
def test_few_queries_share_out_the_points(device, workspaces, cloud, cosine):
    x = CLOUDS[cloud](3100, 5)
    assert_exact("knn", device, x, x[::700], 9, cosine=cosine)
    assert workspaces[0][1] == 3


def test_a_small_graph_leaves_parts_empty(device, workspaces):
    batch = (torch.arange(4200) >= 7).long()
    assert_exact("knn", device, torch.randn(4200, 2), torch.randn(4, 2), 9, batch, batch[5:9])
    assert workspaces[0][1] == 2


def test_a_ragged_batch_is_one_launch(device, workspaces):
    batch = torch.repeat_interleave(torch.arange(36))
    hopgt.knn_graph(torch.randn(len(batch), 3, device=device), 4, batch.to(device))
    assert len(workspaces) == 1


def test_chunks_cut_through_graphs(device, workspaces, monkeypatch):
    monkeypatch.setattr(knn_cuda, "_WORKSPACE_BYTES", 30_000)
    batch = torch.repeat_interleave(torch.tensor([3, 70, 1, 0, 16, 33]))
    assert_exact("knn_graph", device, torch.randn(len(batch), 33), 4, batch)
    assert max(shape.numel() for shape in workspaces) * 8 <= 30_000
    assert len(workspaces) > 4


@pytest.mark.parametrize("cloud", ["gaussian", "grid"])
def test_a_large_k(device, cloud):
    x = CLOUDS[cloud](2000, 4)
    assert_exact("knn", device, x, x[:3], torch.tensor([700, 0, 2]))


@pytest.mark.parametrize("cloud", CLOUDS)
def test_the_tree_on_hard_clouds(device, workspaces, cloud):
    x, k = CLOUDS[cloud](1100, 2), torch.zeros(1100, dtype=torch.int64)
    k[::19], k[5] = 6, 70
    assert_exact("knn_graph", device, x, k)
    assert not workspaces


def test_the_tree_keeps_graphs_apart(device, workspaces):
    batch_x = torch.repeat_interleave(torch.tensor([5, 700, 0, 41, 1500, 3, 900]))
    batch_y = torch.tensor([1, 2, 4, 5]).repeat(128)
    x, y = CLOUDS["tenths"](len(batch_x), 1), torch.rand(len(batch_y), 1).double()
    for batch in batch_y, batch_y.sort().values:
        assert_exact("knn", device, x, y, 5, batch_x, batch)
    assert not workspaces


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("sizes", [[30, 0, 7, 150], [600, 513]], ids=["filter", "tree"])
def test_a_batch_takes_one_wait_and_eight_launches(monkeypatch, sizes, cosine):
    emulator.install(monkeypatch)
    batch = torch.repeat_interleave(torch.tensor(sizes))
    x, before = torch.randn(len(batch), 1), emulator.counter("launches")
    with device_work() as counts:
        hopgt.knn(x, x + 1, 2, batch, batch, cosine=cosine)
    ours = emulator.counter("launches") - before
    assert counts["waits"] == 1
    assert 0 < ours <= 8 - (counts["launches"] - 1)  # Less the sum above.


@pytest.mark.slow
@pytest.mark.parametrize("cloud", ["gaussian", "outliers", "duplicates"])
def test_a_query_in_a_million_points_computes_under_a_thousand_distances(monkeypatch, cloud):
    emulator.install(monkeypatch)
    x, before = CLOUDS[cloud](10**6, 3), emulator.counter("loads")
    found = hopgt.knn(x, x[:512], 16)
    assert (emulator.counter("loads") - before) / 3 / 512 < 1000  # To points and to boxes.
    assert torch.equal(found[:, :32], hopgt.reference.knn(x, x[:2], 16))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
@pytest.mark.parametrize("file", ["knn/filter.cu", "fps/fps.cu"])
def test_nvcc_cannot_fuse_the_exact_sums(file):
    command = ["nvcc", "-std=c++20", "-arch=sm_80", "--expt-relaxed-constexpr", "-Icsrc", "-ptx"]
    source = [f"csrc/cuda/{file}", "-o", "/dev/stdout"]
    ptx = subprocess.run(command + source, cwd=ROOT, check=True, capture_output=True, text=True)
    # ptxas may fuse a product only if it names no rounding mode.
    assert set(re.findall(r"\b(?:mul|fma|mad)\S*\.f64", ptx.stdout)) == {"mul.rn.f64"}


@pytest.mark.gpu
@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("cloud", ["gaussian", "grid", "far clusters", "sorted line"])
@pytest.mark.parametrize("width", [3, 70, 300])
def test_large_inputs_equal_the_cpu(width, cloud, cosine):
    device, x = require_cuda_kernels(), CLOUDS[cloud](20_000, width)
    found = hopgt.knn_graph(x.to(device), 16, cosine=cosine)
    assert torch.equal(found.cpu(), hopgt.knn_graph(x, 16, cosine=cosine))
