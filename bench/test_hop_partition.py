from functools import cache

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import hopgt
from bench.floor import Work
from tests import graphs


@cache
def make_case(name):
    """(edge_index, num_nodes, targets, num_hops)"""
    torch.manual_seed(0)
    if name == "grid":
        return graphs.grid(300), 90_000, torch.arange(90_000), 5
    if name == "shuffled grid":
        return torch.randperm(90_000)[graphs.grid(300)], 90_000, torch.arange(90_000), 5
    if name == "molecules":
        edge_index = graphs.molecules(4096)
        return edge_index, int(edge_index.max()) + 1, torch.arange(int(edge_index.max()) + 1), 5
    if name == "random":
        return graphs.random_edges(200_000, 2_000_000), 200_000, torch.arange(4096), 3
    if name == "bibliography":
        return graphs.bibliography(), 26_128, torch.arange(4057), 4
    graph = graphs.real(name)
    return graph.edge_index, graph.num_nodes, graph.labelled, 4


def ours(edge_index, num_nodes, targets, num_hops):
    hops = hopgt.hop_partition(edge_index, num_hops, num_nodes=num_nodes, targets=targets)
    return hops.counts.sum(0).tolist()


def scipy_product(edge_index, num_nodes, targets, num_hops):
    source, destination = edge_index.numpy()
    adjacency = sp.csr_array((np.ones(len(source), bool), (destination, source)), (num_nodes,) * 2)
    seen = frontier = sp.eye_array(num_nodes, dtype=bool, format="csr")[targets.numpy()]
    levels = [frontier]
    for hop in range(num_hops):
        frontier = (frontier @ adjacency) > seen
        levels.append(frontier)
        if hop + 1 < num_hops:
            seen = seen + frontier
    return [level.nnz for level in levels]


def graphblas_product(edge_index, num_nodes, targets, num_hops):
    gb = pytest.importorskip("graphblas")
    source, destination = edge_index.numpy()
    adjacency = gb.Matrix.from_coo(destination, source, True, nrows=num_nodes, ncols=num_nodes)
    frontier = gb.Matrix.from_coo(np.arange(len(targets)), targets.numpy(), True, ncols=num_nodes)
    seen, levels = frontier.dup(), [frontier]
    for hop in range(num_hops):
        frontier = frontier.mxm(adjacency, gb.semiring.any_pair[bool]).new(mask=~seen.S)
        levels.append(frontier)
        if hop + 1 < num_hops:
            seen(frontier.S) << True
    return [level.nvals for level in levels]


CONTENDERS = {"hopgt": ours, "SciPy": scipy_product, "graphblas": graphblas_product}


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize(
    "name", ["dblp", "freebase", "grid", "shuffled grid", "molecules", "random"]
)
def test_partition(measure, name, contender):
    case = make_case(name)
    pairs = measure(f"hop_partition, {name}", contender, lambda: CONTENDERS[contender](*case))
    assert pairs == (scipy_product if contender == "hopgt" else ours)(*case)


def adjacency_matrix(edge_index, num_nodes):
    """Sparse, with a row per source."""
    ones = torch.ones(edge_index.size(1), device=edge_index.device)
    shape = num_nodes, num_nodes
    return torch.sparse_coo_tensor(edge_index, ones, shape, check_invariants=False).coalesce()


def dense_frontiers(adjacency, targets, num_hops):
    """A product a hop, on a [nodes, targets] mask."""
    frontier = torch.arange(adjacency.size(0), device=targets.device)[:, None] == targets
    seen, levels = frontier.clone(), [frontier]
    for _ in range(num_hops):
        frontier = ((adjacency @ frontier.to(adjacency.dtype)) > 0) > seen
        seen |= frontier
        levels.append(frontier)
    return levels


def sparse_times_dense(edge_index, num_nodes, targets, num_hops):
    adjacency = adjacency_matrix(edge_index, num_nodes).to_sparse_csr()
    return dense_frontiers(adjacency, targets, num_hops)


def tensor_core_product(edge_index, num_nodes, targets, num_hops):
    padded = -(-num_nodes // 64) * 64
    adjacency = edge_index.new_zeros(padded, padded, dtype=torch.bfloat16)
    adjacency[edge_index[0], edge_index[1]] = 1
    padding = targets.new_full([-len(targets) % 64], -1)
    return dense_frontiers(adjacency, torch.cat([targets, padding]), num_hops)


def sparse_times_sparse(edge_index, num_nodes, targets, num_hops):
    """Gives the nodes within each distance, which spares it a difference of sparse matrices."""
    loops = torch.arange(num_nodes, device=targets.device).expand(2, -1)
    step = adjacency_matrix(torch.cat([edge_index.flip(0), loops], 1), num_nodes)
    balls = [adjacency_matrix(loops, num_nodes).index_select(0, targets).coalesce()]
    for _ in range(num_hops):
        balls.append(torch.sparse.mm(balls[-1], step))
    return balls


def sizes_of_levels(levels):
    if levels[0].is_sparse:
        return np.diff([0, *(ball._nnz() for ball in levels)]).tolist()
    return [int(level.count_nonzero()) for level in levels]


# A dense frontier or matrix of the larger graphs would fill the device.
GPU_PEERS = {
    "bibliography": [sparse_times_dense, tensor_core_product],
    "dblp": [sparse_times_dense, tensor_core_product],
    "random": [sparse_times_dense, sparse_times_sparse],
    "grid": [sparse_times_sparse],
    "molecules": [sparse_times_sparse],
}


@pytest.mark.parametrize(
    ("name", "peer"), [(name, peer) for name, peers in GPU_PEERS.items() for peer in [None, *peers]]
)
def test_partition_on_a_gpu(measure, gpu, name, peer):
    edge_index, num_nodes, targets, num_hops = make_case(name)
    expected = ours(edge_index, num_nodes, targets, num_hops)
    edge_index, targets = edge_index.to(gpu), targets.to(gpu)
    case = f"hop_partition on a GPU, {name}"

    def partition():
        return hopgt.hop_partition(edge_index, num_hops, num_nodes=num_nodes, targets=targets)

    if peer is None:
        hops = measure(case, "hopgt", partition, Work(edge_index.nbytes + partition().nbytes))
        assert hops.counts.sum(0).tolist() == expected
    else:
        contender = peer.__name__.replace("_", " ")
        levels = measure(case, contender, lambda: peer(edge_index, num_nodes, targets, num_hops))
        assert sizes_of_levels(levels) == expected
