"""Models of `transformers` with four layers of width 256, before and after `accelerate`."""

from copy import deepcopy
from dataclasses import dataclass

import pytest
import torch

import hopgt
from bench import cases
from bench.cases import OURS, sweep


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    peers: tuple[str, ...] = ("the original",)
    model: str
    batch: int = 1
    length: int = 16  # Without `backward`, of the prompt for 32 new tokens.


CONFIGS = {
    "Mamba": {"use_mambapy": True},
    "FalconMamba": {"use_mambapy": True},
    "Mamba2": {"num_heads": 8, "head_dim": 64, "n_groups": 1},
}
CASES = {
    f"{model}, {name}": Case(model=model, **axes)
    for model in CONFIGS
    for name, axes in {
        "a training step, 4 × 256": {"batch": 4, "length": 256},
        "generate": {"backward": False},
        "generate, 8 sequences": {"backward": False, "batch": 8},
    }.items()
}


@sweep("transformers", CASES)
def test_model(case, contender, measure):
    transformers = pytest.importorskip("transformers", "5.27")
    sizes = {"vocab_size": 1000, "hidden_size": 256, "num_hidden_layers": 4, "eos_token_id": None}
    config = getattr(transformers, f"{case.model}Config")(**sizes, **CONFIGS[case.model])
    original = transformers.AutoModelForCausalLM.from_config(config).train(case.backward)
    model = hopgt.accelerate(deepcopy(original)) if contender == OURS else original
    tokens = torch.randint(1, 1000, (case.batch, case.length))

    def run(model):
        if not case.backward:
            return model.generate(tokens, max_new_tokens=32, do_sample=False)
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
        optimizer.step()
        return loss.detach()

    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    torch.testing.assert_close(measure(lambda: run(model)), run(original))
