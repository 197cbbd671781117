"""Tensors of over 2³¹ elements. Their far end must give what it gives as a small problem.

Inputs are zeros that nobody has written, which take no memory. Results take 8.6 GB.
"""

import math
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from torch.autograd.graph import get_gradient_edge

import hopgt
from hopgt.memory import memory_limit
from tests import graphs
from tests.scans.scan_cases import offsets, scan_inputs
from tests.sets.attention_cases import make_inputs
from tests.support import assert_close

pytestmark = pytest.mark.slow
NEEDED_BYTES = 12e9
SIDE = 46_400  # Its square is just past 2³¹.


@pytest.fixture(autouse=True)
def _one_at_a_time_and_with_room():
    with FileLock(Path(tempfile.gettempdir()) / "hopgt-large-tensors.lock"):
        report = Path("/proc/meminfo")
        free = report.exists() and re.search(r"MemAvailable: +(\d+)", report.read_text())
        if not free or min(1024 * int(free[1]), memory_limit(torch.device("cpu"))) < NEEDED_BYTES:
            pytest.skip("needs 12 GB of free memory")
        yield


def untouched(shape, dtype):
    pages = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(pages).view(dtype).view(shape)


def at_the_end(small, count, dim=0):
    """Zeros and then `small` along `dim`, which is `count` long, and outermost in memory."""
    small = small.movedim(dim, 0)
    large = untouched([count, *small.shape[1:]], small.dtype)
    large[-len(small) :] = small
    return large.movedim(0, dim)


def far_ends(operator, arguments, counts, dim=0):
    """The output and gradients, with the tensors named in `counts` grown, and cut back again."""

    def grow(name, x):
        return at_the_end(x, counts[name], dim) if name in counts else x

    def cut(name, x, like):
        return (
            x.detach().narrow(dim, -like.size(dim), like.size(dim)).clone() if name in counts else x
        )

    *_, upstream = arguments.values()
    small = {name: x for name, x in arguments.items() if x is not upstream}
    leaves = {name: grow(name, x).detach().requires_grad_() for name, x in small.items()}
    output = operator(**leaves)
    sizes = [x.numel() for x in (output, *leaves.values())]
    assert not counts or max(sizes) > 2**31
    # The output makes room for the gradients.
    edge, output = get_gradient_edge(output), cut("upstream", output, upstream)
    grads = torch.autograd.grad([edge], list(leaves.values()), [grow("upstream", upstream)])
    named = zip(small.items(), grads, strict=True)
    return {"output": output} | {name: cut(name, grad, x) for (name, x), grad in named}


def assert_all_close(actual, expected):
    for name, value in expected.items():
        assert_close(actual[name], value, name=name)


def test_scan():
    arguments = scan_inputs(2, 256, 256, 1, optional=["D"], dtype=torch.bfloat16)
    arguments = {name: x for name, x in arguments.items() if torch.is_tensor(x)}
    arguments |= {
        "delta": arguments["delta"].abs(),
        "upstream": torch.randn(2, 256, 256).bfloat16(),
    }
    counts = dict.fromkeys(["u", "delta", "B", "C", "upstream"], 2**15 + 1)
    expected = far_ends(hopgt.selective_scan, arguments, {})
    assert_all_close(far_ends(hopgt.selective_scan, arguments, counts), expected)


def test_packed_convolution():
    def convolve(x, weight):
        return hopgt.ops.causal_conv(x, weight, cu_seqlens=offsets([x.size(2) - 70, 30, 40]))

    x, upstream = torch.randn(2, 1, 256, 70).bfloat16()
    arguments = {"x": x, "weight": torch.randn(256, 4), "upstream": upstream}
    actual = far_ends(convolve, arguments, dict.fromkeys(["x", "upstream"], 2**23 + 35), dim=2)
    assert_all_close(actual, far_ends(convolve, arguments, {}))


