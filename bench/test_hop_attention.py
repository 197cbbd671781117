"""Hop attention and its layer, beside masked attention over all nodes and PyG's scatter."""

import sys
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch_geometric.utils import scatter, softmax

import hopgt
from bench import cases, graphs
from bench.cases import HALF_TYPES, WIDTHS, assert_all_close, compiled, step, sweep
from bench.floor import Work
from tests.sets.attention_cases import make_inputs
from tests.support import TOLERANCE

MASKED, SCATTER, EAGER_MASKED = "compiled dense", "compiled PyG", "dense"


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    """The masked peer is the faster one where the sets hold much of the graph."""

    peers: tuple[str, ...] = (MASKED,)
    graph: str = "random"
    targets: int | None = 200
    hops: int = 4
    heads: int = 1
    width: int = 64
    strided: bool = False


def on_a_gpu(targets=256, **axes):
    axes = {"peers": (MASKED, SCATTER)} | axes
    return Case(device="cuda", graph="bibliography", targets=targets, **axes)


SPARSE = {"peers": (SCATTER,), "targets": None}
CASES = {
    "DBLP, 256 targets, 1 × 64": Case(graph="dblp", targets=256, headline=True),
    "DBLP, 256 targets, 4 × 16": Case(graph="dblp", targets=256, heads=4, width=16, headline=True),
    "Freebase, 256 targets, 2 × 48": Case(
        graph="freebase", targets=256, heads=2, width=48, peers=(SCATTER,)
    ),
    "base: 200 targets of 7,000 nodes, 4 hops, 1 × 64": Case(),
    "tiny: 30 nodes, 1 × 8": Case(
        graph="tiny", targets=None, width=8, peers=(EAGER_MASKED, MASKED)
    ),
    "32 molecules": Case(graph="32 molecules", **SPARSE),
    "sparse: a 70 × 70 grid": Case(graph="small grid", **SPARSE),
    "dense: 700 nodes, 2 hops": Case(graph="dense", targets=None, hops=2),
    "hubs": Case(graph="hubs"),
    **{f"1 × {width}": Case(width=width) for width in WIDTHS},
    "8 × 8": Case(heads=8, width=8, peers=(MASKED, SCATTER)),
    **{name: Case(dtype=dtype) for name, dtype in HALF_TYPES.items()},
    "strided": Case(strided=True),
    "one thread": Case(threads=1),
    "forward alone": Case(backward=False),
    "GPU, 256 targets, 1 × 64": on_a_gpu(),
    "GPU, 256 targets, 4 × 16": on_a_gpu(heads=4, width=16),
    "GPU, 256 targets, 1 × 64, bfloat16": on_a_gpu(dtype=torch.bfloat16),
    "GPU, 4,057 targets, 1 × 64": on_a_gpu(None, peers=()),  # The peers would fill the device.
}
LAYER_CASES = {
    "HopAttention, base": Case(),
    "HopAttention, 32 molecules": Case(graph="32 molecules", **SPARSE),
}


def ours(hops):
    return lambda *inputs: hopgt.hop_attention(*inputs, hops)


def masks_of(hops):
    masks = torch.zeros(hops.num_hops + 1, 1, len(hops), hops.num_nodes, dtype=torch.bool)
    for hop, mask in enumerate(masks):
        member, row = hops.edge_index(hop).cpu()
        mask[0, row, member] = True
    return masks


def dense_masked(hops):
    """Every score, then a masked softmax and a matrix product per hop."""
    masks, occupied = masks_of(hops).to(hops.device), (hops.counts > 0)[..., None, None]

    def attend(q, k, v, att):
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        score = ((q[:, :, None] + k[:, None]).relu() * att[:, None, None]).sum(-1)
        lowest = torch.finfo(score.dtype).min
        tokens = [score.masked_fill(~mask, lowest).softmax(-1) @ v for mask in masks]
        return torch.stack(tokens).permute(2, 0, 1, 3) * occupied

    return attend


