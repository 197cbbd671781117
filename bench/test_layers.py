"""The layers of the two models that have no file of their own."""

from dataclasses import dataclass

import torch
from torch import nn

import hopgt
from bench import cases, graphs
from bench.cases import assert_all_close, step, sweep

REFERENCE, TORCH = "reference back end", "torch's encoder layer"


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    peers: tuple[str, ...] = (REFERENCE,)
    layer: str = "HopTransformer"
    graph: str = "random"
    width: int = 64
    heads: int = 1


TRANSFORMER_CASES = {
    "HopTransformer, 7,000 × 5 × 64": Case(peers=(TORCH,)),
    "HopTransformer, 800 × 5 × 128, 8 heads": Case(
        graph="32 molecules", width=128, heads=8, peers=(TORCH,)
    ),
    "HopTransformer, 30 × 5 × 48, 4 heads": Case(graph="tiny", width=48, heads=4, peers=(TORCH,)),
}
GRAPH_CASES = {
    "SelectiveKNNConv, 7,000 × 64": Case(layer="SelectiveKNNConv"),
    "SelectiveKNNConv, 32 molecules": Case(layer="SelectiveKNNConv", graph="32 molecules"),
    "GraphMamba, 30 × 48": Case(layer="GraphMamba", graph="tiny", width=48),
    "GraphMamba, 800 × 64": Case(layer="GraphMamba", graph="32 molecules"),
}


def on_torch_layers(ours, heads):
    """`ours`, with each layer replaced by torch's, which has the same weights."""
    width, layers = ours.width, []
    for layer in ours.layers:
        new = nn.TransformerEncoderLayer(
            width, heads, 2 * width, dropout=0.0, batch_first=True, norm_first=True
        )
        attention = new.self_attn
        attention.in_proj_weight, attention.in_proj_bias = layer.qkv.weight, layer.qkv.bias
        new.norm1, (new.norm2, first, _, second) = layer.norm, layer.feed_forward
        pairs = (attention.out_proj, layer.output), (new.linear1, first), (new.linear2, second)
        for linear, source in pairs:
            linear.weight, linear.bias = source.weight, source.bias
        layers.append(new)
    theirs = hopgt.nn.HopTransformer(width, 0)
    theirs.layers.extend(layers)
    return theirs


@sweep("other layers", TRANSFORMER_CASES)
def test_transformer(case, contender, measure):
    ours = hopgt.nn.HopTransformer(case.width, heads=case.heads)
    theirs = on_torch_layers(ours, case.heads)
    timed, other = (ours, theirs) if contender == "hopgt" else (theirs, ours)
    tokens = torch.randn(graphs.load(case.graph)[1], 5, case.width, requires_grad=True)
    leaves = [tokens, *ours.parameters()]
    results = measure(step(lambda: timed(tokens), leaves))
    assert_all_close(results, step(lambda: other(tokens), leaves)(), 2e-3)


@sweep("other layers", GRAPH_CASES)
def test_graph_layer(case, contender, measure):
    """`SelectiveKNNConv` gets its pairs, as in a model, which searches once."""
    edge_index, num_nodes, _ = graphs.load(case.graph)
    layer = getattr(hopgt.nn, case.layer)(case.width)
    x = torch.randn(num_nodes, case.width, requires_grad=True)
    graph = edge_index if case.layer == "GraphMamba" else hopgt.nn.knn_pairs(x, edge_index)
    run = step(lambda: layer(x, graph), [x, *layer.parameters()])
    torch.manual_seed(1)
    exact = run()
    with hopgt.use_backend("native" if contender == "hopgt" else "reference"):
        torch.manual_seed(1)
        assert_all_close(measure(run), exact, 1e-3)
