from functools import cache

import graphblas as gb
import numpy as np
import pytest
import scipy.sparse as sp
import torch

import hopgt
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
