"""`HGTConv`, `HANConv` and `RGCNConv` against PyG's layers with the same state dicts."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.explain.algorithm.utils import set_masks

import hopgt
from tests.graphs import random_edges
from tests.sets.conv_cases import assert_same, flat, forbid_message_passing, twins
from tests.support import assert_close

HETEROGENEOUS = ["HGTConv", "HANConv"]
WIDTHS = {"paper": 8, "author": 5, "venue": 70, "tag": 3}
RELATIONS = [
    ("author", "writes", "paper"),
    ("paper", "cites", "paper"),
    ("paper", "by", "author"),
    ("venue", "prints", "paper"),
    ("venue", "pays", "author"),
    ("paper", "in", "venue"),
    ("tag", "marks", "venue"),  # Nothing leads to a tag.
]
METADATA = list(WIDTHS), RELATIONS


def heterogeneous(scale=1, relations=RELATIONS, **counts):
    counts = {"paper": 13 * scale, "author": 9 * scale, "venue": 4, "tag": 2} | counts
    xs = [torch.randn(counts[name], width) / 2 for name, width in WIDTHS.items()]
    graphs = {}
    for relation in relations:
        sizes = torch.tensor([[counts[relation[0]]], [counts[relation[2]]]])
        graphs[relation] = (torch.rand(2, 20 * scale * bool(sizes.all())) * sizes).long()
    return xs, graphs


def assert_same_on(ours, theirs, xs, graphs, prepared=False):
    def call(layer, *xs):
        given = {key: edges.to(xs[0].device) for key, edges in graphs.items()}
        if prepared and layer is ours:
            given = {key: hopgt.prepare_edges(edges) for key, edges in given.items()}
            layer(dict(zip(WIDTHS, xs, strict=True)), given)  # The second call reuses its work.
        return layer(dict(zip(WIDTHS, xs, strict=True)), given)

    assert_same(ours, theirs, call, *xs)


@pytest.mark.parametrize("name", HETEROGENEOUS)
@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize(
    "graph",
    [{}, {"scale": 60}, {"relations": RELATIONS[:5:2]}, {"author": 0}],
    ids=["small", "large", "some relations", "no authors"],
)
def test_equals_pyg(monkeypatch, name, graph, prepared):
    monkeypatch.setattr("hopgt.ops.linear._beats_torch", lambda: True)
    monkeypatch.setattr("hopgt.ops.linear.CPU_STEP", 2000)
    ours, theirs = twins(name, WIDTHS, 8, METADATA, heads=2)
    assert_same_on(forbid_message_passing(ours), theirs, *heterogeneous(**graph), prepared)


@pytest.mark.parametrize("name", HETEROGENEOUS)
def test_each_kernel(float_device, name):
    ours, theirs = twins(name, WIDTHS, 8, METADATA, heads=2)
    assert_same_on(ours.to(float_device), theirs, *heterogeneous(relations=RELATIONS[:3]))


@pytest.mark.parametrize("name", HETEROGENEOUS)
def test_lazy_sizes_sparse_features_and_the_keys_of_the_result(name):
    xs, graphs = heterogeneous()
    x_dict = dict(zip(WIDTHS, xs, strict=True))
    ours, theirs = (getattr(p, name)(-1, 8, METADATA, heads=2) for p in (hopgt.nn, pyg))
    ours(x_dict, graphs)
    theirs.load_state_dict(ours.state_dict())
    actual = ours({key: x.to_sparse_csr() for key, x in x_dict.items()}, graphs)
    torch.testing.assert_close(actual, theirs(x_dict, graphs))
    assert list(actual) == list(theirs(x_dict, graphs))


@pytest.mark.parametrize("name", HETEROGENEOUS)
@pytest.mark.parametrize("part", [pyg.Linear, pyg.HeteroDictLinear, pyg.HeteroLinear, None])
def test_hooks_are_called(name, part):
    ours, theirs = twins(name, WIDTHS, 8, METADATA, heads=2)

    def double(module, inputs, out):
        return {key: 2 * x for key, x in out.items()} if isinstance(out, dict) else 2 * out

    for layer in ours, theirs:
        if part is None:
            layer.register_message_forward_hook(double)
        for module in layer.modules():
            if type(module) is part:
                module.register_forward_hook(double)
    assert_same_on(ours, theirs, *heterogeneous(), prepared=True)


def test_hgt_takes_the_relations_in_any_order():
    """PyG's layer gives rows another relation's weights unless the order is the metadata's."""
    (ours, theirs), (xs, graphs) = twins("HGTConv", WIDTHS, 8, METADATA, heads=2), heterogeneous()
    x_dict = dict(zip(WIDTHS, xs, strict=True))
    torch.testing.assert_close(ours(x_dict, dict(reversed(graphs.items()))), theirs(x_dict, graphs))


def test_hans_semantic_weights_and_dropout():
    ours, theirs = twins("HANConv", WIDTHS, 8, METADATA, heads=2, dropout=0.5)
    xs, graphs = heterogeneous()
    inputs = dict(zip(WIDTHS, xs, strict=True)), graphs
    assert not torch.equal(flat(ours(*inputs)), flat(ours(*inputs)))
    torch.testing.assert_close(ours.eval()(*inputs, True), theirs.eval()(*inputs, True))


