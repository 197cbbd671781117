"""`accelerate` on small random models of `transformers`, against the originals."""

import copy
import inspect
import pickle

import pytest
import torch

import hopgt
from hopgt.nn import transformers_mixers as mixers
from tests.support import assert_close

transformers = pytest.importorskip("transformers", mixers.OLDEST)

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
ATTENTION = {"intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
HEADS = {
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_d_state": 8,
    "mamba_n_groups": 2,
    "mamba_chunk_size": 16,
}
CONFIGS = {
    "Mamba": {"state_size": 8, "use_bias": True},
    "FalconMamba": {"state_size": 8},
    "Mamba2": {
        "num_heads": 4,
        "head_dim": 16,
        "n_groups": 2,
        "state_size": 8,
        "chunk_size": 16,
        "time_step_limit": (0.01, 0.05),
    },
    "Jamba": ATTENTION
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
    "Bamba": ATTENTION | HEADS | {"attn_layer_indices": [1]},
    "GraniteMoeHybrid": ATTENTION
    | HEADS
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 32,
    },
    "FalconH1": ATTENTION
    | HEADS
    | {"mamba_d_ssm": 64, "ssm_in_multiplier": 0.5, "ssm_multipliers": [0.5, 1.0, 2.0, 1.0, 0.3]},
    "Zamba2": ATTENTION
    | {
        "layers_block_type": ["mamba", "hybrid"],
        "n_mamba_heads": 4,
        "mamba_d_state": 8,
        "chunk_size": 16,
    },
    "NemotronH": ATTENTION
    | {
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 16,
        "head_dim": 8,
    },
}
each_model = pytest.mark.parametrize("name", CONFIGS)


def twins(name):
    config = getattr(transformers, f"{name}Config")(
        **SMALL | CONFIGS[name], pad_token_id=0, eos_token_id=None, bos_token_id=None
    )
    original = transformers.AutoModelForCausalLM.from_config(config).eval()
    fast = hopgt.accelerate(copy.deepcopy(original))
    assert any(isinstance(module, mixers.Mixer) for module in fast.modules())
    return fast, original


def left_padded(length):
    mask = (torch.arange(length) >= torch.tensor([[0], [3]])).long()
    return {"input_ids": torch.randint(1, 50, (2, length)) * mask, "attention_mask": mask}


@each_model
def test_training(name):
    inputs, results = left_padded(70), []
    for model in twins(name):
        with torch.autograd.profiler.profile() as profile:
            out = model.train()(**inputs, labels=inputs["input_ids"], use_cache=False)
        grads = torch.autograd.grad(out.loss, list(model.parameters()), materialize_grads=True)
        is_fused = any(event.name.endswith("_scan") for event in profile.function_events)
        results.append((is_fused, out.logits, torch.cat([grad.flatten() for grad in grads])))
    assert results[0][0]
    for actual, expected in zip(results[0][1:], results[1][1:], strict=True):
        assert_close(actual, expected)


@each_model
@pytest.mark.parametrize("beams", [1, 3])
def test_generate(name, beams):
    options = {"max_new_tokens": 6, "num_beams": beams, "do_sample": False, "output_logits": True}
    inputs = left_padded(7) | options | {"return_dict_in_generate": True}
    actual, expected = (model.generate(**inputs) for model in twins(name))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))


@each_model
@torch.no_grad()
def test_prefill_in_chunks_equals_the_originals_single_pass(name):
    """The original of the first Mamba drops its cached state when it gets several tokens."""
    (fast, original), tokens = twins(name), torch.randint(1, 50, (2, 90))
    names = inspect.signature(fast.forward).parameters
    key = "cache" if "cache" in names else "past_key_values"
    cache, parts = {key: transformers.DynamicCache(config=fast.config), "use_cache": True}, []
    for positions in torch.arange(90).split([2, 70, 18]):
        place = {"position_ids": positions[None]} if "position_ids" in names else {}
        parts.append(fast(tokens[:, positions], **cache, **place).logits)
    assert_close(torch.cat(parts, 1), original(tokens).logits)


@pytest.mark.parametrize("name", ["Mamba", "Mamba2"])
def test_it_saves_pickles_and_leaves_other_models_alone(name, tmp_path):
    (fast, original), tokens = twins(name), torch.randint(1, 50, (1, 5))
    assert not any(isinstance(module, mixers.Mixer) for module in original.modules())
    hopgt.accelerate(fast).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(tokens).logits, original(tokens).logits)
    mixer, x = fast.backbone.layers[0].mixer, torch.randn(1, 5, 32)
    assert torch.equal(pickle.loads(pickle.dumps(mixer))(x), mixer(x))


@pytest.mark.parametrize("name", ["Mamba", "Mamba2"])
def test_calls_that_the_original_serves(name):
    """A cache that records its past, as in assisted decoding, and a hooked convolution."""
    (fast, original), tokens = twins(name), torch.tensor([[1, 2, 3, 1, 2, 3, 1, 2]])
    options = {"max_new_tokens": 6, "prompt_lookup_num_tokens": 2, "do_sample": False}
    assert torch.equal(fast.generate(tokens, **options), original.generate(tokens, **options))
    for layer in fast.backbone.layers:
        layer.mixer.conv1d.register_forward_hook(lambda *_: None)
    assert torch.equal(fast(tokens).logits, original(tokens).logits)


@pytest.mark.parametrize("change", ["version", "code"])
def test_what_is_not_recognised_is_left_alone(monkeypatch, change):
    model = twins("Mamba")[1]
    kind = type(model.backbone.layers[0].mixer)
    if change == "version":
        monkeypatch.setattr(mixers, "OLDEST", "5.999")
    else:
        monkeypatch.setattr(kind, "forward", lambda self, x: self.mamba_scan_forward(self.novelty))
    monkeypatch.setattr(mixers, "drop_in_for", mixers.drop_in_for.__wrapped__)
    with pytest.warns(UserWarning, match="does not recognise MambaMixer of transformers 5"):
        assert type(hopgt.accelerate(model).backbone.layers[0].mixer) is kind
