"""The drop-ins beside PyG's layers, and a model's training step before and after `accelerate`.

Unless a case says that they are prepared, each call groups its edges anew.
"""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache

import pytest
import torch
import torch_geometric.nn as pyg

import hopgt
from bench import cases, graphs
from bench.cases import GPU_TYPES, HALF_TYPES, OURS, WIDTHS, assert_all_close, compiled, step, sweep
from bench.floor import Work

EAGER, COMPILED = "PyG", "compiled PyG"
INPUTS = 64
HETEROGENEOUS = "HANConv", "HGTConv"


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    """A half `dtype` is that of autocast."""

    peers: tuple[str, ...] = (EAGER,)
    layer: str = "GATv2Conv"
    graph: str = "random"
    heads: int = 4
    width: int = 16
    edge_dim: int | None = None
    strided: bool = False
    prepared: bool = False


BOTH = EAGER, COMPILED
GRAPHS = {
    "DBLP": Case(graph="dblp", peers=BOTH, headline=True),
    "DBLP, prepared": Case(graph="dblp", prepared=True),
    "32 molecules": Case(graph="32 molecules"),
    "4,096 molecules": Case(graph="4,096 molecules"),
    "three edges a node": Case(graph="three edges a node"),
    "hubs": Case(graph="hubs"),
    "a million edges": Case(graph="a million edges"),
}
SHAPES = {
    "base: 7,000 nodes, 56,000 edges, 64 → 4 × 16": Case(peers=BOTH),
    "tiny: 30 nodes": Case(graph="tiny"),
    "dense: 200 edges a node": Case(graph="dense", peers=BOTH),
    **{f"1 × {width}": Case(heads=1, width=width, peers=BOTH) for width in WIDTHS},
    "8 × 8": Case(heads=8, width=8, peers=BOTH),
    "8 features an edge": Case(edge_dim=8, peers=BOTH),
    **{name: Case(dtype=dtype, peers=BOTH) for name, dtype in HALF_TYPES.items()},
    "strided": Case(strided=True),
    "one thread": Case(threads=1, peers=BOTH),
    "forward alone": Case(backward=False, peers=BOTH),
}
ON_A_GPU = {
    f"GPU, {name}, {type_name}": replace(case, device="cuda", dtype=dtype, prepared=True)
    for name, case in {
        "bibliography": Case(graph="bibliography", peers=BOTH),
        "32 molecules": Case(graph="32 molecules"),
    }.items()
    for type_name, dtype in GPU_TYPES.items()
}
CASES = {
    f"{layer}, {name}": replace(case, layer=layer)
    for layer in hopgt.nn.PYG_LAYERS
    if layer != "DynamicEdgeConv"  # It takes points, not edges.
    for name, case in (GRAPHS | ON_A_GPU).items()
}


def new_layer(case, inputs=INPUTS):
    typed, kind, outputs = (
        graphs.typed(case.graph),
        getattr(pyg, case.layer),
        case.heads * case.width,
    )
    if case.layer in HETEROGENEOUS:
        return kind(inputs, outputs, typed.metadata(), heads=case.heads)
    if case.layer == "RGCNConv":
        return kind(inputs, outputs, len(typed.edge_types))
    return kind(inputs, case.width, heads=case.heads, edge_dim=case.edge_dim)


@lru_cache(1)
def problem(case):
    """The layer's features and its other arguments."""
    typed = graphs.typed(case.graph)
    if case.layer in HETEROGENEOUS:
        x = {name: torch.randn(typed[name].num_nodes, INPUTS) for name in typed.node_types}
        x = {name: rows.to(case.device).requires_grad_() for name, rows in x.items()}
        return x, [{key: edges.to(case.device) for key, edges in typed.edge_index_dict.items()}]
    edge_index, num_nodes, _ = graphs.load(case.graph)
    x = torch.randn(INPUTS, num_nodes).T if case.strided else torch.randn(num_nodes, INPUTS)
    rest = [edge_index]
    if case.layer == "RGCNConv":
        flat = typed.to_homogeneous()
        rest = [flat.edge_index, flat.edge_type]
    elif case.edge_dim:
        rest.append(torch.randn(edge_index.size(1), case.edge_dim))
    return x.to(case.device).requires_grad_(), [part.to(case.device) for part in rest]


def arguments(case, contender):
    x, (graph, *rest) = problem(case)
    if contender != OURS or not case.prepared:
        return x, graph, *rest
    if isinstance(graph, dict):
        return x, {key: hopgt.prepare_edges(edges) for key, edges in graph.items()}
    if case.layer == "RGCNConv":
        return x, hopgt.prepare_edges(graph, edge_type=rest[0])
    return x, hopgt.prepare_edges(graph), *rest


def tensors(x):
    return list(x.values()) if isinstance(x, dict) else [x]


@lru_cache(1)
def original(case):
    return new_layer(case).to(case.device)


def layer_step(case, contender, dtype):
    layer, given = deepcopy(original(case)), arguments(case, contender)
    forward = {OURS: hopgt.accelerate, COMPILED: compiled}.get(contender, lambda x: x)(layer)
    if dtype != torch.float32:
        forward = torch.autocast(case.device, dtype)(forward)
    leaves = [*tensors(given[0]), *layer.parameters()]
    return step(lambda: tensors(forward(*given)), leaves, case.backward)


@lru_cache(1)
def expected(case):
    return layer_step(case, EAGER, torch.float32)()


def work(case):
    """x, the output and the edges; a product for each projection, and two more in backward."""
    edge_index, num_nodes, _ = graphs.load(case.graph)
    outputs = num_nodes * case.heads * case.width
    nbytes = (1 + case.backward) * 4 * (num_nodes * INPUTS + outputs) + edge_index.nbytes
    projections = {"GATConv": 1, "HGTConv": 4, "TransformerConv": 4}.get(case.layer, 2)
    products = (1 + 2 * case.backward) * projections * 2 * INPUTS * outputs
    return Work(nbytes, products) if case.dtype == torch.float32 else Work(nbytes, 0, products)


def compare(case, contender, measure):
    results = measure(layer_step(case, contender, case.dtype), work(case))
    # A few of millions of pre-activations round across LeakyReLU's kink.
    assert_all_close(results, expected(case), 2e-3 if case.dtype == torch.float32 else 1e-1)


@sweep("PyG's layers", CASES)
def test_layer(case, contender, measure):
    compare(case, contender, measure)


@sweep("GATv2Conv by shape", SHAPES)
def test_shape(case, contender, measure):
    compare(case, contender, measure)


MODELS = {
    f"{name}, DBLP": Case(layer=f"{name}Conv", graph="dblp") for name in ("GAT", "HGT", "HAN")
}


@sweep("a training step of two layers", MODELS)
def test_training_step(case, contender, measure):
    model = torch.nn.ModuleList([new_layer(case), new_layer(case), torch.nn.Linear(INPUTS, 4)])
    (x, graph), before = arguments(case, contender), deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0)

    def loss_of(model):
        hidden = x.detach() if torch.is_tensor(x) else {k: v.detach() for k, v in x.items()}
        for layer in model[:2]:
            out = layer(hidden, graph)
            hidden = out.relu() if torch.is_tensor(x) else {k: v.relu() for k, v in out.items()}
        logits = model[2](torch.cat(tensors(hidden)))
        return torch.nn.functional.cross_entropy(logits, torch.arange(len(logits)) % 4)

    def train():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        return loss.item()

    if contender == OURS:
        hopgt.accelerate(model)
    assert measure(train) == pytest.approx(loss_of(before).item(), rel=1e-5)
