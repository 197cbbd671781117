from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import hopgt
from hopgt.nn import GraphMamba, Mamba, Mamba2
from tests.scans.scan_cases import offsets
from tests.support import assert_close

BLOCKS = {
    "Mamba": partial(Mamba, 8, bias=True),
    "Mamba2": partial(Mamba2, 8, d_state=3, headdim=4, ngroups=2, bias=True, dt_limit=(0.01, 0.05)),
    "Mamba2, other options": partial(
        Mamba2,
        8,
        20,
        d_conv=2,
        headdim=3,
        d_ssm=9,
        D_has_hdim=True,
        norm_before_gate=True,
        conv_bias=False,
    ),
    "Mamba2, no norm": partial(Mamba2, 8, d_state=3, headdim=16, rmsnorm=False),
}
each_block = pytest.mark.parametrize("new_block", BLOCKS.values(), ids=BLOCKS)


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


@pytest.mark.parametrize("groups", [1, 2])
def test_mamba2_agrees_with_transformers(float_device, groups):
    mamba = pytest.importorskip("transformers.models.mamba2.modeling_mamba2")
    pytest.importorskip("transformers", "5.27")  # Its norm has had groups since then.
    sizes = {"num_heads": 4, "head_dim": 10, "state_size": 6, "n_groups": groups, "chunk_size": 8}
    mixer = mamba.Mamba2Mixer(mamba.Mamba2Config(hidden_size=20, **sizes), 0)
    block, x = Mamba2(20, d_state=6, headdim=10, ngroups=groups), torch.randn(2, 11, 20)
    block.load_state_dict(mixer.state_dict())
    actual = outputs_and_gradients(block.to(float_device), x.to(float_device))
    assert_all_close(actual, outputs_and_gradients(mixer, x))


@each_block
@torch.no_grad()
def test_a_decoding_step_is_one_fused_call(float_device, new_block):
    block, x = new_block(device=float_device), torch.randn(2, 6, 8, device=float_device)
    for parameter in block.D, block.A_log:
        parameter += torch.randn_like(parameter)
    expected = block(x)
    for backend in hopgt.backend_for("ssd_scan", float_device), "reference":
        states = block.allocate_inference_cache(2, 6)
        with hopgt.use_backend(backend), torch.autograd.profiler.profile() as profile:
            steps = [block.step(token, *states)[0] for token in x.split(1, dim=1)]
        assert_close(torch.cat(steps, dim=1), expected)
        calls = {event.name for event in profile.function_events if "hopgt::" in event.name}
        assert calls == (set() if backend == "reference" else {"hopgt::decode_step"})


@torch.no_grad()
def test_a_decoding_step_on_any_number_of_threads(threads):
    for block in Mamba(300, 33), Mamba2(96, 100, headdim=32, ngroups=2):
        x, states = torch.randn(3, 3, block.d_model), block.allocate_inference_cache(3, 3)
        steps = [block.step(token, *states)[0] for token in x.split(1, dim=1)]
        assert_close(torch.cat(steps, dim=1), block(x))


@each_block
def test_padding_is_skipped_wherever_it_is(new_block):
    block, x = new_block(), torch.randn(4, 6, 8)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 0, 1, 0, 0], [0] * 6, [1] * 6])

    def one_by_one(x):
        rows = [block(row[kept][None])[0] for row, kept in zip(x, mask.bool(), strict=True)]
        return torch.zeros_like(x).index_put((mask.bool(),), torch.cat(rows))

    x[mask == 0] = torch.nan
    masked = outputs_and_gradients(block, x, partial(block, attention_mask=mask))
    assert_all_close(masked, outputs_and_gradients(block, x, one_by_one))


