import subprocess
import sys
from functools import cache

import pytest
import torch

import hopgt
from bench.floor import Work
from tests import graphs
from tests.attention_cases import make_inputs
from tests.support import ROOT, TOLERANCE, assert_close


@cache
def make_case(name, rows, heads, width):
    torch.manual_seed(0)
    graph = graphs.real(name)
    targets = graph.labelled[torch.randperm(len(graph.labelled))[:rows]]
    hops = hopgt.hop_partition(graph.edge_index, 4, num_nodes=graph.num_nodes, targets=targets)
    inputs = make_inputs(len(targets), graph.num_nodes, heads, width, width)
    return [x.float().requires_grad_() for x in inputs.values()], hops


def ours(hops):
    return lambda *inputs: hopgt.hop_attention(*inputs, hops)


def dense_masked(hops):
    """Every score, then a masked softmax and a matrix product per hop."""
    masks = torch.zeros(hops.num_hops + 1, 1, len(hops), hops.num_nodes, dtype=torch.bool)
    for hop, mask in enumerate(masks):
        member, row = hops.edge_index(hop).cpu()
        mask[0, row, member] = True
    masks, occupied = masks.to(hops.device), (hops.counts > 0)[..., None, None]

    def attend(q, k, v, att):
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        score = ((q[:, :, None] + k[:, None]).relu() * att[:, None, None]).sum(-1)
        tokens = [score.masked_fill(~mask, -1e30).softmax(-1) @ v for mask in masks]
        return torch.stack(tokens).permute(2, 0, 1, 3) * occupied

    return torch.compile(attend, dynamic=False)


def gather_scatter(hops):
    """What PyG's GATv2Conv does after its projections, on an edge per pair."""
    from torch_geometric.utils import scatter, softmax

    sets = hops.counts.numel()
    pairs = [hops.edge_index(hop) for hop in range(hops.num_hops + 1)]
    member, row = torch.cat(pairs, dim=1)
    group = torch.cat([rows * len(pairs) + hop for hop, (_, rows) in enumerate(pairs)])

    def attend(q, k, v, att):
        weight = softmax(((q[row] + k[member]).relu() * att).sum(-1), group, num_nodes=sets)
        return scatter(weight[..., None] * v[member], group, dim_size=sets).unflatten(
            0, hops.counts.shape
        )

    return torch.compile(attend, dynamic=False)


CONTENDERS = {"hopgt": ours, "compiled dense": dense_masked, "compiled PyG": gather_scatter}


def forward_and_backward(attend, inputs, upstream):
    z = attend(*inputs)
    return z, *torch.autograd.grad(z, inputs, upstream)


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize(
    ("name", "rows", "heads", "width"),
    [("dblp", 256, 1, 64), ("dblp", 256, 4, 16), ("freebase", 256, 2, 48)],
)
def test_attention(measure, name, rows, heads, width, contender):
    inputs, hops = make_case(name, rows, heads, width)
    upstream = torch.randn(rows, 5, heads, width)
    attend = CONTENDERS[contender](hops)
    case = f"hop_attention, {name}, {rows} targets, {heads} x {width}"
    results = measure(case, contender, lambda: forward_and_backward(attend, inputs, upstream))
    exact = forward_and_backward(ours(hops), [x.double() for x in inputs], upstream.double())
    for result, expected in zip(results, exact, strict=True):
        assert_close(result, expected, 1e-5 if contender == "hopgt" else 1e-3)


# (targets, heads, width, dtype). For all 4,057 targets, the peers' tensors would fill the device.
GPU_CASES = [(256, 1, 64, torch.float32), (256, 4, 16, torch.float32), (256, 1, 64, torch.bfloat16)]


@pytest.mark.parametrize(
    ("rows", "heads", "width", "dtype", "contender"),
    [(*case, contender) for case in GPU_CASES for contender in CONTENDERS]
    + [(4057, 1, 64, torch.float32, "hopgt")],
)
def test_attention_on_a_gpu(measure, gpu, rows, heads, width, dtype, contender):
    torch.manual_seed(0)
    targets = torch.randperm(4057)[:rows]
    hops = hopgt.hop_partition(graphs.bibliography(), 4, num_nodes=26_128, targets=targets)
    inputs = make_inputs(rows, hops.num_nodes, heads, width, width).values()
    inputs = [x.to(gpu, dtype).requires_grad_() for x in inputs]
    upstream = torch.randn(rows, 5, heads, width).to(gpu, dtype)
    torch.compiler.reset()
    attend = CONTENDERS[contender](hops.to(gpu))
    # For each channel of a pair: an add and an FMA in each direction, two adds for dq and dk, and
    # a term of three matrix products.
    terms = int(hops.counts.sum()) * heads * width
    nbytes = 2 * (hops.nbytes + upstream.nbytes + sum(x.nbytes for x in inputs))
    results = measure(
        f"hop_attention on a GPU, bibliography, {rows} targets, {heads} x {width}, {dtype}",
        contender,
        lambda: forward_and_backward(attend, inputs, upstream),
        Work(nbytes, 8 * terms, 6 * terms),
    )
    *inputs_64, upstream_64 = (x.cpu().double() for x in (*inputs, upstream))
    exact = forward_and_backward(ours(hops), inputs_64, upstream_64)
    for result, expected in zip(results, exact, strict=True):
        assert_close(result, expected, TOLERANCE[dtype] * (1 if contender == "hopgt" else 30))


MEMORY_PROBE = """
import re, pathlib, torch, hopgt
from tests import graphs

def megabytes(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(field + r":\\s+(\\d+)", status)[1]) * 1024 / 1e6

def run(edge_index, targets, nodes):
    hops = hopgt.hop_partition(edge_index, 4, num_nodes=nodes, targets=targets)
    shapes = [(len(targets), 1, 64), (nodes, 1, 64), (nodes, 1, 64), (1, 64)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    hopgt.hop_attention(*inputs, hops).sum().backward()

graph = graphs.real("dblp")
run(graphs.grid(3), torch.arange(9), 9)  # Loads the parts of torch that are imported on first use.
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = megabytes("VmRSS")
run(graph.edge_index, graph.labelled, graph.num_nodes)
print(megabytes("VmHWM") - before)
"""


def test_memory_for_all_of_dblp(capsys):
    graphs.real("dblp")
    added = float(subprocess.check_output([sys.executable, "-c", MEMORY_PROBE], cwd=ROOT))
    with capsys.disabled():
        print(f"\npartition and attention over DBLP's 44.8 M pairs add {added:.0f} MB")
    assert added < 200
