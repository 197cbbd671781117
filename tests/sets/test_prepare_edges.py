import pytest
import torch
from torch_geometric import EdgeIndex

import hopgt
from tests.graphs import random_edges
from tests.support import assert_close


def test_it_keeps_the_edges_and_is_a_copy(float_device):
    edge_index, x = random_edges(9, 40).to(float_device), torch.randn(9, 3, device=float_device)
    edges, given = hopgt.prepare_edges(edge_index, 9), edge_index.clone()
    edge_index.zero_()
    assert (edges.size, edges.num_edges) == ((9, 9), 40)
    assert torch.equal(edges.edge_index, given)
    assert_close(hopgt.aggregate(x, edges.to(float_device)), hopgt.reference.aggregate(x, given))


def test_a_plain_tensor_is_read_anew_in_each_call():
    edge_index, x = torch.tensor([[0], [1]]), torch.tensor([1.0, 2.0])
    assert hopgt.aggregate(x, edge_index).tolist() == [0, 1]
    edge_index.numpy()[:] = [[1], [0]]  # Torch cannot see this change.
    assert hopgt.aggregate(x, edge_index).tolist() == [2, 0]


def test_a_stated_size_is_exact_and_an_inferred_one_is_a_least_size():
    edge_index = torch.tensor([[0, 2], [1, 1]])
    stated, inferred = hopgt.prepare_edges(edge_index, 3), hopgt.prepare_edges(edge_index)
    assert hopgt.aggregate(torch.arange(4.0), inferred).tolist() == [0, 1, 0, 0]
    for edges, nodes in (stated, 4), (stated, 2), (inferred, 2):
        with pytest.raises(ValueError, match="edge_index to be prepared for the size"):
            hopgt.nn.GATConv(1, 1)(torch.ones(nodes, 1), edges)
    assert hopgt.aggregate(torch.ones(3), hopgt.prepare_edges(edge_index, (3, 7))).shape == (7,)


@pytest.mark.parametrize("order", ["row", "col"])
def test_the_cache_of_an_edge_index_saves_the_sort(float_device, order):
    edges = EdgeIndex(random_edges(9, 40).to(float_device), sparse_size=(9, 9))
    edges = edges.sort_by(order)[0].fill_cache_()
    x, weight = torch.randn(9, 3, device=float_device), torch.randn(40, device=float_device)
    with torch.autograd.profiler.profile() as profile:
        actual = hopgt.aggregate(x, edges, weight=weight)
    assert not [event for event in profile.function_events if event.name == "aten::sort"]
    assert_close(actual, hopgt.reference.aggregate(x, edges.as_tensor(), weight=weight))


def test_edges_prepared_in_inference_mode_serve_training():
    with torch.inference_mode():
        edges = hopgt.prepare_edges(random_edges(9, 40))
        hopgt.aggregate(torch.ones(10), edges)
    x = torch.ones(10, requires_grad=True)
    hopgt.aggregate(x, edges, "sum").sum().backward()
    assert x.grad.sum() == 40


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"edge_index": torch.tensor([[0], [-1]])}, IndexError, r"edge_index\[1\]"),
        ({"edge_index": torch.ones(2, 1)}, TypeError, "edge_index to have dtype"),
        ({"edge_index": torch.ones(3, 1).long()}, ValueError, r"edge_index.*\[2, E\]"),
        ({"size": (2, 5)}, IndexError, r"edge_index\[0\].*\[0, 2\)"),
        ({"size": (3, 3, 3)}, ValueError, "size"),
        ({"size": -1}, ValueError, "size"),
        ({"size": 2**31}, ValueError, "size"),
        ({"edge_type": torch.tensor([-1])}, IndexError, "edge_type"),
        ({"edge_type": torch.tensor([0, 0])}, ValueError, "edge_type"),
    ],
)
def test_bad_input(float_device, change, error, message):
    arguments = {"edge_index": torch.tensor([[2], [1]])} | change
    arguments = {k: x.to(float_device) if torch.is_tensor(x) else x for k, x in arguments.items()}
    with pytest.raises(error, match=message):
        hopgt.prepare_edges(**arguments)