@pytest.mark.parametrize("name", HETEROGENEOUS)
def test_errors_name_the_relation(name):
    layer = getattr(hopgt.nn, name)(WIDTHS, 8, METADATA)
    xs, graphs = heterogeneous()
    x_dict = dict(zip(WIDTHS, xs, strict=True))
    for bad, error in (
        (torch.tensor([[9], [0]]), IndexError),  # In the joined graph, this is another node.
        (torch.ones(2, 1), TypeError),
        (hopgt.prepare_edges(graphs[RELATIONS[0]], (9, 14)), ValueError),
    ):
        with pytest.raises(error, match=r"edge_index.*writes"):
            layer(x_dict, graphs | {RELATIONS[0]: bad})
    with pytest.raises(KeyError, match="x_dict has no 'tag'"):
        layer({key: x for key, x in x_dict.items() if key != "tag"}, graphs)


def relational(nodes=20, edges=90, relations=5):
    return random_edges(nodes, edges, skew=2), torch.randint(relations - 1, [edges])


@pytest.mark.parametrize(
    "options",
    [{}, {"num_bases": 2}, {"num_blocks": 2, "aggr": "add"}, {"root_weight": False, "bias": False}],
    ids=str,
)
@pytest.mark.parametrize("form", ["plain", "bipartite", "prepared", "prepared with types"])
@pytest.mark.parametrize(("nodes", "edges"), [(20, 90), (700, 200), (5, 0)])
def test_rgcn_equals_pyg(monkeypatch, options, form, nodes, edges):
    monkeypatch.setattr("hopgt.ops.linear._beats_torch", lambda: True)
    monkeypatch.setattr("hopgt.ops.linear.CPU_STEP", 50)
    ours, theirs = twins("RGCNConv", (6, 3) if form == "bipartite" else 6, 4, 5, **options)
    edge_index, edge_type = relational(nodes, edges)

    def call(layer, x, target):
        x = (x, target) if form == "bipartite" else x
        if layer is ours and form == "prepared with types":
            return layer(x, hopgt.prepare_edges(edge_index, edge_type=edge_type))
        is_prepared = layer is ours and form == "prepared"
        return layer(x, hopgt.prepare_edges(edge_index) if is_prepared else edge_index, edge_type)

    inputs = torch.randn(nodes, 6), torch.randn(nodes + 1, 3)
    assert_same(forbid_message_passing(ours), theirs, call, *inputs)


def test_rgcn_on_each_kernel(float_device):
    (ours, theirs), graph = twins("RGCNConv", 6, 4, 5), relational()
    call = lambda layer, x: layer(x, *(part.to(x.device) for part in graph))  # noqa: E731
    assert_same(ours.to(float_device), theirs, call, torch.randn(20, 6))


@pytest.mark.parametrize("bases", [None, 2])
@pytest.mark.parametrize("x", [None, torch.arange(20).flip(0)], ids=["all", "numbers"])
def test_rgcn_without_features(x, bases):
    (ours, theirs), graph = twins("RGCNConv", 20, 4, 5, num_bases=bases), relational()
    assert_same(forbid_message_passing(ours), theirs, lambda layer: layer(x, *graph))


@pytest.mark.parametrize("blocks", [None, 2])
def test_rgcn_with_sparse_features(blocks):
    (ours, theirs), graph = twins("RGCNConv", 30, 4, 5, num_blocks=blocks), relational()
    x = torch.randn(20, 30) * (torch.rand(20, 30) < 0.2)
    assert_same(ours, theirs, lambda f: f(x.to_sparse() if f is ours else x.double(), *graph))


def test_rgcn_calls_that_pyg_serves():
    edge_index, edge_type = relational()
    x, edges = torch.randn(20, 6), hopgt.prepare_edges(edge_index, edge_type=edge_type)
    ours, theirs = twins("RGCNConv", 6, 4, 5, aggr="max")
    assert_close(ours(x, edges), theirs(x, edge_index, edge_type))
    (ours, theirs), mask = twins("RGCNConv", 6, 4, 1), torch.randn(90)
    for layer in ours, theirs:
        set_masks(layer, mask, edge_index)
    assert_close(ours(x, edge_index, 0 * edge_type), theirs(x, edge_index, 0 * edge_type))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"edge_type": torch.tensor([5])}, IndexError, r"edge_type.*\[0, 5\)"),
        ({"edge_type": None}, TypeError, "edge_type"),
        ({"edge_type": torch.tensor([0, 1])}, ValueError, "edge_type"),
        ({"edge_index": torch.tensor([[3], [0]])}, IndexError, r"edge_index\[0\]"),
        ({"edge_index": torch.tensor([[0], [3]])}, IndexError, r"edge_index\[1\]"),
        ({"x": torch.ones(3, 5)}, ValueError, r"x to have shape \[N, 4\]"),
        ({"x": torch.tensor([0, 4, 1])}, IndexError, "x"),
    ],
)
def test_rgcn_bad_input(change, error, message):
    good = {"x": torch.ones(3, 4), "edge_index": torch.tensor([[0], [1]])}
    with pytest.raises(error, match=message):
        hopgt.nn.RGCNConv(4, 3, 5)(**good | {"edge_type": torch.tensor([2])} | change)


@pytest.mark.parametrize("name", [*HETEROGENEOUS, "RGCNConv"])
def test_autocast_gives_pygs_dtype(name):
    if name == "RGCNConv":
        (ours, theirs), inputs = twins(name, 6, 4, 5), (torch.randn(20, 6), *relational())
    else:
        (ours, theirs), (xs, graphs) = twins(name, WIDTHS, 8, METADATA, heads=2), heterogeneous()
        inputs = dict(zip(WIDTHS, xs, strict=True)), graphs
    with torch.autocast("cpu", torch.bfloat16):
        out = flat(ours(*inputs))
        assert out.dtype == flat(theirs(*inputs)).dtype
    assert_close(out, flat(theirs(*inputs)), tolerance=1.6e-2)
