"""Each route of the CUDA search, and the hand-overs between them, against the CPU kernel."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hopgt import hop_partition
from hopgt.ops import gpu
from hopgt.ops.searches import hop_partition_cuda
from tests import graphs
from tests.searches.test_hop_partition import assert_same_hops

LARGE = 70_000  # Nodes: enough for the block's search, and too many for any shared memory.


def assert_equals_cpu(device, edge_index, num_hops, **options):
    """Returns the searches that were launched, with the number of rows that each got."""
    options["edge_type"] = torch.randint(2**40, [edge_index.size(1)])
    moved = {n: x.to(device) if torch.is_tensor(x) else x for n, x in options.items()}
    searches, launch = {}, gpu.launch

    def recording_launch(name, device, *arguments):
        if name.startswith("search"):
            route = arguments[2] if name == "search_each" else "together"
            searches.setdefault(route, len(arguments[1]))
        launch(name, device, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "launch", recording_launch)
        generator = torch.Generator().manual_seed(1)
        actual = hop_partition(edge_index.to(device), num_hops, generator=generator, **moved)
        patch.setattr(gpu, "DEVICE_TYPE", None)
        generator = torch.Generator().manual_seed(1)
        expected = hop_partition(edge_index, num_hops, generator=generator, **options)
    assert actual.device == device
    assert_same_hops(actual, expected)
    return searches


def stars(sizes, num_nodes):
    """Disjoint stars of these sizes, scattered over the nodes, and their centres."""
    parts = torch.randperm(num_nodes)[: sum(sizes)].split(sizes)
    edges = [torch.stack([part[1:], part[0].expand(len(part) - 1)]) for part in parts]
    return graphs.undirected(torch.cat(edges, 1)), torch.stack([part[0] for part in parts])


@given(
    seed=st.integers(0, 2**16),
    num_nodes=st.integers(600, 3000),
    spread=st.sampled_from([1, 1, 120]),
    degree=st.sampled_from([1.5, 4, 12]),
    skew=st.sampled_from([1, 3]),
    num_hops=st.integers(2, 6),
    num_targets=st.integers(1, 110),
    max_per_hop=st.sampled_from([None, None, 1, 40, 300]),
)
def test_random_graphs(
    cuda_device, seed, num_nodes, spread, degree, skew, num_hops, num_targets, max_per_hop
):
    torch.manual_seed(seed)
    assert_equals_cpu(
        cuda_device,
        graphs.random_edges(num_nodes, int(degree * num_nodes), skew) * spread,
        num_hops,
        num_nodes=num_nodes * spread,
        targets=torch.randint(num_nodes, [num_targets]) * spread,
        max_per_hop=max_per_hop,
    )


@pytest.mark.parametrize("max_per_hop", [None, 511])
def test_reach_around_each_capacity(cuda_device, max_per_hop):
    edge_index, centres = stars([511, 512, 513, 4095, 4096, 4097], LARGE)
    searches = assert_equals_cpu(
        cuda_device, edge_index, 2, num_nodes=LARGE, targets=centres, max_per_hop=max_per_hop
    )
    assert searches == {512: 6, 4096: 4, "together": 1}


def test_many_edges_among_few_nodes_go_to_a_wider_search(cuda_device):
    edge_index = graphs.random_edges(100, 60_000)
    searches = assert_equals_cpu(
        cuda_device, edge_index, 2, num_nodes=LARGE, targets=torch.arange(5)
    )
    assert searches == {512: 5, 4096: 5, "together": 5}


@pytest.mark.parametrize("make", [lambda: graphs.grid(30), lambda: graphs.molecules(30)])
def test_sparse_graphs_need_no_workspace(cuda_device, make):
    assert assert_equals_cpu(cuda_device, make(), 5).keys() == {512}


@pytest.mark.parametrize("max_per_hop", [None, 2500])
@pytest.mark.parametrize(
    "num_nodes", [6001, LARGE, pytest.param(1_100_000, marks=pytest.mark.slow)]
)
def test_a_block_reuses_its_workspace(cuda_device, monkeypatch, num_nodes, max_per_hop):
    monkeypatch.setattr(hop_partition_cuda, "WORKSPACE_SHARE", 0)
    monkeypatch.setattr(hop_partition_cuda, "ROWS_PER_LAUNCH", 64)
    edge_index = graphs.random_edges(6001, 40_000) * (num_nodes // 6001)
    targets = edge_index[1, :70]
    searches = assert_equals_cpu(
        cuda_device, edge_index, 6, num_nodes=num_nodes, targets=targets, max_per_hop=max_per_hop
    )
    assert searches["together"] == 64


def test_a_search_ends_with_its_last_node(cuda_device):
    targets = torch.tensor([0, 300, 575])
    assert "together" in assert_equals_cpu(cuda_device, graphs.grid(24), 10**5, targets=targets)


@pytest.mark.parametrize("step", [100, pytest.param(1, marks=pytest.mark.slow)])
def test_dblp(cuda_device, step):
    graph = graphs.real("dblp")
    assert_equals_cpu(cuda_device, graph.edge_index, 4, targets=graph.labelled[::step])
