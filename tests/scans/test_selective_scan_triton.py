"""The Triton scan with a GPU's division of the work, and compiled for GPUs."""

import pytest
import torch

import hopgt
from tests.device_work import device_work
from tests.scans.scan_cases import (
    assert_matches_reference,
    channels_last,
    is_float,
    results,
    scan_inputs,
)
from tests.triton_compiler import ARCHITECTURES, assert_fits, compile_launches, triton

MAMBA = {"optional": ("D", "z", "delta_bias"), "return_last_state": False}


@pytest.fixture
def device(monkeypatch):
    """By default the interpreter takes all states at once, and one span."""
    from hopgt.kernels.scans import selective_scan as kernels

    monkeypatch.setattr(kernels, "LANES", kernels.WARP)
    monkeypatch.setattr(kernels, "PROGRAMS", 4096)
    with hopgt.use_backend("triton"):
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 1, "channels": 3, "length": 100, "reverse": True},
        {"lengths": [32, 0, 2, 70, 1], "channels": 2, "forms": ("constant", "shared")},
        {"batch": 5, "length": 8, "channels": 2},
        {"batch": 1, "length": 33, "channels": 18, "states": 3, "forms": (2, "constant")},
        {"batch": 1, "length": 4, "channels": 66, "states": 2, "forms": (2, 2)},
        pytest.param({"batch": 1, "channels": 1, "length": 580}, marks=pytest.mark.slow),
    ],
    ids=["long", "packed", "whole rows", "state blocks", "channel blocks", "long chain"],
)
def test_spans_and_blocks(device, sizes):
    arguments = scan_inputs(**sizes)
    arguments["A"] /= 50  # So that states reach across several spans.
    assert_matches_reference(arguments, device)


@pytest.mark.gpu
def test_nan_stays_in_its_sequence_across_spans(device):
    arguments = scan_inputs(lengths=[33, 34, 31], channels=1, optional=())
    arguments["u"][..., [0, -1]] = arguments["C"][..., [0, -1]] = torch.nan
    actual = results(hopgt.selective_scan, arguments, device)
    for name in "y", "grad u", "grad delta":
        assert actual[name].isnan().any()
        assert actual[name][..., 33:67].isfinite().all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it patches the interpreter")
@pytest.mark.parametrize(
    ("batch", "length", "launches"), [(2, 999, 8), (512, 48, 5), (1100, 40, 5)]
)
def test_launches(device, batch, length, launches):
    """Where the rows fill the chip, two of the five are sweeps. Elsewhere four of the eight."""
    arguments = scan_inputs(batch, 64, length, 4, **MAMBA)
    leaves = [x.requires_grad_() for x in arguments.values() if is_float(x)]
    with device_work() as counts:
        torch.autograd.grad(hopgt.selective_scan(**arguments), leaves, leaves[0])
    assert (counts["launches"], counts["waits"]) == (launches, 0)


def run_scan(options):
    results(
        hopgt.selective_scan, scan_inputs(**{"channels": 64, "states": 16, "length": 80} | options)
    )


def run_conv(dtype, transposed):
    x = torch.randn(1, 64, 80, dtype=dtype)
    arguments = {"x": channels_last(x) if transposed else x, "weight": x[0, :, :4].clone()}
    if transposed:
        arguments |= {"bias": x[0, :, 0].clone(), "cu_seqlens": torch.tensor([0, 80])}
    results(hopgt.ops.causal_conv, arguments | {"reverse": transposed})


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_main_configurations_do_not_spill(architecture, dtype, transposed):
    options = MAMBA | {"dtype": dtype, "transposed": transposed}
    kernels = compile_launches(architecture, run_scan, options)
    assert {"scan", "chain", "carry_back", "differentiate"} <= {kernel.name for kernel in kernels}
    assert_fits(compile_launches(architecture, run_conv, dtype, transposed))
    assert_fits(kernels, may_spill=True)
    if triton.__version__.startswith("3.6.") and 0 < max(k.stack_bytes for k in kernels) <= 56:
        pytest.xfail("Triton 3.6 spills a few of the scan's registers")
    assert_fits(kernels)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "options",
    [
        {"lengths": [5, 70], "reverse": True, "dtype": torch.float16, "states": 300},
        {"forms": ("constant", 8), "optional": (), "dtype": torch.float64},
        {"forms": ("shared", "constant"), "channels": 1, "states": 1, "delta_softplus": False},
    ],
    ids=["packed with states", "narrow groups", "smallest"],
)
def test_other_configurations_compile(architecture, options):
    kernels = compile_launches(architecture, run_scan, options)
    kernels += compile_launches(architecture, run_conv, options.get("dtype", torch.float32), True)
    assert_fits(kernels, may_spill=True)


@pytest.mark.slow
def test_new_lengths_compile_nothing_new():
    """Triton does specialise on whether a stride is a multiple of 16, so both lengths are."""
    first, second = (
        compile_launches(90, run_scan, MAMBA | {"transposed": True} | sizes)
        for sizes in ({}, {"batch": 3, "length": 112})
    )
    assert {kernel.key for kernel in second} <= {kernel.key for kernel in first}
