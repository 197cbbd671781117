"""The Triton kernels of `ssd_scan` and of the decoding step: races, and compiled for GPUs."""

from importlib import import_module

import pytest
import torch

import hopgt
from tests.scans.ssd_cases import assert_matches_reference, results, ssd_inputs
from tests.triton_compiler import ARCHITECTURES, assert_fits, compile_launches


@pytest.mark.parametrize("sizes", [{"lengths": [65, 0, 129, 3]}, {"length": 65}])
def test_programs_neither_race_nor_stray(triton_device, monkeypatch, sizes):
    if not torch.cuda.is_available():
        import_module("tests.triton_interpreter").watch_memory(monkeypatch)
    assert_matches_reference(ssd_inputs(heads=2, groups=1, p=33, n=34, **sizes), triton_device)


def run_scan(dtype, options):
    arguments = ssd_inputs(**{"length": 80, "heads": 2, "p": 64, "groups": 1, "n": 128} | options)
    results(hopgt.ssd_scan, arguments, dtype=dtype)


@torch.no_grad()
def run_step(name, dtype):
    block = getattr(hopgt.nn, name)(64, dtype=dtype)
    block.step(torch.ones(2, 1, 64, dtype=dtype), *block.allocate_inference_cache(2, 1))


TRAINING = {"optional": ("D",), "return_final_states": False}
MAIN = {
    "bfloat16": (run_scan, torch.bfloat16, TRAINING),
    "short": (run_scan, torch.float32, {"length": 5, "p": 16, "n": 16}),
    "Mamba's step": (run_step, "Mamba", torch.bfloat16),
    "Mamba-2's step": (run_step, "Mamba2", torch.float32),
}
OTHER = {
    "float32": (run_scan, torch.float32, TRAINING),
    "packed with states": (run_scan, torch.float16, {"lengths": [5, 70], "p": 24, "n": 40}),
    "float64": (run_scan, torch.float64, {"p": 1, "n": 1}),
}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", MAIN | OTHER)
def test_compiles_and_fits(name, architecture):
    kernels = compile_launches(architecture, *(MAIN | OTHER)[name])
    assert_fits(kernels, may_spill=name in OTHER)
    if name in ("bfloat16", "float32"):
        assert all("mma" in kernel.ptx for kernel in kernels)
