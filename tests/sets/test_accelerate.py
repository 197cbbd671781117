import copy
import logging
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
import torch_geometric.nn as pyg

import hopgt
from hopgt.data import generate_graph
from tests.graphs import random_edges
from tests.sets.conv_cases import assert_same, forbid_message_passing
from tests.support import assert_close


def gat(**options):
    return pyg.GAT(6, 8, num_layers=2, out_channels=3, heads=2, act="tanh", **options)


@pytest.mark.parametrize("v2", [False, True])
def test_a_model_keeps_its_parameters_hooks_and_results(caplog, v2):
    model, edge_index, calls = gat(v2=v2), random_edges(12, 40), []
    original, parameters = copy.deepcopy(model), list(model.parameters())
    model.convs[0].register_forward_hook(lambda *_: calls.append(1))
    with caplog.at_level(logging.INFO, "hopgt"):
        assert hopgt.accelerate(model) is model
    name = "GATv2Conv" if v2 else "GATConv"
    assert f"2 {name}" in caplog.text
    assert type(model.convs[0]) is getattr(hopgt.nn, name)
    assert type(original.convs[0]) is type(gat(v2=v2).convs[0]) is getattr(pyg, name)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(original.state_dict())
    forbid_message_passing(model)
    assert_same(model, original, lambda f, x: f(x, edge_index), torch.randn(12, 6))
    assert calls == [1]


def test_every_drop_in_is_swapped_and_still_has_pygs_code():
    data = generate_graph(100, 400)
    data["venue"].x = torch.randn(data["venue"].num_nodes, 3)
    x, edge_index = torch.randn(12, 4), random_edges(12, 40)
    heterogeneous = (-1, 4, data.metadata()), (data.x_dict, data.edge_index_dict)
    cases = dict.fromkeys(hopgt.nn.PYG_LAYERS, ((4, 3), (x, edge_index))) | {
        "HANConv": heterogeneous,
        "HGTConv": heterogeneous,
        "RGCNConv": ((4, 3, 2), (x, edge_index, torch.arange(40) % 2)),
    }
    del cases["DynamicEdgeConv"]  # PyG's needs pyg-lib.
    for name, (arguments, inputs) in cases.items():
        layer = getattr(pyg, name)(*arguments)
        expected = layer(*inputs)
        assert type(hopgt.accelerate(layer)) is getattr(hopgt.nn, name)
        torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(*inputs), expected)
        layer.register_message_forward_hook(lambda *_: None)
        torch.testing.assert_close(layer(*inputs), expected)


@pytest.mark.parametrize("when", ["before", "after"])
def test_to_hetero_and_lazy_sizes(when):
    data = generate_graph(100, 400)
    data["venue"].x = torch.randn(data["venue"].num_nodes, 3)
    model = pyg.GAT((-1, -1), 8, num_layers=2, heads=2, add_self_loops=False)
    model = pyg.to_hetero(hopgt.accelerate(model) if when == "before" else model, data.metadata())
    out = forbid_message_passing(hopgt.accelerate(model))(data.x_dict, data.edge_index_dict)
    assert out["paper"].shape == (data["paper"].num_nodes, 8)


def test_a_second_call_is_silent(recwarn):
    model = hopgt.accelerate(hopgt.accelerate(gat()))
    assert type(model.convs[1]) is hopgt.nn.GATConv
    assert not [warning for warning in recwarn if "accelerate" in str(warning.message)]


def test_a_subclass_is_left_and_nothing_to_swap_is_a_warning():
    layer = type("Mine", (pyg.GATConv,), {})(4, 3)
    with pytest.warns(UserWarning, match="no layer"):
        assert type(hopgt.accelerate(layer)).__name__ == "Mine"
    with pytest.raises(TypeError, match="Module, got dict"):
        hopgt.accelerate({})


def test_mamba_ssms_block(monkeypatch):
    """That package needs a GPU. Its block has the attributes of ours."""
    theirs = type("Mamba", (torch.nn.Module,), {})
    monkeypatch.setitem(
        sys.modules, "mamba_ssm.modules.mamba_simple", SimpleNamespace(Mamba=theirs)
    )
    layer, x = hopgt.nn.Mamba(8), torch.randn(2, 5, 8)
    expected, layer.__class__ = layer(x), theirs
    assert_close(hopgt.accelerate(layer)(x), expected)