def gather_scatter(hops):
    """What PyG's GATv2Conv does after its projections, on an edge per pair."""
    sets = hops.counts.numel()
    pairs = [hops.edge_index(hop) for hop in range(hops.num_hops + 1)]
    member, row = torch.cat(pairs, dim=1)
    group = torch.cat([rows * len(pairs) + hop for hop, (_, rows) in enumerate(pairs)])

    def attend(q, k, v, att):
        weight = softmax(((q[row] + k[member]).relu() * att).sum(-1), group, num_nodes=sets)
        return scatter(weight[..., None] * v[member], group, dim_size=sets).unflatten(
            0, hops.counts.shape
        )

    return attend


CONTENDERS = {
    "hopgt": ours,
    EAGER_MASKED: dense_masked,
    MASKED: lambda hops: compiled(dense_masked(hops)),
    SCATTER: lambda hops: compiled(gather_scatter(hops)),
}


@lru_cache(1)
def problem(case):
    """The hops, and q, k, v and att, on the CPU."""
    edge_index, num_nodes, targets = graphs.load(case.graph)
    targets = graphs.some(targets, case.targets)
    hops = hopgt.hop_partition(edge_index, case.hops, num_nodes=num_nodes, targets=targets)
    inputs = make_inputs(len(targets), num_nodes, case.heads, case.width, case.width).values()
    return hops, [x.to(case.dtype) for x in inputs]


def attention_step(case, contender, device, dtype):
    hops, inputs = problem(case)
    if case.strided:  # A row for each channel.
        inputs = [x.movedim(0, -1).contiguous().movedim(-1, 0) for x in inputs]
    inputs = [x.detach().to(device, dtype).requires_grad_() for x in inputs]
    attend = CONTENDERS[contender](hops.to(device))
    return step(lambda: attend(*inputs), inputs, case.backward)


@lru_cache(1)
def expected(case):
    return attention_step(case, "hopgt", "cpu", torch.float64)()


def work(case):
    """A pair's channel takes an add and an FMA each way, two adds, and three products' terms."""
    hops, inputs = problem(case)
    terms = int(hops.counts.sum()) * case.heads * case.width
    nbytes = hops.nbytes + inputs[0].nbytes * (case.hops + 1) + sum(x.nbytes for x in inputs)
    scores, products = (8 * terms, 6 * terms) if case.backward else (3 * terms, 2 * terms)
    flops = (scores + products,) if case.device == "cpu" else (scores, products)
    return Work((1 + case.backward) * nbytes, *flops)


@sweep("hop attention", CASES)
def test_attention(case, contender, measure):
    results = measure(attention_step(case, contender, case.device, case.dtype), work(case))
    slack = 1 if contender == "hopgt" else 100 if case.dtype == torch.float32 else 30
    assert_all_close(results, expected(case), slack * TOLERANCE[case.dtype])


@sweep("hop attention", LAYER_CASES)
def test_layer(case, contender, measure, monkeypatch):
    """A peer is the same layer around its attention."""
    hops, _ = problem(case)
    torch.manual_seed(0)
    layer = hopgt.nn.HopAttention(case.heads * case.width, case.heads)
    x = torch.randn(hops.num_nodes, layer.width, requires_grad=True)

    def layer_step(layer, x):
        return step(lambda: layer(x, hops), [x, *layer.parameters()])

    exact = layer_step(deepcopy(layer).double(), x.double())()
    if contender != "hopgt":
        attend = CONTENDERS[contender](hops)
        module = sys.modules[type(layer).__module__]
        monkeypatch.setattr(module, "hop_attention", lambda *inputs, **_: attend(*inputs[:4]))
    # A few of millions of pre-activations round across ReLU's kink.
    assert_all_close(measure(layer_step(layer, x)), exact, 2e-3)


@sweep("hop attention", {"DBLP, all 4,057 targets, with the partition": Case(peers=())})
def test_memory_for_all_of_dblp(case, measure, record):
    edge_index, num_nodes, targets = graphs.load("dblp")

    def run():
        hops = hopgt.hop_partition(edge_index, 4, num_nodes=num_nodes, targets=targets)
        shapes = [(len(targets), 1, 64), (num_nodes, 1, 64), (num_nodes, 1, 64), (1, 64)]
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        hopgt.hop_attention(*inputs, hops).sum().backward()
        return float(inputs[2].grad.mean(2).sum()), int(hops.counts.count_nonzero())

    total_weight, sets = measure(run)
    assert abs(total_weight / sets - 1) < 1e-4  # Each set's weights sum to 1.
    assert record.get("peak_bytes", 0) < 200e6
