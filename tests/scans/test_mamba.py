from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from hopgt.nn import Mamba
from tests.scans.scan_cases import offsets
from tests.support import assert_close


def outputs_and_gradients(block, x, call=None):
    x = x.detach().requires_grad_()
    y = (call or block)(x)
    inputs = {"x": x, **dict(block.named_parameters())}
    grads = torch.autograd.grad(y.float().square().sum(), list(inputs.values()))
    return {"y": y, **dict(zip(inputs, grads, strict=True))}


def assert_all_close(actual, expected, tolerance=None):
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        assert_close(value, expected[name], tolerance, name)


@pytest.mark.parametrize("bias", [False, True])
def test_agrees_with_transformers(float_device, bias):
    mamba = pytest.importorskip("transformers.models.mamba.modeling_mamba")
    config = mamba.MambaConfig(hidden_size=20, use_bias=bias, use_conv_bias=not bias)
    mixer, block = mamba.MambaMixer(config, 0), Mamba(20, bias=bias, conv_bias=not bias)
    block.load_state_dict(mixer.state_dict())
    x = torch.randn(2, 11, 20)
    actual = outputs_and_gradients(block.to(float_device), x.to(float_device))
    assert_all_close(actual, outputs_and_gradients(mixer, x))


def test_initial_weights():
    block = Mamba(40, d_state=3, dt_min=0.01, dt_max=0.2, dt_init="constant", dtype=torch.bfloat16)
    assert block.A_log.dtype == block.D.dtype == torch.float32
    assert_close(block.A_log.exp(), torch.tensor([1.0, 2, 3]).expand(80, 3))
    assert_close(block.dt_proj.weight, torch.full((80, 3), 3**-0.5))
    step = F.softplus(block.dt_proj.bias.float())
    assert 0.0098 < step.min() < 0.02 < 0.1 < step.max() < 0.204


def test_steps_equal_forward(float_device):
    block, x = Mamba(8, device=float_device), torch.randn(2, 6, 8, device=float_device)
    states = block.allocate_inference_cache(2, 6)
    steps = torch.cat([block.step(token, *states)[0] for token in x.split(1, dim=1)], dim=1)
    assert_close(steps, block(x))
    steps.sum().backward()  # The updates in place spoil nothing that backward needs.


@torch.no_grad()
def test_inference_params_continue_and_restart():
    block, x = Mamba(8, layer_idx=3), torch.randn(2, 9, 8)
    params = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})
    for lengths in [2, 1, 6], [7, 1, 1]:
        params.seqlen_offset, parts = 0, []
        for part in x.split(lengths, dim=1):
            parts.append(block(part, params))
            params.seqlen_offset += part.shape[1]
        assert_close(torch.cat(parts, dim=1), block(x))
    assert [state.shape for state in params.key_value_memory_dict[3]] == [(2, 16, 4), (2, 16, 16)]


@pytest.mark.parametrize("reverse", [False, True])
def test_nothing_leaks_between_sequences(float_device, reverse):
    block, x = Mamba(8, device=float_device), torch.randn(1, 8, 8, device=float_device)
    lengths, flip = [2, 0, 1, 5], [1] if reverse else []
    order = {"cu_seqlens": offsets(lengths).to(float_device), "reverse": reverse}

    def one_by_one(x):
        return torch.cat([block(part.flip(flip)).flip(flip) for part in x.split(lengths, 1)], 1)

    packed = outputs_and_gradients(block, x, lambda x: block(x, **order))
    assert_all_close(packed, outputs_and_gradients(block, x, one_by_one))


@pytest.fixture
def interpreter_rounds_to_nearest(monkeypatch):
    """As a GPU does. Triton's interpreter truncates to bfloat16, and that bias adds up."""
    if not find_spec("triton"):
        return
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def rounded(values, source, target, mode):
        if source.is_fp32() and target.is_bf16():
            values = torch.tensor(values).bfloat16().float().numpy()
        return convert(values, source, target, mode)

    monkeypatch.setattr(interpreter, "_convert_float", rounded)


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_close_to_float32(float_device, interpreter_rounds_to_nearest, autocast):
    block, x = Mamba(16, device=float_device), torch.randn(2, 9, 16, device=float_device)
    expected = outputs_and_gradients(block, x)
    if not autocast:
        block, x = block.bfloat16(), x.bfloat16()
    call = torch.autocast(float_device.type, torch.bfloat16, autocast)(block)
    actual = outputs_and_gradients(block, x, call)
    assert actual["y"].dtype == torch.bfloat16
    assert_all_close(actual, expected, 3e-2)  # The block rounds to 8 bits five times each way.


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles(backend):
    block = Mamba(8)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for lengths in [40, 5], [3, 9, 60]:
        x, bounds = torch.randn(1, sum(lengths), 8), offsets(lengths)
        actual, expected = (
            outputs_and_gradients(block, x, lambda x, f=f, at=bounds: f(x, cu_seqlens=at))
            for f in (compiled, block)
        )
        assert_all_close(actual, expected)


def test_bad_arguments():
    block, x = Mamba(8), torch.randn(1, 3, 8)
    params = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})
    with pytest.raises(ValueError, match=r"hidden_states to have shape \[b, L, 8\]"):
        block(x[0])
    with pytest.raises(ValueError, match="layer_idx"):
        block(x, params)
    with pytest.raises(ValueError, match="neither cu_seqlens"):
        block(x, params, cu_seqlens=offsets([3]))
    with pytest.raises(ValueError, match=r"conv_state to have shape \[1, 16, 4\]"):
        block.step(x, *block.allocate_inference_cache(2, 1))
    with pytest.raises(ValueError, match="dt_init"):
        Mamba(8, dt_init="zeros")
