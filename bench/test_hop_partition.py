"""The hop partition, beside sparse and dense matrix products. Each starts from `edge_index`."""

from dataclasses import dataclass
from functools import lru_cache, partial

import pytest
import torch
from torch_geometric.data import Data

import hopgt
from bench import cases, graphs, partition_peers
from bench.cases import sweep
from bench.floor import Work

SCIPY, GRAPHBLAS, DENSE, MASKS = "SciPy", "graphblas", "dense product", "edge masks"
SPARSE_DENSE, SPARSE_SPARSE, TENSOR_CORES = "sparse × dense", "sparse × sparse", "tensor cores"
IGRAPH = "igraph, counting only"
PEERS = {
    SCIPY: partition_peers.scipy_product,
    GRAPHBLAS: partition_peers.graphblas_product,
    DENSE: partition_peers.dense_product,
    MASKS: partition_peers.edge_masks,
    SPARSE_DENSE: partition_peers.sparse_times_dense,
    SPARSE_SPARSE: partition_peers.sparse_times_sparse,
    TENSOR_CORES: partition_peers.tensor_core_product,
}


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    """The peers neither sample nor keep types, so they do less where hopgt does."""

    peers: tuple[str, ...] = (IGRAPH, GRAPHBLAS, SCIPY)
    graph: str = "random"
    targets: int | None = None
    hops: int = 3
    max_per_hop: int | None = None
    typed: bool = False
    strided: bool = False
    transform: bool = False


def on_a_gpu(*peers, **axes):
    """A dense frontier or matrix of the larger graphs would fill the device."""
    return Case(device="cuda", peers=peers, **axes)


CASES = {
    "DBLP, 4 hops": Case(graph="dblp", hops=4, peers=(IGRAPH, GRAPHBLAS), headline=True),
    "300 × 300 grid, 5 hops": Case(graph="grid", hops=5, headline=True),
    "4,096 molecules, 5 hops": Case(graph="4,096 molecules", hops=5, headline=True),
    "Freebase, 4 hops": Case(graph="freebase", hops=4),
    "base: 7,000 nodes, 56,000 random edges, 3 hops": Case(),
    "tiny: 30 nodes": Case(graph="tiny", peers=(DENSE, SCIPY)),
    "tiny: 3 targets of 100 nodes, 5,000 edges": Case(
        graph="small and dense", targets=3, peers=(DENSE, MASKS)
    ),
    "tiny, with node and edge types": Case(graph="tiny", typed=True, peers=(DENSE, SCIPY)),
    "tiny, strided int32": Case(graph="tiny", strided=True, peers=(DENSE, SCIPY)),
    "32 molecules": Case(graph="32 molecules"),
    "1 target of 7,000 nodes, 2 hops": Case(targets=1, hops=2, peers=(MASKS, SCIPY)),
    "large: 4,096 targets of 200,000 nodes": Case(graph="large", targets=4096),
    "large with hubs, 256 targets": Case(graph="large with hubs", targets=256, peers=(GRAPHBLAS,)),
    "huge: 1 target of 2 million nodes": Case(graph="huge", targets=1, peers=(MASKS, SCIPY)),
    "huge: 64 targets": Case(graph="huge", targets=64, peers=(SCIPY,)),
    "sparse: 1.5 edges a node": Case(graph="sparse"),
    "dense: 200 edges a node": Case(graph="dense", peers=(DENSE, GRAPHBLAS)),
    "hubs": Case(graph="hubs", hops=2),
    "a star of 3,000 nodes": Case(graph="star", hops=2),
    "grid with shuffled ids, 5 hops": Case(graph="shuffled grid", hops=5, peers=(GRAPHBLAS,)),
    "a path of 20,000 nodes, 40 hops": Case(graph="path", hops=40),
    "10 neighbours of 30,000 points in 3-D": Case(graph="point cloud"),
    "1 hop": Case(hops=1),
    "1 hop on the grid": Case(graph="grid", hops=1),
    "2 hops": Case(hops=2),
    "32 sampled of each set": Case(max_per_hop=32),
    "node and edge types": Case(typed=True),
    "strided int32": Case(strided=True),
    "one thread": Case(threads=1),
    "AddHops, tiny": Case(graph="tiny", transform=True, peers=(DENSE, SCIPY)),
    "AddHops, base": Case(transform=True),
    "GPU, bibliography": on_a_gpu(SPARSE_DENSE, TENSOR_CORES, graph="bibliography", hops=4),
    "GPU, DBLP": on_a_gpu(SPARSE_DENSE, TENSOR_CORES, graph="dblp", hops=4),
    "GPU, large": on_a_gpu(SPARSE_DENSE, SPARSE_SPARSE, graph="large", targets=4096),
    "GPU, grid": on_a_gpu(SPARSE_SPARSE, graph="grid", hops=5),
    "GPU, 4,096 molecules": on_a_gpu(SPARSE_SPARSE, graph="4,096 molecules", hops=5),
}