@pytest.mark.parametrize(
    ("large", "widths"),
    [(["q", "upstream"], (4096, 1)), (["q", "upstream"], (1, 4096)), (["edge_emb"], (4096, 1))],
    ids=["q", "output", "edge_emb"],
)
def test_edge_attention(large, widths):
    # The first row takes the edges that are added, and neither its member nor its output counts.
    edge_index = torch.cat([torch.zeros(2, 1).long(), torch.randint(1, 6, [2, 39])], 1)
    arguments = {
        name: x.float() for name, x in make_inputs(6, 6, 1, *widths, edge_emb=[40]).items()
    }
    arguments["upstream"] = torch.randn(6, 1, widths[1])
    arguments["v"][0] = arguments["upstream"][0] = 0

    def attend(q, k, v, att, edge_emb):
        edges = at_the_end(edge_index + torch.tensor([[0], [len(q) - 6]]), len(edge_emb), dim=1)
        return hopgt.ops.edge_attention(q, k, v, att, edges, edge_emb=edge_emb)

    actual = far_ends(attend, arguments, dict.fromkeys(large, 2**19 + 3))
    assert_all_close(actual, far_ends(attend, arguments, {}))


@pytest.mark.parametrize(("width", "value_width"), [(2048, 1), (1, 2048)])
def test_hop_attention_over_lists_and_bitmaps(width, value_width):
    nodes = 2**15 + 1000  # Enough for a bitmap among 2²⁰.
    star = graphs.undirected(torch.stack([torch.arange(nodes), torch.zeros(nodes).long()]))

    def attend(q, k, v, att):
        first = len(k) - nodes
        hops = hopgt.hop_partition(star + first, 2, targets=first + torch.arange(len(q)))
        assert len(hops._bitmaps)
        return hopgt.hop_attention(q, k, v, att, hops)

    inputs = {"q": (4, 1, width), "k": (nodes, 1, width), "v": (nodes, 1, value_width)}
    inputs |= {"att": (1, width), "upstream": (4, 3, 1, value_width)}
    arguments = {name: torch.randn(shape) / 8 for name, shape in inputs.items()}
    actual = far_ends(attend, arguments, dict.fromkeys("kv", 2**20 + 9000))
    assert_all_close(actual, far_ends(attend, arguments, {}))


def test_pairs_in_bitmaps():
    leaves = torch.arange(1, SIDE)
    hops = hopgt.hop_partition(graphs.undirected(torch.stack([leaves, 0 * leaves])), 2)
    assert hops.counts.sum() == SIDE**2 > 2**31
    k, v = torch.randn(2, SIDE, 1, 1)
    z = hopgt.hop_attention(k, k, v, v[0], hops)
    assert_close(z[-9:], hopgt.reference.hop_attention(k[-9:], k, v, v[0], hops[-9:]))


def test_pairs_in_lists():
    leaves = torch.arange(2, SIDE)
    edge_index = torch.cat([torch.stack([leaves, 0 * leaves]), torch.tensor([[5, 7], [1, 1]])], 1)
    hops = hopgt.hop_partition(edge_index, 1, targets=(torch.arange(SIDE) == SIDE - 1).long())
    assert len(hops._members) > 2**31
    assert torch.equal(hops.neighbors(-2, 1), leaves)
    assert hops[-1].edge_index(1)[0].tolist() == [5, 7]


def test_edges():
    edge_index = untouched([2, 2**30 + 3], torch.int64)
    edge_index[:, -3:] = torch.tensor([[1, 2, 3], [2, 3, 4]])
    hops = hopgt.hop_partition(edge_index, 3, targets=torch.tensor([4]))
    assert [hops.neighbors(0, hop).tolist() for hop in range(4)] == [[4], [3], [2], [1]]


@pytest.mark.parametrize("queries", [1, 8], ids=["direct", "filtered"])
def test_knn(queries):
    x, y = 3 + torch.randn(50, 512), 3 + torch.randn(queries, 512)
    large = at_the_end(x, 2**22 + 25)
    found = hopgt.knn(large, y, 5)[1] - (len(large) - len(x))
    assert torch.equal(found, hopgt.reference.knn(x, y, 5)[1])
