"""Every layer and model, used in the ways that PyTorch code takes for granted."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hopgt
from tests import graphs
from tests.support import assert_close


def hop_attention():
    edge_index = graphs.random_edges(90, 400)
    types = {"node_type": torch.randint(2, [90]), "edge_type": torch.randint(3, [400])}
    layer = hopgt.nn.HopAttention(16, 2, num_node_types=2, num_relations=3, dropout=0.2)
    return layer, (torch.randn(90, 16), hopgt.hop_partition(edge_index, 3, **types))


def hop_transformer():
    return hopgt.nn.HopTransformer(16, dropout=0.2), (torch.randn(90, 4, 16),)


def gatv2_conv():
    layer = hopgt.nn.GATv2Conv(16, 8, heads=2, dropout=0.2)
    return layer, (torch.randn(90, 16), graphs.random_edges(90, 400))


def mamba():
    return hopgt.nn.Mamba(16), (torch.randn(2, 40, 16),)


def h2gormer():
    data = hopgt.data.generate_graph(300, 1500)
    return hopgt.models.H2Gormer(data, 4, width=16, hops=2), (data, "author")


@pytest.fixture(params=[hop_attention, hop_transformer, gatv2_conv, mamba, h2gormer])
def case(request):
    return request.param()


def output_and_gradient(module, call):
    torch.manual_seed(1)
    out = call()
    loss = (out.float() * torch.randn(out.shape, generator=torch.Generator().manual_seed(2))).sum()
    grads = torch.autograd.grad(loss, list(module.parameters()), materialize_grads=True)
    return out, torch.cat([grad.flatten() for grad in grads])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(case, mode):
    module, inputs = case
    with mode():
        out = module.eval()(*inputs)
    assert not out.requires_grad
    expected, _ = output_and_gradient(module, lambda: module(*inputs))  # Nothing stale was cached.
    assert_close(out, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(case, dtype):
    module, inputs = case
    expected = output_and_gradient(module.eval(), lambda: module(*inputs))
    actual = output_and_gradient(module, lambda: torch.autocast("cpu", dtype)(module)(*inputs))
    assert_close(actual[0], expected[0], 0.05)
    assert_close(actual[1], expected[1], 0.15)  # Rounding moves some activations across a kink.


def test_checkpointing_redraws_the_same_dropout(case):
    module, inputs = case
    expected = output_and_gradient(module, lambda: module(*inputs))
    actual = output_and_gradient(module, lambda: checkpoint(module, *inputs, use_reentrant=False))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
def test_copies(case, clone):
    module, inputs = case
    expected = output_and_gradient(module, lambda: module(*inputs))
    twin = clone(module)
    torch.testing.assert_close(output_and_gradient(twin, lambda: twin(*inputs)), expected)
