"""The scan's kernels against the reference."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hopgt
from hopgt.checks import FLOAT_DTYPES, accumulation_dtype
from hopgt.ops.scans.selective_scan import CHUNK as CHUNKS
from tests.scans.scan_cases import (
    OPTIONAL,
    PER_STEP,
    assert_matches_reference,
    is_float,
    leaves,
    offsets,
    results,
    scan_inputs,
)
from tests.support import assert_close, relative_error

CHUNK = max(CHUNKS.values())  # A multiple of the other.
both_directions = pytest.mark.parametrize("reverse", [False, True])
both_orders = pytest.mark.parametrize("transposed", [False, True])


def test_reference_by_hand():
    u, one = torch.tensor([[[1.0, 2.0, 4.0]]]), torch.ones(1, 1)
    arguments = (u, torch.ones_like(u), (one / 2).log(), one, 3 * one, 10 * one[0])
    scan = hopgt.reference.selective_scan
    y, last = scan(*arguments, return_last_state=True, initial_state=2 * one[None])
    assert y.flatten().tolist() == pytest.approx([16, 29, 56.5])
    assert last.item() == pytest.approx(5.5)
    assert scan(*arguments, reverse=True).flatten().tolist() == pytest.approx([19, 32, 52])


@both_orders
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_dtypes_and_memory_orders(float_device, dtype, transposed):
    arguments = scan_inputs(2, 19, 19, 16, dtype=dtype, transposed=transposed, reverse=transposed)
    actual = assert_matches_reference(arguments, float_device)
    assert (actual["y"].dtype, actual["y"].stride()) == (dtype, arguments["u"].stride())
    assert actual["last state"].dtype == accumulation_dtype(dtype)


@pytest.mark.parametrize(
    "forms",
    [("constant",) * 2, ("constant", "shared"), (2, "constant"), (2, 2), (2, 3), ("shared", 6)],
    ids=str,
)
def test_forms_of_b_and_c(float_device, forms):
    assert_matches_reference(scan_inputs(length=5, forms=forms), float_device)


@pytest.mark.parametrize("optional", [(), *[(name,) for name in OPTIONAL]], ids=str)
def test_optional_arguments(float_device, optional):
    arguments = scan_inputs(optional=optional, delta_softplus=False, return_last_state=False)
    assert_matches_reference(arguments, float_device)


@pytest.mark.parametrize(
    ("channels", "length", "states"),
    [(15, CHUNK - 1, 3), (16, CHUNK, 4), (17, CHUNK + 1, 17), (1, 1, 1), (65, 2, 70), (3, 2, 300)],
)
def test_tile_edges(float_device, channels, length, states):
    assert_matches_reference(scan_inputs(1, channels, length, states), float_device)


@both_directions
def test_packed_sequences(float_device, reverse):
    arguments = scan_inputs(lengths=[0, 3, 1, 0, 0, 28, CHUNK + 2, 2, 0], reverse=reverse)
    arguments["cu_seqlens"] = arguments["cu_seqlens"].int().repeat_interleave(2)[::2]
    assert_matches_reference(arguments, float_device)


@pytest.mark.parametrize("length", range(1, 10))
def test_many_short_sequences(float_device, length):
    sizes = 40 // length, 17, length, 4
    assert_matches_reference(
        scan_inputs(*sizes, optional=(), reverse=length % 3 == 0), float_device
    )


@both_directions
@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 1, "channels": 8, "length": 700},
        {"batch": 1, "channels": 80, "length": 150},
        {"batch": 3, "channels": 40, "length": 130, "forms": (2, "constant")},
        {"batch": 150, "channels": 20, "length": 5},
        {"lengths": [3, 0, 450, 1, 250, 7], "channels": 8},
    ],
    ids=["time", "channels", "groups", "rows", "packed"],
)
def test_every_way_to_share_the_work(threads, sizes, reverse):
    arguments = scan_inputs(states=33, reverse=reverse, **sizes)
    arguments["A"] /= 50  # So that states reach across several threads' spans.
    first = assert_matches_reference(arguments, "cpu")
    second = results(hopgt.selective_scan, arguments)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.slow
@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=3).filter(any),
    packed=st.booleans(),
    width=st.integers(1, 20),
    states=st.integers(1, 20),
    forms=st.tuples(*[st.sampled_from(["constant", "shared", 2])] * 2),
    optional=st.sets(st.sampled_from(OPTIONAL)),
    flags=st.fixed_dictionaries(
        dict.fromkeys(
            ["transposed", "reverse", "delta_softplus", "return_last_state"], st.booleans()
        )
    ),
)
def test_any_combination(float_device, lengths, packed, width, states, forms, optional, flags):
    torch.manual_seed(0)
    sizes = len(lengths), 2 * width, max(lengths), states
    lengths = lengths if packed else None
    arguments = scan_inputs(*sizes, lengths=lengths, forms=forms, optional=optional, **flags)
    assert_matches_reference(arguments, float_device)


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 3, 0, 4), (2, 3, 4, 0)], ids=str)
def test_empty_dimensions(float_device, sizes):
    assert_matches_reference(scan_inputs(*sizes), float_device)


def test_nothing_leaks_between_sequences(float_device):
    ones = torch.ones(1, 1, 4, device=float_device)
    arguments = ones, ones, 0 * ones[0, :, :1], ones, ones
    bounds = offsets([2, 2]).to(float_device)
    assert hopgt.selective_scan(*arguments, cu_seqlens=bounds).tolist() == [[[1, 2, 1, 2]]]
    y = hopgt.selective_scan(*arguments, cu_seqlens=bounds, reverse=True)
    assert y.tolist() == [[[2, 1, 2, 1]]]


def test_empty_sequence_changes_nothing(float_device):
    arguments = scan_inputs(lengths=[2, 1], optional=())
    expected = results(hopgt.selective_scan, arguments, float_device)
    arguments["cu_seqlens"] = offsets([2, 0, 1])
    actual = results(hopgt.selective_scan, arguments, float_device)
    assert torch.equal(actual["y"], expected["y"])
    assert torch.equal(actual["last state"][::2], expected["last state"])
    assert not actual["last state"][1].any()


@pytest.mark.slow
def test_gradcheck_one_step_past_a_chunk(float_device):
    arguments = leaves(scan_inputs(1, 2, CHUNK + 1, 2, dtype=torch.float64), float_device)
    floats = {name: x for name, x in arguments.items() if is_float(x)}

    def scan(*values):
        return hopgt.selective_scan(**arguments | dict(zip(floats, values, strict=True)))

    assert torch.autograd.gradcheck(scan, tuple(floats.values()), fast_mode=True)


def test_sliced_and_expanded_tensors(float_device):
    arguments = leaves(scan_inputs(channels=3), float_device)
    for name, x in arguments.items():
        if is_float(x):
            arguments[name] = torch.stack([x, x * torch.nan], dim=-1)[..., 0]
    arguments["u"] = arguments["u"][:, :1].expand(-1, 3, -1)
    arguments["B"] = arguments["B"][:1, :, :1].expand(2, -1, 9)
    assert_matches_reference(arguments, float_device)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_offsets_past_32_bits(float_device, dim):
    arguments = scan_inputs(3, 3, 3, dtype=torch.bfloat16)
    strides = [9, 3, 1]
    strides[dim] = 2**30 + 32
    # A bare storage is not filled, so only the pages that are used take up memory.
    storage = torch.UntypedStorage(2 * (2**31 + 128), device=float_device)
    far = torch.empty(0, dtype=torch.bfloat16, device=float_device)
    arguments["u"] = far.set_(storage, 0, (3, 3, 3), strides).copy_(arguments["u"])
    assert_matches_reference(arguments, float_device)


@pytest.mark.parametrize("name", [*PER_STEP, "A", "D", "delta_bias", "initial_state"])
def test_nan_goes_where_the_reference_takes_it(float_device, name):
    arguments = scan_inputs(lengths=[3, 2], channels=3)
    arguments[name].view(-1)[1] = torch.nan
    actual = results(hopgt.selective_scan, arguments, float_device)
    for key, expected in results(hopgt.reference.selective_scan, arguments).items():
        assert torch.equal(actual[key].isnan().cpu(), expected.isnan()), key
    assert actual["y"].isnan().any()


@pytest.mark.parametrize(
    ("scales", "length"),
    [
        pytest.param({"A": 1e-3}, 600, marks=pytest.mark.slow),
        ({"delta": 60, "z": 60, "u": 1e4}, 20),
        ({"A": 1e4}, 20),
    ],
    ids=["slow decay", "large values", "instant decay"],
)
def test_hard_inputs_lose_no_more_than_the_reference(float_device, scales, length):
    arguments = scan_inputs(1, 16, length, 8)
    arguments |= {name: arguments[name] * scale for name, scale in scales.items()}
    actual = results(hopgt.selective_scan, arguments, float_device)
    single = results(hopgt.reference.selective_scan, arguments)
    for name, exact in results(
        hopgt.reference.selective_scan, arguments, "cpu", torch.double
    ).items():
        assert_close(actual[name], exact, max(4 * relative_error(single[name], exact), 1e-6), name)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_as_torch_does(instruction_set, dtype):
    u = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 16, -1)
    D, none = torch.linspace(0.5, 2.375, 16), torch.empty(16, 0)
    y = hopgt.selective_scan(u, u, none, none, none, D)
    expected = (u.float() * D[:, None]).to(dtype)
    tiny = torch.finfo(torch.float32).tiny
    torch.testing.assert_close(y, expected, rtol=0, atol=tiny, equal_nan=True)


@pytest.mark.parametrize("first", [0, 1e-30])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_growth_past_the_range_of_floats_leaves_a_small_state_finite(
    float_device, threads, first, reverse
):
    """Over the first half the state grows by e¹⁰⁰, and it is cut into spans there."""
    length = (
        256
        if float_device.type == "cpu" and hopgt.backend_for("selective_scan", "cpu") == "triton"
        else 20_000
    )
    ones = torch.ones(1, 1, length, device=float_device)
    u, delta = torch.zeros_like(ones), torch.zeros_like(ones)
    u[..., 0], delta[..., 0] = first, 1
    delta[..., length // 2 : length // 2 + 20] = 5
    u, delta = (x.flip(2) if reverse else x for x in (u, delta))
    y = hopgt.selective_scan(u, delta, ones[0, :, :1], ones, ones, reverse=reverse)
    assert float(y[0, 0, 0 if reverse else -1]) == pytest.approx(first * math.exp(100), rel=1e-4)


@pytest.mark.parametrize(
    ("sizes", "route"),
    [
        ((1, 3, 9000), "split time"),
        ((1, 96, 500), "split channels"),
        ((90, 1, 100), "split sequences"),
    ],
)
@pytest.mark.parametrize("threads", [3], indirect=True)
def test_how_threads_share_a_scan(threads, routes, sizes, route):
    assert_matches_reference(scan_inputs(*sizes, 4), "cpu")
    assert routes() == {route}


def test_backward_sees_the_offsets_that_forward_did():
    bounds, u = np.array([0, 20, 64]), torch.randn(1, 8, 64, requires_grad=True)
    A, B, weight = -torch.rand(8, 4), torch.randn(1, 4, 64), torch.randn(8, 3)

    def loss():
        x = hopgt.ops.causal_conv(u, weight, cu_seqlens=torch.from_numpy(bounds))
        return hopgt.selective_scan(x, x.abs(), A, B, B, cu_seqlens=torch.from_numpy(bounds)).sum()

    expected, pending = torch.autograd.grad(loss(), u), loss()
    bounds[:] = 0, 5, 30
    torch.testing.assert_close(torch.autograd.grad(pending, u), expected, rtol=0, atol=0)
