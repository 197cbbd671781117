"""A submodule that is not plain is called, so that tools which change one take effect."""

import copy
import types

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import hopgt
from tests.subjects import LAYERS, subject

EDGES = torch.tensor([[0, 1, 2, 3, 3, 4], [1, 2, 0, 0, 3, 2]])


def weighted(layer):
    kinds = nn.Linear, nn.Conv1d, pyg.Linear
    return [name for name, part in layer.named_modules() if isinstance(part, kinds)]


class Double(nn.Module):
    def forward(self, x):
        return 2 * x


def scale_by_hook(part):
    part.register_forward_hook(lambda _, inputs, output: 2 * output)


def scale_by_patch(part):
    forward = part.forward
    part.forward = lambda x: 2 * forward(x)


def scale_by_subclass(part):
    kind = type(part)
    part.__class__ = type("Scaled", (kind,), {"forward": lambda self, x: 2 * kind.forward(self, x)})


def scale_by_parametrisation(part):
    for name, _ in list(part.named_parameters()):
        parametrize.register_parametrization(part, name, Double())


def scale_by_pruning(part):
    for name, value in list(part.named_parameters()):
        prune.custom_from_mask(part, name, torch.ones_like(value))
        getattr(part, f"{name}_mask").fill_(2)


@pytest.mark.parametrize(
    "scale",
    [scale_by_hook, scale_by_patch, scale_by_subclass, scale_by_parametrisation, scale_by_pruning],
)
@pytest.mark.parametrize("name", LAYERS)
def test_a_changed_submodule_acts_as_its_changed_weights_do(name, scale):
    function, _, inputs, _ = subject(name)
    for path in weighted(function):
        changed, plain = copy.deepcopy(function), copy.deepcopy(function)
        scale(changed.get_submodule(path))
        for parameter in plain.get_submodule(path).parameters():
            parameter.detach().mul_(2)
        torch.testing.assert_close(changed(*inputs), plain(*inputs), msg=path)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("bounds", [None, [0, 2, 2, 3, 9]])
def test_a_called_convolution_keeps_to_each_sequence(bounds, reverse):
    block, x = hopgt.nn.Mamba(8), torch.randn(1, 9, 8)
    order = {"cu_seqlens": bounds and torch.tensor(bounds), "reverse": reverse}
    fused = block(x, **order)
    block.conv1d.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(block(x, **order), fused)


def mamba():
    return hopgt.nn.Mamba(8, layer_idx=0), (torch.randn(2, 9, 8),)


def gatv2():
    return hopgt.nn.GATv2Conv(8, 4, 2, edge_dim=3), (torch.randn(5, 8), EDGES, torch.randn(6, 3))


@pytest.mark.parametrize("make", [mamba, gatv2])
def test_lora(make):
    peft = pytest.importorskip("peft")
    layer, inputs = make()
    merged = copy.deepcopy(layer)
    names = [name for name in weighted(layer) if name != "conv1d"]
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=names, init_lora_weights=False)
    for part in layer.modules():  # peft takes PyG's linear layers only when told how.
        if isinstance(part, pyg.Linear):
            part.out_features, part.in_features = part.weight.shape
    config._register_custom_module({pyg.Linear: peft.tuners.lora.Linear})
    model = peft.get_peft_model(layer, config)
    for name in names:
        merged.get_submodule(name).weight.data += layer.get_submodule(name).get_delta_weight(
            "default"
        )
    output = model(*inputs)
    torch.testing.assert_close(output, merged(*inputs))
    adapters = [x for x in model.parameters() if x.requires_grad]
    assert len(adapters) == 2 * len(names)
    assert all(grad.any() for grad in torch.autograd.grad(output.square().sum(), adapters))


@pytest.mark.parametrize("make", [mamba, gatv2])
def test_cpu_offload(make):
    accelerate = pytest.importorskip("accelerate")
    layer, inputs = make()
    expected = layer(*inputs)
    accelerate.cpu_offload(layer, torch.device("cpu"))
    assert all(x.is_meta for x in layer.parameters())
    torch.testing.assert_close(layer(*inputs), expected)
    if make is mamba:
        cache = types.SimpleNamespace(key_value_memory_dict={}, seqlen_offset=0)
        torch.testing.assert_close(layer(*inputs, cache), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
@pytest.mark.parametrize("make", [mamba, gatv2])
def test_dynamic_quantisation(make):
    layer, inputs = make()
    for name, part in list(layer.named_children()):
        if isinstance(part, pyg.Linear):  # Torch quantises its own class only.
            own = nn.Linear(*part.weight.shape[::-1], bias=part.bias is not None)
            own.load_state_dict(part.state_dict())
            setattr(layer, name, own)
    quantised = torch.ao.quantization.quantize_dynamic(layer, {nn.Linear})
    assert not any(type(part) is nn.Linear for part in quantised.modules())
    error = (quantised(*inputs) - layer(*inputs)).norm() / layer(*inputs).norm()
    assert 0 < error < 0.05


def test_a_hooked_aggregation_and_a_patched_message_run():
    conv, inputs = gatv2()
    doubled = 2 * conv(*inputs)
    with conv.aggr_module.register_forward_hook(lambda _, inputs, output: 2 * output):
        torch.testing.assert_close(conv(*inputs), doubled)
    conv.message = lambda x_j, alpha: 2 * x_j * alpha[..., None]
    torch.testing.assert_close(conv(*inputs), doubled)


@pytest.mark.parametrize("number", [np.float32, np.float64, torch.tensor])
@pytest.mark.parametrize("shape", [(6, 1, 3), (6, 1, 1, 3)])
def test_gatv2_takes_the_numbers_and_shapes_that_pyg_takes(number, shape):
    settings = {"edge_dim": 3, "negative_slope": number(0.25), "dropout": number(0.0)}
    ours, theirs = hopgt.nn.GATv2Conv(8, 4, **settings), pyg.GATv2Conv(8, 4, **settings)
    ours.load_state_dict(theirs.state_dict())
    inputs = torch.randn(5, 8), EDGES, torch.randn(shape)
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_does_not_advance_a_cache_twice(reentrant):
    block, (x,) = mamba()
    states = block.allocate_inference_cache(2, 0)
    y = checkpoint(lambda x: block.step(x, *states)[0], x.requires_grad_(), use_reentrant=reentrant)
    before = copy.deepcopy(states)
    with pytest.raises(RuntimeError, match="Mamba: checkpointing"):
        y.sum().backward()
    torch.testing.assert_close(states, before, rtol=0, atol=0)
