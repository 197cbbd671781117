"""The drop-ins for one kind of edge: `GATConv`, `TransformerConv`, and what `GATv2Conv` shares."""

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
from tests.graphs import random_edges
from tests.sets.conv_cases import adjacency, assert_same, forbid_message_passing, twins
from tests.support import assert_close

NAMES = ["GATConv", "GATv2Conv", "TransformerConv"]


def no_loops(name):
    return {} if name == "TransformerConv" else {"add_self_loops": False}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GATConv", {}),
        ("GATConv", {"add_self_loops": False, "bias": False, "negative_slope": 0.05}),
        ("GATConv", {"concat": False, "residual": True}),
        ("GATConv", {"residual": True, "edge_dim": 1, "add_self_loops": False}),
        *(("GATConv", {"edge_dim": 3, "fill_value": fill}) for fill in ("mean", "max", 0.5)),
        ("TransformerConv", {}),
        ("TransformerConv", {"concat": False, "bias": False}),
        ("TransformerConv", {"root_weight": False, "edge_dim": 3}),
        ("TransformerConv", {"beta": True, "edge_dim": 70}),
        ("TransformerConv", {"beta": True, "concat": False}),
    ],
    ids=str,
)
@pytest.mark.parametrize("bipartite", [False, True])
@pytest.mark.parametrize("prepared", [False, True])
def test_equals_pyg(name, options, bipartite, prepared):
    ours, theirs = twins(name, (6, 4) if bipartite else 6, 5, heads=3, **options)
    edge_index = random_edges(20, 90, skew=2.0)
    inputs = [torch.randn(25, 6), torch.randn(21, 4)]
    if "edge_dim" in options:
        inputs.append(torch.randn(90, options["edge_dim"]) / options["edge_dim"] ** 0.5)

    def call(layer, source, target, *edge_attr):
        graph = hopgt.prepare_edges(edge_index) if prepared and layer is ours else edge_index
        return layer((source, target) if bipartite else source, graph, *edge_attr)

    assert_same(forbid_message_passing(ours), theirs, call, *inputs)


@pytest.mark.parametrize("size", [None, (12, 7)])
def test_gat_without_features_of_the_destinations(size):
    ours, theirs = twins("GATConv", (4, 4), 3, heads=2, add_self_loops=False)
    edge_index = torch.stack([torch.randint(12, [40]), torch.randint(7, [40])])
    call = lambda layer, x: layer((x, None), edge_index, size=size)  # noqa: E731
    assert_same(forbid_message_passing(ours), theirs, call, torch.randn(12, 4))


