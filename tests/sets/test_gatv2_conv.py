"""`hopgt.nn.GATv2Conv` against PyG's layer with the same state dict."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.explain.algorithm.utils import set_masks

import hopgt
from hopgt.data import generate_graph
from hopgt.nn import GATv2Conv
from tests.graphs import random_edges
from tests.support import assert_close


def twins(*args, **options):
    ours, theirs = GATv2Conv(*args, **options), pyg.GATv2Conv(*args, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_same(ours, theirs, call, *inputs):
    """Compares `call(layer, *inputs)` and all its gradients with PyG's in float64."""
    results = []
    for layer, dtype in ((ours, torch.float32), (theirs.double(), torch.float64)):
        device = next(layer.parameters()).device
        leaves = [x.to(device, dtype).detach().requires_grad_() for x in inputs]
        out = call(layer, *leaves)
        weights = torch.arange(out.numel(), device=device).cos().view_as(out)
        wanted = [*leaves, *layer.parameters()]
        grads = torch.autograd.grad((out * weights).sum(), wanted, materialize_grads=True)
        results.append([out, *grads])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, floor=1.0)


def forbid_message_passing(layer):
    layer.propagate = None
    return layer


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


@pytest.mark.parametrize(
    "form",
    [
        lambda edges: edges.int(),
        lambda edges: edges.t().contiguous().t(),
        lambda edges: edges[:, :0],
        lambda edges: edges[:, edges[0] != edges[1]],
        lambda edges: EdgeIndex(edges).sort_by("col")[0],
        lambda edges: adjacency(edges).coalesce(),
        lambda edges: adjacency(edges).to_sparse_csr(),
    ],
    ids=["int32", "strided", "no edges", "no loops", "EdgeIndex", "COO", "CSR"],
)
@pytest.mark.parametrize("loops", [False, True])
def test_forms_of_edge_index(form, loops):
    ours, theirs = twins(4, 3, heads=2, add_self_loops=loops)
    graph = form(random_edges(12, 50))
    theirs.register_forward_pre_hook(
        lambda _, args: (args[0], args[1].long()) if args[1].dtype == torch.int32 else args
    )
    assert_same(
        forbid_message_passing(ours), theirs, lambda layer, x: layer(x, graph), torch.randn(12, 4)
    )


def adjacency(edges, values=None):
    values = torch.ones(edges.size(1)) if values is None else values
    size = 12, 12, *values.shape[1:]
    return torch.sparse_coo_tensor(edges.flip(0), values, size, check_invariants=True)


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


def test_each_kernel(float_device):
    ours, theirs = twins(4, 16, heads=2, edge_dim=2)
    edge_index = random_edges(9, 30)
    assert_same(
        ours.to(float_device),
        theirs,
        lambda layer, x, edge_attr: layer(x, edge_index.to(x.device), edge_attr),
        torch.randn(9, 4),
        torch.randn(30, 2),
    )


def test_a_lazy_or_hooked_edge_projection_is_called():
    layer = GATv2Conv(4, 3, edge_dim=-1, add_self_loops=False)
    inputs = torch.randn(9, 4), random_edges(9, 30), torch.randn(30, 2)
    plain = layer(*inputs)
    assert_close(layer(*inputs), plain)
    layer.lin_edge.register_forward_hook(lambda _, __, out: 0 * out)
    assert_close(layer(*inputs), layer(*inputs[:2]))


def test_no_nodes():
    assert GATv2Conv(4, 3, heads=2)(torch.empty(0, 4), random_edges(0, 0)).shape == (0, 6)