def problem(case, device):
    edge_index, num_nodes, targets = graphs.load(case.graph)
    if case.strided:
        edge_index = edge_index.T.int().contiguous().T
    targets = graphs.some(targets, case.targets)
    return edge_index.to(device), num_nodes, targets.to(device), case.hops


def with_hopgt(case, edge_index, num_nodes, targets, num_hops):
    options = {"num_nodes": num_nodes, "max_per_hop": case.max_per_hop}
    if len(targets) < num_nodes:
        options["targets"] = targets
    if case.typed:
        options["node_type"] = torch.randint(4, [num_nodes])
        options["edge_type"] = torch.randint(6, [edge_index.size(1)])
    return partial(hopgt.hop_partition, edge_index, num_hops, **options)


@lru_cache(1)
def expected(case):
    """The exact partition. Its first rows are checked with SciPy, and its sizes by each peer."""
    edge_index, num_nodes, targets, num_hops = problem(case, "cpu")
    hops = hopgt.hop_partition(edge_index, num_hops, num_nodes=num_nodes, targets=targets)
    levels = partition_peers.scipy_product(edge_index, num_nodes, targets[:8], num_hops)
    for hop, level in enumerate(levels):
        row, member = level.sorted_indices().nonzero()
        assert hops[:8].edge_index(hop).tolist() == [member.tolist(), row.tolist()]
    return hops


def as_transform(partition):
    """A peer gets the same wrapper, which copies the graph."""

    class Transform(hopgt.transforms.BaseTransform):
        def forward(self, data):
            data.hops = partition(data.edge_index, data.num_nodes)
            return data

    return Transform()


@sweep("hop partition", CASES)
def test_partition(case, contender, measure):
    edge_index, num_nodes, targets, num_hops = arguments = problem(case, case.device)
    exact, peer = expected(case), PEERS.get(contender)
    if contender == IGRAPH:  # It is given its graph for free.
        graph = pytest.importorskip("igraph").Graph(num_nodes, edge_index.T.numpy(), directed=True)
        sizes = measure(partial(graph.neighborhood_size, targets.tolist(), num_hops, "in"))
        assert sizes == exact.counts.sum(1).tolist()
        return
    run = partial(peer, *arguments) if peer else with_hopgt(case, *arguments)
    if case.transform:
        transform = hopgt.transforms.AddHops(num_hops)
        if peer:
            transform = as_transform(lambda *graph: peer(*graph, targets, num_hops))
        run = partial(transform, Data(edge_index=edge_index, num_nodes=num_nodes))
    result = measure(run, Work(edge_index.nbytes + (0 if case.max_per_hop else exact.nbytes)))
    result = result.hops if case.transform else result
    if peer:
        assert partition_peers.sizes_of_levels(result) == exact.counts.sum(0).tolist()
    elif case.max_per_hop:
        assert torch.equal(result.counts, exact.counts.clamp(max=case.max_per_hop))
    else:
        assert all(map(torch.equal, result.to("cpu")._sets, exact._sets))
