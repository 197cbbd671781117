"""The Mamba block, beside those of `transformers` and `mambapy`."""

from dataclasses import dataclass, replace

import pytest
import torch

import hopgt
from bench import cases
from bench.cases import assert_all_close, step, sweep
from bench.floor import Work

STATES = 16


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    """A half `dtype` is that of autocast."""

    peers: tuple[str, ...] = ("transformers", "mambapy", "mambapy's loop")
    batch: int = 6
    length: int = 200
    width: int = 32


SHORT = Case(batch=1000, length=5, width=64)
BATCHED = Case(batch=4, length=2048, width=128, peers=("mambapy",))
CASES = {
    "batched: 4 × 2,048 × 128": BATCHED,
    "short: 1,000 × 5 × 64": SHORT,
    "base: 6 × 200 × 32": Case(),
    "tiny: 2 × 4 × 8": Case(batch=2, length=4, width=8),
    **{f"width {width}": Case(width=width) for width in (7, 100)},
    "bfloat16": Case(dtype=torch.bfloat16),
    "one thread": Case(threads=1),
    "forward alone": Case(backward=False),
}
ON_A_GPU = {
    "batched": BATCHED,
    "long": Case(batch=1, length=26_128, width=64),
    "short": replace(SHORT, batch=4057),
}
CASES |= {
    f"GPU, {name}": replace(case, device="cuda", peers=("transformers", "mambapy"))
    for name, case in ON_A_GPU.items()
}


def transformers_block(width):
    mamba = pytest.importorskip("transformers.models.mamba.modeling_mamba")
    # Its default, a loop that indexes each step, takes time quadratic in L in backward.
    return mamba.MambaMixer(mamba.MambaConfig(hidden_size=width, use_mambapy=True), 0)


def mambapy_block(width, pscan=True):
    mamba = pytest.importorskip("mambapy.mamba")
    return mamba.MambaBlock(mamba.MambaConfig(d_model=width, n_layers=1, pscan=pscan))


BLOCKS = {
    "hopgt": hopgt.nn.Mamba,
    "transformers": transformers_block,
    "mambapy": mambapy_block,
    "mambapy's loop": lambda width: mambapy_block(width, pscan=False),
}


def work(case, block, x):
    """Each matrix is in one product forward and two backward."""
    weights = sum(w.numel() for name, w in block.named_parameters() if name.endswith("proj.weight"))
    products, steps = (6, 20) if case.backward else (2, 7)
    flops = case.batch * case.length * (products * weights + steps * 2 * case.width * STATES)
    return Work((5 if case.backward else 2) * x.nbytes, flops)


@sweep("Mamba", CASES)
def test_block(case, contender, measure):
    ours = hopgt.nn.Mamba(case.width, device=case.device)
    x = torch.randn(case.batch, case.length, case.width, device=case.device, requires_grad=True)
    block = BLOCKS[contender](case.width).to(case.device)
    block.load_state_dict(ours.state_dict())

    def block_step(block, dtype):
        forward = block if dtype == torch.float32 else torch.autocast(case.device, dtype)(block)
        return step(lambda: forward(x), [x, *block.parameters()], case.backward)

    results = measure(block_step(block, case.dtype), work(case, ours, x))
    in_float32 = 1e-4 if case.device == "cpu" else 2e-3  # cuDNN uses TF32.
    tolerance = in_float32 if case.dtype == torch.float32 else 3e-2
    assert_all_close(results[:2], block_step(ours, torch.float32)()[:2], tolerance)
