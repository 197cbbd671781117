import math

import pytest
import torch

import hopgt
from hopgt.checks import FLOAT_DTYPES
from tests.scans.ssd_cases import assert_matches_reference, results, ssd_inputs
from tests.support import assert_close


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"length": 1},
        {"length": 5, "batch": 3, "optional": (), "return_final_states": False},
        {"length": 129, "batch": 1, "heads": 2, "p": 64, "groups": 1, "n": 16, "optional": ()},
        {"length": 64, "batch": 1, "heads": 3, "p": 1, "groups": 3, "n": 100},
        {"length": 66, "batch": 1, "heads": 2, "p": 83, "groups": 1, "n": 1},
        {"lengths": [3, 0, 130, 64, 1, 0], "heads": 2},
        {"lengths": [70, 0, 65], "heads": 2, "optional": ()},
        {"length": 9, "dt_softplus": False, "dt_limit": (0.1, 0.9)},
        {"length": 9, "D": torch.ones(4, 5).cumsum(1)},
        {"length": 0},
        {"batch": 0},
        {"p": 0},
        {"n": 0, "length": 9},
    ],
    ids=lambda sizes: str(sizes)[:50],
)
def test_equals_reference(float_device, sizes):
    assert_matches_reference(ssd_inputs(**sizes), float_device)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_dtypes(float_device, dtype):
    assert_matches_reference(ssd_inputs(batch=1), float_device, dtype)


@pytest.mark.parametrize("sizes", [{"batch": 1, "groups": 1}, {"lengths": [5] * 30 + [150]}])
def test_any_number_of_threads(threads, sizes):
    assert_matches_reference(ssd_inputs(length=300, heads=6, p=32, n=32, **sizes))


def test_it_is_the_selective_scan_with_one_decay_for_each_head():
    a = ssd_inputs(optional=(), return_final_states=False)
    u, delta = a["x"].flatten(2).mT, a["dt"].repeat_interleave(5, 2).mT
    A, B, C = a["A"].repeat_interleave(5)[:, None].expand(-1, 7), a["B"], a["C"]
    y = hopgt.selective_scan(u, delta, A, B.movedim(1, 3), C.movedim(1, 3), delta_softplus=True)
    assert_close(hopgt.ssd_scan(**a).flatten(2), y.mT)


@pytest.mark.parametrize("rate", [8.0, 30.0, 1e9])
def test_very_fast_decay(float_device, rate):
    """One step in ten forgets nearly all, between steps that forget little."""
    arguments = ssd_inputs(batch=1, length=80, optional=("initial_states",), dt_softplus=False)
    arguments["A"] = torch.full([4], -rate).double()
    arguments["dt"] = torch.where(torch.rand(1, 80, 4) < 0.1, 1, 0.01 / rate).double()
    assert_matches_reference(arguments, float_device)
    arguments["dt"] = torch.ones(1, 80, 4)
    assert_matches_reference(arguments, float_device)


def test_very_slow_decay(instruction_set):
    """Each step's decay rounds to 1 in float32, and each chunk's by up to 3e-8."""
    length, rate = 26_000, 1.3e-8
    zeros, ones = torch.zeros(1, length, 1, 1), torch.ones(1, length, 1, 1)
    y = hopgt.ssd_scan(
        zeros, ones[..., 0], torch.tensor([-rate]), ones, ones, initial_states=ones[:, :1]
    )
    assert float(y[0, -1]) == pytest.approx(math.exp(-rate * length), rel=1e-5)


def test_seq_idx_restarts_the_state(float_device):
    packed = ssd_inputs(lengths=[3, 70, 9], heads=2, optional=(), return_final_states=False)
    seq_idx = torch.tensor([4, 0, 4]).repeat_interleave(torch.tensor([3, 70, 9]))[None]
    marked = packed | {"cu_seqlens": None, "seq_idx": seq_idx}
    expected = results(hopgt.reference.ssd_scan, packed)
    for key, value in results(hopgt.ssd_scan, marked, float_device, torch.float32).items():
        assert_close(value, expected[key], name=key)


@pytest.mark.parametrize("name", ["x", "dt", "B", "C", "initial_states"])
def test_a_nan_stays_in_its_sequence(float_device, name):
    arguments = ssd_inputs(lengths=[66, 7], heads=2, groups=1, optional=("initial_states",))
    arguments[name][0, 0] = torch.nan
    actual = results(hopgt.ssd_scan, arguments, float_device, torch.float32)
    assert actual["y"][0, 0].isnan().any()
    for key in "y", "grad x", "grad dt", "grad B", "grad C":
        assert actual[key][0, 66:].isfinite().all(), key
    assert actual["final"][1].isfinite().all()
    assert actual["grad initial_states"][1].isfinite().all()


def test_backward_keeps_no_state_for_each_step():
    arguments, saved = ssd_inputs(1, 640, 2, 32, 1, 32, optional=()), []
    arguments["x"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        hopgt.ssd_scan(**arguments)
    assert max(saved) == arguments["x"].numel()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dt": torch.ones(1, 9, 3).double()}, ValueError, r"dt to have shape \[1, 9, 4\]"),
        ({"C": torch.ones(1, 9, 1, 7).double()}, ValueError, "C to have shape"),
        (
            dict.fromkeys("BC", torch.ones(1, 9, 3, 7).double()),
            ValueError,
            "B.*divides the 4 heads",
        ),
        (
            {"cu_seqlens": torch.tensor([0, 8])},
            ValueError,
            "cu_seqlens to run from 0 to the length",
        ),
        ({"cu_seqlens": torch.tensor([0, 4, 9])}, ValueError, "initial_states to have shape"),
        ({"seq_idx": torch.ones(9).long()}, ValueError, "seq_idx"),
        ({"dt_limit": (1, 0)}, ValueError, r"dt_limit\[1\]"),
        ({"A": torch.ones(4)}, TypeError, "A to have dtype"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        hopgt.ssd_scan(**ssd_inputs(1, 9) | change)
