"""`hopgt.nn.GATv2Conv` against PyG's layer. test_convs.py has what all drop-ins share."""

from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg

from hopgt.nn import GATv2Conv
from tests.graphs import random_edges
from tests.sets import conv_cases
from tests.sets.conv_cases import adjacency, assert_same, forbid_message_passing
from tests.support import assert_close

twins = partial(conv_cases.twins, "GATv2Conv")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_self_loops": False},
        {"concat": False, "residual": True},
        {"share_weights": True, "bias": False, "negative_slope": 0.05},
        {"edge_dim": 1, "add_self_loops": False, "aggr": "add"},
        *({"edge_dim": 3, "fill_value": fill} for fill in ("mean", "max", 0.5, torch.ones(3))),
    ],
    ids=str,
)
@pytest.mark.parametrize("bipartite", [False, True])
def test_equals_pyg(options, bipartite):
    target_width = 4 if bipartite and "share_weights" not in options else 6
    ours, theirs = twins((6, target_width) if bipartite else 6, 5, heads=3, **options)
    edge_index = random_edges(20, 90, skew=2.0)
    inputs = [torch.randn(25, 6), torch.randn(21, target_width)]
    if "edge_dim" in options:
        inputs.append(torch.randn(90, options["edge_dim"]).squeeze(1))

    def call(layer, source, target, *edge_attr):
        return layer((source, target) if bipartite else source, edge_index, *edge_attr)

    assert_same(forbid_message_passing(ours), theirs, call, *inputs)


@pytest.mark.parametrize("hooked", [False, True])
def test_many_rows_and_fixed_edge_features(instruction_set, monkeypatch, hooked):
    """The projections then have their own kernel, and `edge_attr` gets no gradient."""
    monkeypatch.setattr("hopgt.ops.linear._beats_torch", lambda: True)
    ours, theirs = twins(6, 25, heads=3, edge_dim=5)
    for layer in (ours, theirs) if hooked else ():
        layer.lin_r.register_forward_hook(lambda module, inputs, out: 2 * out)
    edge_index, edge_attr = random_edges(600, 1500), torch.randn(1500, 5)

    def call(layer, x):
        return layer(x, edge_index, edge_attr.to(x))

    assert_same(forbid_message_passing(ours), theirs, call, torch.randn(600, 6))


def test_repeated_matrix_entries_are_one_edge():
    layer, x, matrix = GATv2Conv(4, 3), torch.randn(12, 4), adjacency(random_edges(12, 90))
    assert_close(layer(x, matrix), layer(x, matrix.to_sparse_csr()))


@pytest.mark.parametrize("loops", [False, True])
def test_edge_into_a_destination_past_the_sources(float_device, loops):
    ours, _ = twins((4, 4), 3, edge_dim=2, add_self_loops=loops)
    theirs = pyg.GATv2Conv((4, 4), 3, edge_dim=2, add_self_loops=False)
    theirs.load_state_dict(ours.state_dict())

    def call(layer, source, target, edge_attr):
        edge_index = torch.tensor([[0], [2]], device=source.device)
        if loops and layer is theirs:  # PyG cannot add these loops itself.
            edge_index = torch.tensor([[0, 0, 1], [2, 0, 1]])
            edge_attr = torch.cat([edge_attr, edge_attr.new_zeros(2, 2)])
        return layer((source, target), edge_index, edge_attr)

    inputs = torch.randn(2, 4), torch.randn(3, 4), torch.randn(1, 2)
    assert_same(ours.to(float_device), theirs, call, *inputs)


def test_a_lazy_or_hooked_edge_projection_is_called():
    layer = GATv2Conv(4, 3, edge_dim=-1, add_self_loops=False)
    inputs = torch.randn(9, 4), random_edges(9, 30), torch.randn(30, 2)
    plain = layer(*inputs)
    assert_close(layer(*inputs), plain)
    layer.lin_edge.register_forward_hook(lambda _, __, out: 0 * out)
    assert_close(layer(*inputs), layer(*inputs[:2]))


@pytest.mark.parametrize("bias", [False, True])
def test_autocast(bias):
    ours, theirs = twins(8, 8, heads=2, edge_dim=2, bias=bias)
    inputs = torch.randn(30, 8), random_edges(30, 200), torch.randn(200, 2)
    with torch.autocast("cpu", torch.bfloat16):
        out = ours(*inputs)
        assert out.dtype == theirs(*inputs).dtype
    expected = theirs(*inputs)
    assert_close(out, expected, tolerance=1.6e-2)
    out.square().sum().backward()
    expected.square().sum().backward()
    assert_close(ours.lin_l.weight.grad, theirs.lin_l.weight.grad, tolerance=3.2e-2)


def test_float16_autocast_computes_in_float32_on_the_cpu():
    layer, x, edge_index = GATv2Conv(8, 8, heads=2), torch.randn(30, 8).half(), random_edges(30, 99)
    with torch.autocast("cpu", torch.float16):
        out = layer(x, edge_index)
    assert torch.equal(out, layer(x.float(), edge_index))


@pytest.mark.parametrize("loops", [False, True])
def test_compiles_to_one_graph_for_all_sizes(loops):
    ours, theirs = twins(4, 3, heads=2, edge_dim=2, add_self_loops=loops)
    torch.compiler.reset()
    ours.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    # Torch 2.8 needs the second setting to drop self-loops inside a graph.
    with torch._dynamo.config.patch(
        error_on_recompile=True, capture_dynamic_output_shape_ops=loops
    ):
        for nodes, edges in ((12, 40), (17, 61)):
            edge_index = random_edges(nodes, edges)
            assert_same(
                ours,
                theirs,
                lambda layer, x, edge_attr, edge_index=edge_index: layer(x, edge_index, edge_attr),
                torch.randn(nodes, 4),
                torch.randn(edges, 2),
            )


def test_the_destinations_need_features():
    with pytest.raises(ValueError, match="got None"):
        GATv2Conv(4, 3)((torch.ones(3, 4), None), torch.tensor([[0], [1]]))
