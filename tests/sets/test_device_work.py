"""The waits, launches and memory of the GPU route, which need no GPU to count."""

import pytest
import torch

import hopgt
from hopgt.data import generate_graph
from hopgt.models import MODELS
from hopgt.train.loader import Loader
from hopgt.train.task import Task
from hopgt.train.trainer import Trainer, TrainSettings
from tests.device_work import device_work
from tests.graphs import random_edges

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it patches the interpreter")

NODES = 500
OPERATORS = {
    "edge_attention": lambda q, k, att, edges: hopgt.ops.edge_attention(
        q, k, k, att, edges, self_loops=True
    ),
    "dot_attention": lambda q, k, att, edges: hopgt.dot_attention(q, k, k, edges),
    "aggregate": lambda q, k, att, edges: hopgt.aggregate(k, edges, "max"),
}


def both_passes(name, edges, prepared=True):
    leaves = [torch.randn(*rows, 4, 32, requires_grad=True) for rows in ([NODES], [NODES], [])]
    graph, upstream = random_edges(NODES, edges, skew=3), torch.randn(NODES, 4, 32)
    with hopgt.use_backend("triton"):
        graph = hopgt.prepare_edges(graph, NODES) if prepared else graph
    with device_work() as counts:
        torch.autograd.grad(OPERATORS[name](*leaves, graph), leaves, upstream, allow_unused=True)
    return counts


@pytest.mark.parametrize("name", OPERATORS)
def test_prepared_edges(name):
    small, large = both_passes(name, 4000), both_passes(name, 104_000)
    assert (large["waits"], large["sorts"]) == (0, 0)
    assert 2 <= large["launches"] <= 6
    assert 0 < large["bytes"] - small["bytes"] <= 16 * 100_000


@pytest.mark.parametrize("name", OPERATORS)
def test_a_plain_edge_index_waits_once(name):
    assert both_passes(name, 4000, prepared=False)["waits"] == 1


@pytest.mark.parametrize("name", [n for n in hopgt.nn.PYG_LAYERS if n != "DynamicEdgeConv"])
def test_a_layer_on_prepared_edges_neither_waits_nor_sorts(name):
    x, relations = torch.randn(NODES, 8), [("a", "to", "a"), ("a", "from", "a")]
    edge_type = torch.randint(2, [4000]) if name == "RGCNConv" else None
    with hopgt.use_backend("triton"):
        edges = hopgt.prepare_edges(random_edges(NODES, 4000), NODES, edge_type=edge_type)
    if name in ("HANConv", "HGTConv"):
        layer = getattr(hopgt.nn, name)(8, 8, (["a"], relations))
        forward = lambda: layer({"a": x}, dict.fromkeys(relations, edges))["a"]  # noqa: E731
    else:
        layer = getattr(hopgt.nn, name)(8, 8, 2)
        forward = lambda: layer(x, edges)  # noqa: E731
    for _ in "first", "second":
        with device_work() as counts:
            forward().sum().backward()
    # R-GCN reads the bounds of its relations in each pass, from a tensor that stays on the host.
    assert counts["waits"] == (2 if name == "RGCNConv" else 0)
    assert (counts["sorts"], counts["sums in any order"]) == (0, 0)


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_does_not_wait_and_sums_in_a_fixed_order(name):
    data = generate_graph(200, 800)
    model = MODELS[name](data, 4, width=16)
    loader = Loader(model, Task.of(data, model.flatten(data)))
    trainer = Trainer(model, loader, TrainSettings(), seed=0)
    for _ in "first", "second":
        with device_work() as counts:
            trainer.backward(next(loader.steps("train")))
    assert counts["launches"]
    assert (counts["waits"], counts["sums in any order"]) == (0, 0)
