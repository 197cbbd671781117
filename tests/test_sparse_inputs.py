"""Each accepted form of a graph. `.ci/sparse` runs this file with the real torch-sparse."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.transforms import ToSparseTensor

import hopgt
from hopgt.nn import GATv2Conv
from hopgt.transforms import AddHops
from tests.support import assert_close

NODES = 30  # The last few have no edges, so only a stated size can tell of them.


def coo(edges):
    values = torch.zeros(edges.size(1))  # A stored zero is an edge too.
    return torch.sparse_coo_tensor(edges.flip(0), values, (NODES, NODES), check_invariants=True)


def sparse_tensor(edges, size=(NODES, NODES), value=None):
    SparseTensor = pytest.importorskip("torch_sparse").SparseTensor
    return SparseTensor(row=edges[1], col=edges[0], value=value, sparse_sizes=size)


def csr32(edges):
    csr = coo(edges).to_sparse_csr()
    parts = csr.crow_indices().int(), csr.col_indices().int(), csr.values()
    return torch.sparse_csr_tensor(*parts, csr.shape, check_invariants=True)


# Each form, and the row of `edges` that it is stored by first.
FORMS = {
    "COO": (coo, None),
    "coalesced COO": (lambda edges: coo(edges).coalesce(), 1),
    "CSR": (lambda edges: coo(edges).to_sparse_csr(), 1),
    "int32 CSR": (csr32, 1),
    "CSC": (lambda edges: coo(edges).to_sparse_csc(), 0),
    "EdgeIndex": (lambda edges: EdgeIndex(edges, sparse_size=(NODES, NODES)), None),
    "SparseTensor": (sparse_tensor, 1),
}


@pytest.fixture
def edges():
    pairs = torch.randperm(26 * 26)[:70]
    return torch.stack([pairs // 26, pairs % 26])


@pytest.mark.parametrize("form", FORMS)
def test_partition_with_relations_in_storage_order(edges, form):
    make, major = FORMS[form]
    graph = make(edges)
    if major is not None:
        edges = edges[:, (edges[major] * NODES + edges[1 - major]).argsort()]
    edge_type = torch.arange(70)
    hops = hopgt.hop_partition(graph, 3, edge_type=edge_type)
    expected = hopgt.reference.hop_partition(edges, 3, num_nodes=NODES, edge_type=edge_type)
    assert hops.num_nodes == NODES
    assert torch.equal(hops.edge_type, expected.edge_type)
    for hop in range(4):
        assert torch.equal(hops.edge_index(hop), expected.edge_index(hop))


@pytest.mark.parametrize("form", FORMS)
def test_gatv2_conv(edges, form):
    layer, x = GATv2Conv(4, 3, heads=2), torch.randn(NODES, 4)
    assert_close(layer(x, FORMS[form][0](edges)), layer(x, edges))


@pytest.mark.parametrize(("loops", "edge_dim"), [(False, None), (True, None), (False, 2)])
def test_gatv2_conv_equals_pyg_on_a_rectangular_sparse_tensor(edges, loops, edge_dim):
    value = torch.randn(79, edge_dim) if edge_dim else None
    adj_t = sparse_tensor(torch.cat([edges, edges[:, :9]], 1), (NODES, 27), value)
    ours, theirs = (
        conv((4, 5), 3, heads=2, add_self_loops=loops, edge_dim=edge_dim)
        for conv in (GATv2Conv, pyg.GATv2Conv)
    )
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(27, 4), torch.randn(NODES, 5)
    outputs = [layer(x, adj_t) for layer in (ours, theirs)]
    assert_close(*outputs)
    sum(outputs).square().sum().backward()
    for actual, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(actual.grad, expected.grad, floor=1.0)


def test_hops_after_to_sparse_tensor(edges):
    """PyG picks torch-sparse where it is installed, and CSR elsewhere."""
    data = Data(edge_index=edges, edge_type=torch.arange(70), num_nodes=NODES)
    hops, expected = AddHops(2)(ToSparseTensor()(data)).hops, AddHops(2)(data).hops
    assert torch.equal(hops.edge_index(2), expected.edge_index(2))
    assert torch.equal(hops.edge_type, expected.edge_type)


def test_other_sparse_tensors_are_refused():
    with pytest.raises(TypeError, match="expected a COO, CSR or CSC matrix"):
        hopgt.hop_partition(torch.eye(4).to_sparse_bsr((2, 2)), 1)
    with pytest.raises(ValueError, match=r"expected a sparse matrix, got shape \[2, 2, 2\]"):
        hopgt.hop_partition(torch.ones(2, 2, 2).to_sparse(), 1)