@each_block
@pytest.mark.parametrize("form", ["packed", "padded"])
@torch.no_grad()
def test_a_cache_continues_sequences_of_any_lengths(new_block, form):
    block, x, done = new_block(layer_idx=0), torch.randn(3, 9, 8), torch.zeros(3, 1).long()
    params, expected = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={}), block(x)
    for lengths in [5, 0, 1], [1, 2, 0], [3, 7, 2]:
        mask = (torch.arange(9) >= done) & (
            torch.arange(9) < (done := done + torch.tensor(lengths)[:, None])
        )
        if form == "packed":
            out = block(x[mask][None], inference_params=params, cu_seqlens=offsets(lengths))[0]
        else:
            out = block(x, inference_params=params, attention_mask=mask)[mask]
        assert_close(out, expected[mask])
        params.seqlen_offset += 1


def test_mamba2s_forms_of_packing():
    block, x = BLOCKS["Mamba2"](), torch.randn(2, 5, 8)
    expected = torch.cat([block(part) for part in x.view(1, 10, 8).split([2, 3, 5], 1)], 1)
    seq_idx = torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    assert_close(block(x, seq_idx=seq_idx), expected.view(2, 5, 8))
    assert_close(block(x.view(10, 8), 10, cu_seqlens=offsets([2, 3, 5])), expected[0])


def test_graph_mamba_on_mamba2_keeps_graphs_apart():
    layer, x = GraphMamba(8, block="mamba2"), torch.randn(9, 8)
    torch.nn.init.normal_(layer.block.out_proj.weight)
    no_edges = torch.empty(2, 0).long()
    expected = torch.cat([layer(part, no_edges) for part in x.split([2, 7])])
    assert_close(layer(x, no_edges, (torch.arange(9) >= 2).long()), expected)


def test_initial_weights():
    block = Mamba(40, d_state=3, dt_min=0.01, dt_max=0.2, dt_init="constant", dtype=torch.bfloat16)
    assert block.A_log.dtype == block.D.dtype == torch.float32
    assert_close(block.A_log.exp(), torch.tensor([1.0, 2, 3]).expand(80, 3))
    assert_close(block.dt_proj.weight, torch.full((80, 3), 3**-0.5))
    step = F.softplus(block.dt_proj.bias.float())
    assert 0.0098 < step.min() < 0.02 < 0.1 < step.max() < 0.204


@each_block
def test_steps_equal_forward(float_device, new_block):
    block, x = new_block(device=float_device), torch.randn(2, 6, 8, device=float_device)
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
@pytest.mark.parametrize("name", ["Mamba", "Mamba2"])
def test_compiles(backend, name):
    block = BLOCKS[name]()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for lengths in [40, 5], [3, 9, 60]:
        x, bounds = torch.randn(1, sum(lengths), 8), offsets(lengths)
        actual, expected = (
            outputs_and_gradients(block, x, lambda x, f=f, at=bounds: f(x, cu_seqlens=at))
            for f in (compiled, block)
        )
        assert_all_close(actual, expected)


@torch.no_grad()
def test_a_decoding_step_refuses_a_parameter_of_another_size():
    block = Mamba(8)
    block.A_log = torch.nn.Parameter(block.A_log[:, :3])
    with pytest.raises(ValueError, match=r"A_log to have shape \[16, 16\]"):
        block.step(torch.ones(1, 1, 8), *block.allocate_inference_cache(1, 1))


def test_bad_arguments():
    block, x = Mamba(8), torch.randn(1, 3, 8)
    params = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})
    with pytest.raises(ValueError, match=r"hidden_states to have shape \[b, L, 8\]"):
        block(x[0])
    with pytest.raises(ValueError, match="layer_idx"):
        block(x, params)
    with pytest.raises(ValueError, match="reverse"):
        block(x, params, reverse=True)
    with pytest.raises(ValueError, match=r"attention_mask to have shape \[1, 3\]"):
        block(x, attention_mask=torch.ones(3))
    with pytest.raises(ValueError, match="process_group"):
        Mamba2(32, process_group=object())
    with pytest.raises(ValueError, match="headdim"):
        Mamba2(8)
    with pytest.raises(ValueError, match=r"conv_state to have shape \[1, 16, 4\]"):
        block.step(x, *block.allocate_inference_cache(2, 1))
    with pytest.raises(ValueError, match="dt_init"):
        Mamba(8, dt_init="zeros")
