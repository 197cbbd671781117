"""`GATv2Conv`, forward and backward, from a plain `edge_index` that each call converts anew."""

import pytest
import torch
import torch_geometric.nn as pyg

from bench.floor import Work
from hopgt.nn import GATv2Conv
from tests import graphs
from tests.support import assert_close

# Each gives its edges, and the layer's options.
CASES = {
    "DBLP": lambda: (graphs.real("dblp").edge_index, {}),
    "DBLP, edge features": lambda: (graphs.real("dblp").edge_index, {"edge_dim": 8}),
    "32 molecules": lambda: (graphs.molecules(32), {}),
}
CONTENDERS = ["hopgt", "compiled PyG", "PyG"]


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", CASES)
def test_gatv2_conv(measure, case, contender):
    compare(measure, case, contender, "cpu", autocast=False)


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
def test_gatv2_conv_gpu(measure, gpu, autocast, case, contender):
    compare(measure, case, contender, gpu.type, autocast)


def compare(measure, case, contender, device, autocast):
    torch.manual_seed(0)
    edge_index, options = CASES[case]()
    with torch.device(device):
        edge_index = edge_index.to(device)
        x = torch.randn(int(edge_index.max()) + 1, 64, requires_grad=True)
        edge_attr = torch.randn(edge_index.size(1), 8) if options else None
        upstream = torch.randn_like(x)
        theirs = pyg.GATv2Conv(64, 16, heads=4, **options)
        layer = (GATv2Conv if contender == "hopgt" else pyg.GATv2Conv)(64, 16, heads=4, **options)
    layer.load_state_dict(theirs.state_dict())
    if contender == "compiled PyG":
        torch.compiler.reset()
        layer.compile()

    def step(layer, autocast):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            out = layer(x, edge_index, edge_attr)
        return out, *torch.autograd.grad(out, [x, *layer.parameters()], upstream)

    name = f"GATv2Conv, {case}, 64 → 4 × 16, {device}{', bfloat16' if autocast else ''}"
    # x, its gradient, the output and its gradient; the edges; three products for each projection.
    products = 2 * 3 * 2 * x.numel() * 64
    work = Work(4 * x.nbytes + edge_index.nbytes, *((0, products) if autocast else (products, 0)))
    results = measure(
        name, contender, lambda: step(layer, autocast), work if device == "cuda" else None
    )
    # A few of millions of pre-activations round across LeakyReLU's kink.
    for actual, expected in zip(results, step(theirs, False), strict=True):
        assert_close(actual, expected, tolerance=1e-1 if autocast else 1e-3)
