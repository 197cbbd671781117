import pytest
import torch

import hopgt
from hopgt.checks import FLOAT_DTYPES
from tests.graphs import random_edges
from tests.sets.attention_cases import (
    assert_equals_reference,
    dense_hops,
    interpreted,
    off_the_kink,
)

REDUCTIONS = ["sum", "mean", "max", "min"]


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("shape", "weighted"), [((), True), ((2, 8), False), ((150,), True)])
def test_edges(float_device, reduce, shape, weighted):
    """The values are coarse, so many tie."""
    inputs = {"x": off_the_kink(30, *shape), "bias": off_the_kink(30, *shape)}
    inputs |= {"weight": off_the_kink(200)} if weighted else {}
    edges = hopgt.prepare_edges(random_edges(25, 200, skew=3))
    assert_equals_reference("aggregate", inputs, float_device, sets=edges, reduce=reduce)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("width", [3, 64])
def test_lists_and_bitmaps(float_device, reduce, width):
    hops = dense_hops()
    inputs = {"x": off_the_kink(hops.num_nodes, width)}
    assert_equals_reference("aggregate", inputs, float_device, sets=hops, reduce=reduce)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("nodes", [300, 20_000])
def test_hubs_on_any_number_of_threads(threads, reduce, nodes):
    inputs = {"x": off_the_kink(nodes, 5), "weight": off_the_kink(60_000)}
    edge_index = random_edges(nodes, 60_000, skew=6)
    assert_equals_reference("aggregate", inputs, "cpu", sets=edge_index, reduce=reduce)
    hops = hopgt.hop_partition(edge_index, 3, num_nodes=nodes, targets=torch.arange(20))
    assert_equals_reference("aggregate", {"x": inputs["x"]}, "cpu", sets=hops, reduce=reduce)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_dtypes(float_device, dtype, reduce):
    options = {"sets": random_edges(9, 40), "reduce": reduce}
    assert_equals_reference("aggregate", {"x": off_the_kink(9, 5)}, float_device, dtype, **options)


@pytest.mark.parametrize(
    ("reduce", "result", "gradient"),
    [
        ("sum", 2, [1, 2, 1]),
        ("mean", 0.5, [0.25, 0.5, 0.25]),
        ("max", 2, [0, 0, 1]),
        ("min", 0, [1 / 3, 2 / 3, 0]),
    ],
)
def test_by_hand(float_device, reduce, result, gradient):
    x = torch.tensor([0.0, 0.0, 2.0], device=float_device, requires_grad=True)
    z = hopgt.aggregate(x, torch.tensor([[0, 1, 1, 2], [1] * 4], device=float_device), reduce)
    z.sum().backward()
    assert z.tolist() == [0, result, 0]
    assert x.grad.tolist() == pytest.approx(gradient)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_number_spoils_only_its_sets(float_device, reduce, value):
    for sets in [random_edges(70, 200), dense_hops()][: 1 if interpreted() else 2]:
        x, sets = torch.randn(70, 4, device=float_device), sets.to(float_device)
        x[5, 1] = value
        expected = hopgt.reference.aggregate(x, sets, reduce)
        torch.testing.assert_close(hopgt.aggregate(x, sets, reduce), expected, equal_nan=True)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_nothing_to_reduce(float_device, shape):
    inputs, edge_index = {"x": torch.ones(shape)}, random_edges(shape[0], shape[0])
    assert_equals_reference("aggregate", inputs, float_device, sets=edge_index)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reduce": "mul"}, ValueError, "reduce to be one of"),
        ({"x": torch.ones(3).long()}, TypeError, "x to have dtype"),
        ({"weight": torch.ones(2)}, ValueError, r"weight to have shape \[1\]"),
        ({"bias": torch.ones(5)}, ValueError, "bias"),
        ({"sets": torch.tensor([[3], [0]])}, IndexError, r"edge_index\[0\]"),
        ({"sets": hopgt.hop_partition(torch.tensor([[0], [1]]), 1)}, ValueError, "x to have a row"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        hopgt.aggregate(**{"x": torch.ones(3, 2), "sets": torch.tensor([[0], [1]])} | change)
