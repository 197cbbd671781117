"""`GATv2Conv` beside PyG's, from a plain `edge_index` that each call converts anew."""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch
import torch_geometric.nn as pyg

from bench import cases, graphs
from bench.cases import GPU_TYPES, HALF_TYPES, WIDTHS, assert_all_close, compiled, step, sweep
from bench.floor import Work
from hopgt.nn import GATv2Conv

EAGER, COMPILED = "PyG", "compiled PyG"
INPUTS = 64


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    """A half `dtype` is that of autocast."""

    peers: tuple[str, ...] = (EAGER, COMPILED)
    graph: str = "random"
    heads: int = 4
    width: int = 16
    edge_dim: int | None = None
    strided: bool = False


CASES = {
    "DBLP": Case(graph="dblp", headline=True),
    "base: 7,000 nodes, 56,000 edges, 64 → 4 × 16": Case(),
    "tiny: 30 nodes": Case(graph="tiny", peers=(EAGER,)),
    "32 molecules": Case(graph="32 molecules", peers=(EAGER,)),
    "sparse: 1.5 edges a node": Case(graph="sparse"),
    "dense: 200 edges a node": Case(graph="dense"),
    "hubs": Case(graph="hubs"),
    **{f"1 × {width}": Case(heads=1, width=width) for width in WIDTHS},
    "8 × 8": Case(heads=8, width=8),
    "8 features an edge": Case(edge_dim=8),
    **{name: Case(dtype=dtype) for name, dtype in HALF_TYPES.items()},
    "strided": Case(strided=True, peers=(EAGER,)),
    "one thread": Case(threads=1),
    "forward alone": Case(backward=False),
}
ON_A_GPU = {
    "bibliography": Case(graph="bibliography"),
    "bibliography, 8 features an edge": Case(graph="bibliography", edge_dim=8),
    "32 molecules": Case(graph="32 molecules"),
}
CASES |= {
    f"GPU, {name}, {type_name}": replace(case, device="cuda", dtype=dtype)
    for name, case in ON_A_GPU.items()
    for type_name, dtype in GPU_TYPES.items()
}


@lru_cache(1)
def problem(case):
    """The layer's arguments, and weights for it."""
    edge_index, num_nodes, _ = graphs.load(case.graph)
    with torch.device(case.device):
        x = torch.randn(INPUTS, num_nodes).T if case.strided else torch.randn(num_nodes, INPUTS)
        edge_attr = torch.randn(edge_index.size(1), case.edge_dim) if case.edge_dim else None
    arguments = x.requires_grad_(), edge_index.to(case.device), edge_attr
    return arguments, layer_of(case, EAGER).state_dict()


def layer_of(case, contender):
    kind = GATv2Conv if contender == "hopgt" else pyg.GATv2Conv
    return kind(INPUTS, case.width, heads=case.heads, edge_dim=case.edge_dim).to(case.device)


def layer_step(case, contender, dtype):
    arguments, weights = problem(case)
    layer = layer_of(case, contender)
    layer.load_state_dict(weights)
    forward = compiled(layer) if contender == COMPILED else layer
    if dtype != torch.float32:
        forward = torch.autocast(case.device, dtype)(forward)
    return step(lambda: forward(*arguments), [arguments[0], *layer.parameters()], case.backward)


@lru_cache(1)
def expected(case):
    return layer_step(case, EAGER, torch.float32)()


def work(case):
    """x, the output and the edges; a product for each projection, and two more in backward."""
    (x, edge_index, _), _ = problem(case)
    outputs = len(x) * case.heads * case.width
    nbytes = (1 + case.backward) * (x.nbytes + 4 * outputs) + edge_index.nbytes
    products = (1 + 2 * case.backward) * 2 * 2 * INPUTS * outputs
    return Work(nbytes, products) if case.dtype == torch.float32 else Work(nbytes, 0, products)


@sweep("GATv2Conv", CASES)
def test_gatv2_conv(case, contender, measure):
    results = measure(layer_step(case, contender, case.dtype), work(case))
    # A few of millions of pre-activations round across LeakyReLU's kink.
    assert_all_close(results, expected(case), 1e-3 if case.dtype == torch.float32 else 1e-1)
