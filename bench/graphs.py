"""The graphs of the sweeps, by name."""

from functools import cache

import torch
from torch_geometric.data import Data

import hopgt
from tests import graphs

_GENERATED = {
    "tiny": lambda: graphs.undirected(graphs.random_edges(30, 40)),
    "32 molecules": lambda: graphs.molecules(32),
    "4,096 molecules": lambda: graphs.molecules(4096),
    "grid": lambda: graphs.grid(300),
    "small grid": lambda: graphs.grid(70),
    "shuffled grid": lambda: torch.randperm(90_000)[graphs.grid(300)],
    "point cloud": lambda: hopgt.knn_graph(torch.randn(30_000, 3), 10),
    "small and dense": lambda: graphs.random_edges(100, 5000),
    "path": lambda: graphs.undirected(torch.arange(20_000).unfold(0, 19_999, 1)),
    "star": lambda: graphs.undirected(torch.arange(3000) * torch.tensor([[0], [1]])),
    "sparse": lambda: graphs.random_edges(30_000, 45_000),
    "random": lambda: graphs.random_edges(7000, 56_000),
    "dense": lambda: graphs.random_edges(700, 150_000),
    "hubs": lambda: graphs.random_edges(7000, 56_000, skew=5),
    "three edges a node": lambda: graphs.random_edges(30_000, 90_000),
    "a million edges": lambda: graphs.random_edges(100_000, 1_000_000, skew=2),
    "large": lambda: graphs.random_edges(200_000, 2_000_000),
    "large with hubs": lambda: graphs.random_edges(200_000, 2_000_000, skew=4),
    "huge": lambda: graphs.random_edges(2_000_000, 10_000_000),
    "bibliography": graphs.bibliography,
}


@cache
def load(name):
    """(edge_index, num_nodes, the nodes that a user would take as targets)"""
    if name not in _GENERATED:
        graph = graphs.real(name)
        return graph.edge_index, graph.num_nodes, graph.labelled
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        edge_index = _GENERATED[name]().contiguous()
    num_nodes = int(edge_index.max()) + 1
    return edge_index, num_nodes, torch.arange(4057 if name == "bibliography" else num_nodes)


@cache
def typed(name):
    """A `HeteroData` without features. A generated graph gets two node types and four relations."""
    edge_index, num_nodes, _ = load(name)
    if name in _GENERATED:
        node_type = torch.arange(num_nodes) % 2
        edge_type = 2 * node_type[edge_index[0]] + node_type[edge_index[1]]
    else:
        *_, node_type, edge_type = graphs.real(name)
    return Data(edge_index=edge_index, num_nodes=num_nodes).to_heterogeneous(node_type, edge_type)


def some(targets, count):
    """`count` of the targets in a random order, or else all of them."""
    if count is None:
        return targets
    return targets[torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))[:count]]
