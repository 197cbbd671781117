import pickle
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra

import hopgt
from hopgt import hop_partition
from tests import graphs

PATH = torch.tensor([[0, 1], [1, 2]])


def assert_same_hops(actual, expected):
    assert actual.num_nodes == expected.num_nodes
    assert actual._tensors.keys() == expected._tensors.keys()
    for name, tensor in expected._tensors.items():
        assert torch.equal(getattr(actual, name).cpu(), tensor), name


def assert_equals_reference(device, edge_index, num_hops, **options):
    assert hopgt.backend_for("hop_partition", device) == "native"
    moved = {n: x.to(device) if torch.is_tensor(x) else x for n, x in options.items()}
    actual = hop_partition(
        edge_index.to(device), num_hops, generator=torch.Generator().manual_seed(1), **moved
    )
    expected = hopgt.reference.hop_partition(
        edge_index, num_hops, generator=torch.Generator().manual_seed(1), **options
    )
    assert_same_hops(actual, expected)


@given(
    seed=st.integers(0, 2**16),
    num_nodes=st.integers(1, 700),
    degree=st.sampled_from([0, 0.5, 1.5, 4, 20]),
    skew=st.sampled_from([1, 3]),
    num_hops=st.integers(0, 5),
    num_targets=st.integers(0, 90),
    max_per_hop=st.sampled_from([None, None, 1, 3, 40]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_random_graphs_equal_reference(
    search_device, seed, num_nodes, degree, skew, num_hops, num_targets, max_per_hop, dtype
):
    torch.manual_seed(seed)
    edge_index = graphs.random_edges(num_nodes, int(degree * num_nodes), skew).to(dtype)
    assert_equals_reference(
        search_device,
        edge_index.T.contiguous().T,
        num_hops,
        targets=torch.randint(num_nodes, [2 * num_targets], dtype=dtype)[::2],
        node_type=torch.randint(3, [num_nodes], dtype=dtype),
        edge_type=torch.randint(5, [edge_index.size(1)], dtype=dtype),
        max_per_hop=max_per_hop,
    )


@pytest.mark.parametrize("size", [63, 64, 65, 511, 512, 513])
def test_sizes_around_a_word_and_a_vector(search_device, size):
    assert_equals_reference(search_device, graphs.random_edges(size, 3 * size), 4, num_nodes=size)


@pytest.mark.parametrize("max_per_hop", [None, 60])
@pytest.mark.parametrize(
    "make",
    [
        lambda: graphs.random_edges(1300, 40_000, skew=3),
        lambda: graphs.grid(36),
        lambda: graphs.molecules(50),
    ],
    ids=["hubs", "grid", "molecules"],
)
def test_many_targets_on_any_number_of_threads(threads, make, max_per_hop):
    edge_index = make()
    edge_type = torch.randint(4, [edge_index.size(1)])
    assert_equals_reference("cpu", edge_index, 3, edge_type=edge_type, max_per_hop=max_per_hop)


def test_a_mesh_is_ordered_in_ranges_of_ids(threads):
    assert_equals_reference("cpu", graphs.grid(95), 2, targets=torch.randperm(95 * 95)[:2400])


def with_a_hub(num_nodes, sources):
    """Sparse and random, but for the edges from `sources` into node 0."""
    into_hub = torch.stack([sources, torch.zeros_like(sources)])
    edge_index = torch.cat([graphs.random_edges(num_nodes, 2 * num_nodes), into_hub], 1)
    return edge_index[:, torch.randperm(edge_index.size(1))]


# See `HopGraph`, `share_little`, `count_alone` and `NodeSorter` in csrc/cpu/hop_partition.
ROUTES = {
    "only the edges in reach": lambda: (with_a_hub(40_000, torch.arange(300) * 99), 4),
    "too many edges in reach": lambda: (with_a_hub(3000, torch.arange(3000) % 70), 3),
    "too many nodes in reach": lambda: (
        torch.cat([with_a_hub(3000, torch.arange(800)), torch.full((2, 4000), 2999)], 1),
        3,
    ),
    "alone, with bitmaps": lambda: (graphs.random_edges(3000, 60_000), 3),
    "alone, all nodes": lambda: (graphs.random_edges(600, 800), 600),
    "alone, and then together": lambda: (graphs.random_edges(1000, 20_000, skew=2), 80),
    "a frontier past a batch of rows": lambda: (graphs.random_edges(20_000, 240_000), 2),
}


@pytest.mark.parametrize("max_per_hop", [None, 1, 50])
@pytest.mark.parametrize("route", ROUTES)
def test_targets_searched_one_at_a_time(instruction_set, route, max_per_hop):
    edge_index, num_targets = ROUTES[route]()
    options = {"edge_type": torch.randint(9, [edge_index.size(1)]), "max_per_hop": max_per_hop}
    assert_equals_reference("cpu", edge_index, 3, targets=torch.arange(num_targets), **options)


@pytest.mark.parametrize("num_targets", [0, 3, 200])
def test_few_targets_in_a_large_graph(threads, num_targets):
    edge_index = with_a_hub(70_000, torch.arange(500)).T.contiguous().T
    options = {"edge_type": torch.randint(9, [edge_index.size(1)]), "num_nodes": 70_000}
    assert_equals_reference("cpu", edge_index, 2, targets=torch.arange(num_targets), **options)


def test_a_frontier_of_thousands_among_a_million_nodes(instruction_set):
    """The first scans fold their marks, and the last one does not."""
    edge_index = with_a_hub(10**6, torch.arange(5000) * 199)[:, :300_000]
    hub = torch.stack([torch.arange(5000) * 199, torch.full([5000], 7)])
    edge_index = torch.cat([edge_index, hub, torch.tensor([[7], [999_999]])], 1)
    assert_equals_reference("cpu", edge_index, 3, targets=torch.tensor([999_999, 131_079]))


def cliques_among_molecules():
    edge_index = graphs.molecules(12)
    return torch.cat([edge_index, 100 + graphs.random_edges(50, 1500)], 1)


# See `SubgraphSearch`. The last two do not fit subgraphs everywhere, or at all.
LOCAL_GRAPHS = {
    "grid": lambda: (graphs.grid(17), 3),
    "shuffled grid": lambda: (torch.randperm(400)[graphs.grid(20)], 2),
    "molecules, to their ends": lambda: (graphs.molecules(8), 30),
    "a dense part": lambda: (cliques_among_molecules(), 3),
    "a long path": lambda: (torch.arange(8).unfold(0, 7, 1), 257),
}


@pytest.mark.parametrize("max_per_hop", [None, 3])
@pytest.mark.parametrize("name", LOCAL_GRAPHS)
@pytest.mark.parametrize("threads", [2], indirect=True)
def test_targets_searched_in_subgraphs(instruction_set, threads, routes, name, max_per_hop):
    assert_equals_reference("cpu", *LOCAL_GRAPHS[name](), max_per_hop=max_per_hop)
    assert ("together" if name in ("a dense part", "a long path") else "subgraphs") in routes()


@pytest.mark.parametrize(("route", "num_targets"), [("alone", 3), ("together", 2000)])
def test_few_targets_go_alone_and_overlapping_ones_together(routes, route, num_targets):
    edge_index, targets = graphs.random_edges(6000, 40_000), torch.arange(num_targets)
    hops = hop_partition(edge_index, 4, targets=targets)
    assert routes() == {route}
    assert_same_hops(hops[:3], hopgt.reference.hop_partition(edge_index, 4, targets=targets[:3]))


@pytest.mark.slow
def test_subgraphs_that_are_too_many_to_keep():
    """A ring's sets are known, and its repeated edges make each subgraph large."""
    node, targets = torch.arange(300), torch.arange(64).repeat(1500)
    hops = hop_partition(torch.stack([(node + 1) % 300, node]).repeat(1, 600), 2, targets=targets)
    for hop in range(3):
        assert torch.equal(hops.edge_index(hop)[0], targets + hop)


@pytest.mark.parametrize("max_per_hop", [None, 4])
def test_one_hop_with_repeats_loops_and_rows_of_every_length(instruction_set, max_per_hop):
    destination = torch.arange(300).repeat_interleave(torch.arange(300) % 20)
    source = (destination + torch.randint(-6, 7, destination.shape)) % 300
    assert_equals_reference("cpu", torch.stack([source, destination]), 1, max_per_hop=max_per_hop)


@pytest.mark.parametrize("num_nodes", [1, 30, 64, 65, 200, 257, 512, 513])
@given(
    sizes=st.tuples(st.integers(0, 700), st.integers(0, 4)),
    num_targets=st.sampled_from([None, 0, 1, 9, 70]),
    spare_nodes=st.sampled_from([None, 0, 3]),
    typed=st.sampled_from(["", "", "nodes", "edges", "nodes and edges"]),
)
def test_small_graphs(instruction_set, num_nodes, sizes, num_targets, spare_nodes, typed):
    num_edges, num_hops = sizes
    torch.manual_seed(num_edges)
    edge_index = graphs.random_edges(num_nodes, num_edges)
    edge_index = edge_index.T.contiguous().T if num_edges % 2 else edge_index
    edge_index = edge_index.int() if num_hops % 2 else edge_index
    options = {
        "targets": None if num_targets is None else torch.randint(num_nodes, [num_targets]),
        "num_nodes": None if spare_nodes is None else num_nodes + spare_nodes,
        "node_type": torch.randint(3, [num_nodes + (spare_nodes or 0)])
        if "nodes" in typed
        else None,
        "edge_type": torch.randint(500, [2 * num_edges])[::2] if "edges" in typed else None,
    }
    hops = pickle.loads(pickle.dumps(hop_partition(edge_index, num_hops, **options)))
    expected = hopgt.reference.hop_partition(edge_index, num_hops, **options)
    assert_same_hops(hops, expected)
    assert hops._num_node_types == expected._num_node_types
    assert hops._num_relations == expected._num_relations


@pytest.mark.parametrize("num_targets", [1, 2, 9, 16, 17, 32, 33])
def test_few_targets_among_many_edges(instruction_set, num_targets):
    edge_index = graphs.random_edges(5000, 15_003)
    targets = edge_index[1, torch.linspace(0, 15_002, num_targets).long()]
    assert_equals_reference("cpu", edge_index, 2, targets=targets)


@pytest.mark.parametrize("bad", [-1, -(2**32), 9, 2**31, 2**32 + 1, 2**63 - 1])
@pytest.mark.parametrize("place", [0, 77, -1])
def test_one_bad_index_in_a_small_graph(instruction_set, place, bad):
    edge_index = torch.ones(2, 101, dtype=torch.int64)
    edge_index.view(-1)[place] = bad
    with pytest.raises(IndexError, match=rf"\[0, 9\), got {bad}"):
        hop_partition(edge_index, 1, num_nodes=9)


@pytest.mark.parametrize(("bad", "message"), [(-1, "got -1"), (9, r"\[0, 9\), got 9")])
@pytest.mark.parametrize("place", [0, 2**16 - 1, 2**16, -1])
def test_one_bad_index_among_many(instruction_set, place, bad, message):
    edge_index = torch.zeros(2, 70_001, dtype=torch.int64)
    edge_index.view(-1)[place] = bad
    with pytest.raises(IndexError, match=message):
        hop_partition(edge_index, 1, num_nodes=9)


def test_paths_run_toward_the_target(search_device):
    hops = hop_partition(PATH.to(search_device), 2)
    assert hops.neighbors(2, 2).tolist() == [0]
    assert hops.neighbors(0, 1).tolist() == []


def test_a_node_belongs_to_its_shortest_path_only(search_device):
    triangle = graphs.undirected(torch.tensor([[0, 1, 2], [1, 2, 0]]))
    hops = hop_partition(triangle.to(search_device), 2)
    assert [hops.neighbors(0, k).tolist() for k in range(3)] == [[0], [1, 2], []]


def test_parallel_edges_keep_the_smallest_relation(search_device):
    edge_index = torch.tensor([[1, 1, 0, 2], [0, 0, 0, 0]], device=search_device)
    hops = hop_partition(edge_index, 1, edge_type=edge_index.new_tensor([5, 3, 0, 4]))
    assert hops.edge_index(1).tolist() == [[1, 2], [0, 0]]
    assert hops.edge_type.tolist() == [3, 4]


def test_empty_graph(search_device):
    hops = hop_partition(torch.empty(2, 0, dtype=torch.long, device=search_device), 2)
    assert hops.counts.shape == (0, 3)
    assert hops.edge_index(2).shape == (2, 0)


def test_samples_are_uniform():
    star = torch.stack([torch.arange(1, 21), torch.zeros(20, dtype=torch.long)])
    hops = hop_partition(star, 1, targets=torch.zeros(20_000, dtype=torch.long), max_per_hop=5)
    share = hops.edge_index(1)[0].bincount()[1:] / 20_000
    assert (share - 0.25).abs().max() < 0.015


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("dblp", [19_645, 106_946, 19_617_513, 25_053_757]),
        ("acm", [17_426, 4_359_766, 8_450_327, 5_648_858]),
        ("acm-hgb", [279_213, 9_644_446, 23_172_845, 21]),
        ("freebase", [75_517, 257_542, 3_562_138, 2_430_038]),
        ("mutag", [22_915, 130_184, 7_512_846, 371_995]),
    ],
)
@pytest.mark.parametrize("step", [40, pytest.param(1, marks=pytest.mark.slow)])
def test_real_graphs_equal_scipy(name, pairs, step):
    graph = graphs.real(name)
    hops = hop_partition(graph.edge_index, 4, num_nodes=graph.num_nodes, targets=graph.labelled)
    assert hops.counts.sum(0)[1:].tolist() == pairs
    source, destination = graph.edge_index.int().numpy()
    reverse = coo_array((np.ones(len(source)), (destination, source)), (graph.num_nodes,) * 2)
    for rows in torch.arange(0, len(hops), step).split(256):
        part = hops[rows]
        distance = dijkstra(reverse.tocsr(), indices=part.targets.numpy(), unweighted=True, limit=4)
        for hop in range(5):
            assert np.array_equal(part.edge_index(hop).flip(0), np.nonzero(distance == hop))