@pytest.mark.parametrize("name", NAMES)
def test_each_kernel(float_device, name):
    ours, theirs = twins(name, 4, 16, heads=2, edge_dim=2)
    edge_index = random_edges(9, 30)
    assert_same(
        ours.to(float_device),
        theirs,
        lambda layer, x, edge_attr: layer(x, edge_index.to(x.device), edge_attr),
        torch.randn(9, 4),
        torch.randn(30, 2),
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("hooked", [False, True])
def test_many_rows_take_the_product_kernel(instruction_set, monkeypatch, name, hooked):
    monkeypatch.setattr("hopgt.ops.linear._beats_torch", lambda: True)
    ours, theirs = twins(name, 6, 5, heads=3)
    for layer in (ours, theirs) if hooked else ():
        first = next(part for part in layer.children() if isinstance(part, pyg.Linear))
        first.register_forward_hook(lambda module, inputs, out: 2 * out)
    edge_index = random_edges(600, 1500)
    assert_same(ours, theirs, lambda layer, x: layer(x, edge_index), torch.randn(600, 6))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_features(name, layout):
    ours, theirs = twins(name, 40, 3, heads=2)
    x, edge_index = torch.randn(12, 40) * (torch.rand(12, 40) < 0.1), random_edges(12, 50)

    def call(layer):
        return layer(x.to_sparse(layout=layout) if layer is ours else x.double(), edge_index)

    assert_same(ours, theirs, call)


@pytest.mark.parametrize(
    "form",
    [
        lambda edges: edges.int(),
        lambda edges: edges.t().contiguous().t(),
        lambda edges: edges[:, :0],
        lambda edges: edges[:, edges[0] != edges[1]],
        lambda edges: EdgeIndex(edges).sort_by("col")[0],
        lambda edges: EdgeIndex(edges, sparse_size=(12, 12)).sort_by("row")[0].fill_cache_(),
        lambda edges: adjacency(edges).coalesce(),
        lambda edges: adjacency(edges).to_sparse_csr(),
    ],
    ids=["int32", "strided", "no edges", "no loops", "EdgeIndex", "cached", "COO", "CSR"],
)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("loops", [False, True])
def test_forms_of_edge_index(name, form, loops):
    ours, theirs = twins(name, 4, 3, heads=2, **{} if loops else no_loops(name))
    graph = form(random_edges(12, 50))
    theirs.register_forward_pre_hook(
        lambda _, args: (args[0], args[1].long()) if args[1].dtype == torch.int32 else args
    )
    assert_same(
        forbid_message_passing(ours), theirs, lambda layer, x: layer(x, graph), torch.randn(12, 4)
    )


@pytest.mark.parametrize("name", NAMES)
def test_no_nodes(name):
    layer = getattr(hopgt.nn, name)(4, 3, heads=2)
    assert layer(torch.empty(0, 4), random_edges(0, 0)).shape == (0, 6)


@pytest.mark.parametrize("name", NAMES)
def test_a_sampled_batch_has_its_destinations_first(name):
    ours, theirs = twins(name, 4, 3, heads=2)
    edge_index = torch.stack([torch.randint(30, [50]), torch.randint(8, [50])])
    call = lambda layer, x: layer((x, x[:8]), edge_index)  # noqa: E731
    assert_same(forbid_message_passing(ours), theirs, call, torch.randn(30, 4))


class TwoLayers(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.first, self.second = conv((-1, -1), 4, heads=2), conv(-1, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


@pytest.mark.parametrize(
    "build",
    [
        lambda conv, types: pyg.to_hetero(TwoLayers(conv), types),
        lambda conv, types: pyg.HeteroConv({name: conv((-1, -1), 4, 2) for name in types[1]}),
    ],
    ids=["to_hetero", "HeteroConv"],
)
@pytest.mark.parametrize("name", NAMES)
def test_lazy_heterogeneous_models(name, build):
    data = generate_graph(100, 400)
    data["venue"].x = torch.randn(data["venue"].num_nodes, 3)
    ours, theirs = (
        build(
            lambda *a, p=package, **k: getattr(p, name)(*a, **k, **no_loops(name)), data.metadata()
        )
        for package in (hopgt.nn, pyg)
    )
    theirs(data.x_dict, data.edge_index_dict)
    ours(data.x_dict, data.edge_index_dict)
    ours.load_state_dict(theirs.state_dict())

    def call(model, *xs):
        return model(dict(zip(data.node_types, xs, strict=True)), data.edge_index_dict)

    assert_same(forbid_message_passing(ours), theirs, call, *data.x_dict.values())


@pytest.mark.parametrize(
    "case", ["weights", "mean", "flow", "explain", "hook", "subclass", "sparse features"]
)
@pytest.mark.parametrize("name", NAMES)
def test_calls_that_pyg_serves(name, case):
    options = {
        "mean": {"aggr": "mean"},
        "flow": {"flow": "target_to_source"},
        "sparse features": {"edge_dim": 2},
    }
    getattr(pyg, name)(1, 1)  # PyG's class has its generated code by now, as in a mixed model.
    ours, theirs = twins(name, 4, 3, heads=2, **no_loops(name), **options.get(case, {}))
    x, edge_index, mask = torch.randn(12, 4), random_edges(12, 40), torch.randn(40)
    graphs = [hopgt.prepare_edges(edge_index), edge_index]
    if case == "sparse features":
        graphs = [adjacency(edge_index, torch.randn(40, 2)).coalesce()] * 2
    results = []
    for layer, graph in zip((ours, theirs), graphs, strict=True):
        if case == "explain":
            set_masks(layer, mask, edge_index)
        if case == "hook":
            layer.register_message_forward_hook(lambda _, inputs, out: 2 * out)
        if case == "subclass":
            negated = {"update": lambda self, inputs: -inputs}
            layer.__class__ = type(f"Negated{name}", (type(layer),), negated)
        results.append(layer(x, graph, return_attention_weights=case == "weights" or None))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", NAMES)
def test_dropout_acts_in_training_only_and_keeps_the_mean(name):
    layer = getattr(hopgt.nn, name)(4, 3, dropout=0.5)
    x, edge_index = torch.randn(5, 4), random_edges(5, 40)
    copies = torch.cat([edge_index + 5 * i for i in range(4000)], 1)
    dropped = layer(x.repeat(4000, 1), copies).view(4000, 5, 3)
    assert dropped.std(0).min() > 0.01
    assert_close(dropped.mean(0), layer.eval()(x, edge_index), tolerance=0.05)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_pygs_dtype(name, dtype):
    ours, theirs = twins(name, 8, 8, heads=2, edge_dim=2)
    inputs = torch.randn(30, 8), random_edges(30, 200), torch.randn(200, 2)
    with torch.autocast("cpu", dtype):
        out = ours(*inputs)
        assert out.dtype == theirs(*inputs).dtype
    assert_close(out, theirs(*inputs), tolerance=1.6e-2)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("prepared", [False, True])
def test_compiles_to_one_graph(name, prepared):
    ours, theirs = twins(name, 4, 3, heads=2)
    torch.compiler.reset()
    ours.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=not prepared):
        for nodes, edges in ((12, 40), (17, 61)):
            plain = random_edges(nodes, edges)
            graphs = {theirs: plain, ours: hopgt.prepare_edges(plain, nodes) if prepared else plain}
            assert_same(ours, theirs, lambda f, x, g=graphs: f(x, g[f]), torch.randn(nodes, 4))


@pytest.mark.parametrize("name", NAMES)
def test_pytorch_habits(name):
    ours, theirs = twins(name, 4, 3, heads=2)
    x, edge_index = torch.randn(12, 4), random_edges(12, 40)
    expected = theirs(x, edge_index)
    for layer in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(layer(x, edge_index), expected)
    assert_same(ours, theirs, lambda f, x: checkpoint(f, x, edge_index, use_reentrant=False), x)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 3, 4)}, ValueError, r"x to be \[N, in\]"),
        ({"edge_index": torch.tensor([[0], [3]])}, IndexError, r"edge_index\[1\]"),
        ({"edge_index": torch.tensor([[-1], [0]])}, IndexError, r"edge_index\[0\]"),
        ({"edge_index": torch.ones(2, 1)}, TypeError, "edge_index to have dtype"),
        ({"edge_attr": torch.ones(5, 2)}, ValueError, r"edge_attr to have shape \[1, edge_dim\]"),
    ],
)
@pytest.mark.parametrize("name", NAMES)
def test_bad_input(name, change, error, message):
    good = {"x": torch.ones(3, 4), "edge_index": torch.tensor([[0], [1]])}
    with pytest.raises(error, match=message):
        getattr(hopgt.nn, name)(4, 3, edge_dim=2)(**good | {"edge_attr": torch.ones(1, 2)} | change)
