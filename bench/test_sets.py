"""`aggregate` beside torch's sparse product and PyG's scatter, and `dot_attention` beside SDPA."""

from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch_geometric.utils import scatter

import hopgt
from bench import cases, graphs
from bench.cases import OURS, assert_all_close, step, sweep
from bench.floor import Work
from bench.test_hop_attention import masks_of

CSR, SCATTER, SDPA = "torch's CSR product", "PyG's scatter", "masked SDPA"


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    peers: tuple[str, ...] = (CSR, SCATTER)
    graph: str = "dblp"
    reduce: str = "sum"
    heads: int = 1
    width: int = 64


AGGREGATE = {
    "sum, DBLP × 64": Case(headline=True),
    "sum, DBLP × 64, forward alone": Case(backward=False),
    "mean, DBLP × 7": Case(reduce="mean", width=7),
    "max, DBLP × 64": Case(reduce="max"),
    "sum, three edges a node × 64": Case(graph="three edges a node"),
    "sum, hubs × 256": Case(graph="hubs", width=256),
    "sum, a million edges × 64": Case(graph="a million edges"),
    "GPU, sum × 64": Case(device="cuda", graph="bibliography"),
    "GPU, max × 64": Case(device="cuda", graph="bibliography", reduce="max", peers=(SCATTER,)),
}
DOT = {
    "DBLP, 256 targets, 1 × 64": Case(peers=(SDPA,), headline=True),
    "DBLP, 256 targets, 4 × 16": Case(peers=(SDPA,), heads=4, width=16),
    "256 targets of 7,000 nodes, 2 × 48": Case(peers=(SDPA,), graph="random", heads=2, width=48),
    "GPU, 256 targets, 1 × 64": Case(peers=(SDPA,), device="cuda", graph="bibliography"),
}


@sweep("aggregate", AGGREGATE)
def test_aggregate(case, contender, measure):
    """Each contender has its own form of the graph ready."""
    edge_index, nodes, _ = graphs.load(case.graph)
    source, target = edge_index = edge_index.unique(dim=1).to(case.device)
    x = torch.randn(nodes, case.width, device=case.device, requires_grad=True)
    edges = hopgt.prepare_edges(edge_index, nodes)
    ones = x.new_ones(len(source))
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), ones, (nodes, nodes)).to_sparse_csr()
    reduce = [case.reduce] if case.device == "cpu" else []  # A GPU has only the sum.
    forward = {
        OURS: lambda: hopgt.aggregate(x, edges, case.reduce),
        CSR: lambda: torch.sparse.mm(matrix, x, *reduce),
        SCATTER: lambda: scatter(x.index_select(0, source), target, 0, nodes, case.reduce),
    }
    work = Work((1 + case.backward) * (2 * x.nbytes + 4 * len(source)), 0)
    results = measure(step(forward[contender], [x], case.backward), work)
    assert_all_close(results, step(forward[SCATTER], [x], case.backward)(), 1e-5)


@sweep("dot attention", DOT)
def test_dot_attention(case, contender, measure):
    edge_index, nodes, targets = graphs.load(case.graph)
    hops = hopgt.hop_partition(edge_index, 4, num_nodes=nodes, targets=graphs.some(targets, 256))
    masks, hops = masks_of(hops).to(case.device), hops.to(case.device)
    shapes = [(rows, case.heads, case.width) for rows in (len(hops), nodes, nodes)]
    inputs = [torch.randn(shape, device=case.device, requires_grad=True) for shape in shapes]

    def masked():
        by_head = [x.transpose(0, 1)[None] for x in inputs]
        tokens = [scaled_dot_product_attention(*by_head, mask[None]) for mask in masks]
        return torch.cat(tokens).permute(2, 0, 1, 3)

    forward = {OURS: lambda: hopgt.dot_attention(*inputs, hops), SDPA: masked}
    products = 14 * int(hops.counts.sum()) * case.heads * case.width
    work = Work(2 * sum(x.nbytes for x in inputs), *[0] * (case.device != "cpu"), products)
    results = measure(step(forward[contender], inputs), work)
    assert_all_close(results, step(masked, inputs)(), 1e-4)