@pytest.mark.parametrize(
    ("options", "error", "names"),
    [
        ({"edge_index": [[0], [1]]}, TypeError, "edge_index.*tensor.*list"),
        ({"edge_index": PATH.float()}, TypeError, "edge_index.*int64.*float32"),
        ({"edge_index": PATH[0]}, ValueError, r"edge_index.*\[2, E\].*\[2\]"),
        ({"edge_index": -PATH}, IndexError, "edge_index.*non-negative.*-2"),
        ({"edge_index": PATH * 2**31}, ValueError, "num_nodes.*at most"),
        ({"num_nodes": 2}, IndexError, r"edge_index.*\[0, 2\).*2"),
        ({"num_hops": -1}, ValueError, "num_hops.*-1"),
        ({"num_hops": 1.5}, TypeError, "num_hops.*1.5"),
        ({"num_hops": 10**12}, MemoryError, "targets.*max_per_hop"),
        ({"targets": torch.tensor([3]), "num_nodes": 3}, IndexError, "targets.*3"),
        ({"targets": torch.tensor([0], device="meta")}, ValueError, "targets.*cpu.*meta"),
        ({"node_type": torch.tensor([0, 0]), "num_nodes": 3}, ValueError, r"node_type.*\[3\]"),
        ({"node_type": torch.tensor([0, -1, 0])}, IndexError, "node_type.*-1"),
        ({"edge_type": torch.tensor([0])}, ValueError, r"edge_type.*\[2\]"),
        ({"max_per_hop": 0}, ValueError, "max_per_hop.*0"),
        ({"generator": 7}, TypeError, "generator.*7"),
    ],
)
def test_bad_arguments(options, error, names):
    with pytest.raises(error, match=names):
        hop_partition(**{"edge_index": PATH, "num_hops": 2, **options})


def test_a_partition_of_terabytes_is_refused_but_its_sample_is_not():
    leaves = torch.arange(1, 8_000_000)
    star = graphs.undirected(torch.stack([leaves, torch.zeros_like(leaves)]))
    with pytest.raises(MemoryError, match=r"targets.*max_per_hop"):
        hop_partition(star, 2)
    assert hop_partition(star, 2, targets=leaves[:2], max_per_hop=9).counts[0].tolist() == [1, 1, 9]


def test_the_threads_workspaces_fit_in_memory(monkeypatch, threads):
    """However small the result, each thread may need 250 bytes a node."""
    monkeypatch.setattr(
        sys.modules["hopgt.ops.searches.hop_partition"], "memory_limit", lambda _: 10**6
    )
    kernels = Mock(wraps=hopgt._native.cpu)
    monkeypatch.setattr(hopgt._native, "cpu", kernels)
    hop_partition(graphs.random_edges(1000, 4000), 2, num_nodes=1000, max_per_hop=2)
    for kernel in kernels.count_hops, kernels.fill_hops:
        assert kernel.call_args.args[-1] == min(threads, 2)