class TwoLayers(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.first = conv((-1, -1), 4, heads=2, add_self_loops=False)
        self.second = conv(-1, 3, add_self_loops=False, residual=True)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


@pytest.mark.parametrize(
    "build",
    [
        lambda conv, types: pyg.to_hetero(TwoLayers(conv), types),
        lambda conv, types: pyg.HeteroConv(
            {name: conv((-1, -1), 4, heads=2, add_self_loops=False) for name in types[1]}
        ),
    ],
    ids=["to_hetero", "HeteroConv"],
)
def test_lazy_heterogeneous_models(build):
    data = generate_graph(100, 400)
    data["venue"].x = torch.randn(data["venue"].num_nodes, 3)
    ours, theirs = (build(conv, data.metadata()) for conv in (GATv2Conv, pyg.GATv2Conv))
    theirs(data.x_dict, data.edge_index_dict)
    ours(data.x_dict, data.edge_index_dict)
    ours.load_state_dict(theirs.state_dict())
    for layer in ours.modules():
        if isinstance(layer, pyg.GATv2Conv):
            forbid_message_passing(layer)

    def call(model, *xs):
        out = model(dict(zip(data.node_types, xs, strict=True)), data.edge_index_dict)
        return torch.cat([out[name] for name in data.node_types])

    assert_same(ours, theirs, call, *data.x_dict.values())


@pytest.mark.parametrize(
    "case", ["weights", "mean", "flow", "explain", "hook", "subclass", "sparse features"]
)
def test_calls_that_pyg_serves(case):
    options = {
        "mean": {"aggr": "mean"},
        "flow": {"flow": "target_to_source"},
        "sparse features": {"edge_dim": 2},
    }
    pyg.GATv2Conv(1, 1)  # PyG's class has its generated code by now, as in a mixed model.
    ours, theirs = twins(4, 3, heads=2, add_self_loops=False, **options.get(case, {}))
    x, edge_index, mask = torch.randn(12, 4), random_edges(12, 40), torch.randn(40)
    plain = theirs(x, edge_index)
    if case == "sparse features":
        edge_index = adjacency(edge_index, torch.randn(40, 2)).coalesce()
    results = []
    for layer in (ours, theirs):
        if case == "explain":
            set_masks(layer, mask, edge_index)
        if case == "hook":
            layer.register_message_forward_hook(lambda _, inputs, out: 2 * out)
        if case == "subclass":
            negated = {"message": lambda self, x_j, alpha: -x_j * alpha.unsqueeze(-1)}
            layer.__class__ = type("Negated", (type(layer),), negated)
        results.append(layer(x, edge_index, return_attention_weights=case == "weights" or None))
    torch.testing.assert_close(*results)
    if case in ("explain", "hook", "subclass", "sparse features"):
        assert not torch.allclose(results[0], plain)


def test_dropout_acts_in_training_only_and_keeps_the_mean():
    layer = GATv2Conv(4, 3, dropout=0.5)
    x, edge_index = torch.randn(5, 4), random_edges(5, 20)
    copies = torch.cat([edge_index + 5 * i for i in range(4000)], 1)
    dropped = layer(x.repeat(4000, 1), copies).view(4000, 5, 3)
    assert dropped.std(0).min() > 0.01
    assert_close(dropped.mean(0), layer.eval()(x, edge_index), tolerance=0.05)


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


def test_compiles_without_edge_features_and_with_loops():
    ours, theirs = twins(4, 3, heads=2)
    torch.compiler.reset()
    ours.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for nodes, edges in ((12, 40), (17, 61)):
            graph = random_edges(nodes, edges)
            assert_same(ours, theirs, lambda f, x, g=graph: f(x, g), torch.randn(nodes, 4))


def test_pytorch_habits():
    ours, theirs = twins(4, 3, heads=2)
    x, edge_index = torch.randn(12, 4), random_edges(12, 40)
    expected = theirs(x, edge_index)
    for layer in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(layer(x, edge_index), expected)
    with torch.inference_mode():
        assert_close(ours(x, edge_index), expected)
    assert_same(ours, theirs, lambda f, x: checkpoint(f, x, edge_index, use_reentrant=False), x)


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


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 3, 4)}, ValueError, r"x to be \[N, in\]"),
        ({"x": (torch.ones(3, 4), None)}, ValueError, "got None"),
        ({"edge_index": torch.tensor([[0], [3]])}, IndexError, r"edge_index\[1\]"),
        ({"edge_index": torch.tensor([[-1], [0]])}, IndexError, r"edge_index\[0\]"),
        ({"edge_index": torch.ones(2, 1)}, TypeError, "edge_index to have dtype"),
        ({"edge_attr": torch.ones(5, 2)}, ValueError, r"edge_attr to have shape \[1, edge_dim\]"),
    ],
)
def test_bad_input(change, error, message):
    good = {"x": torch.ones(3, 4), "edge_index": torch.tensor([[0], [1]])}
    with pytest.raises(error, match=message):
        hopgt.nn.GATv2Conv(4, 3, edge_dim=2)(**good | {"edge_attr": torch.ones(1, 2)} | change)
