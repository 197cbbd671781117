"""What holds for every operator, whatever the shapes, layouts, dtypes and faults of its input."""

import random

import numpy as np
import pytest
import torch

import hopgt
from hopgt.checks import INDEX_DTYPES
from tests.operator_cases import (
    CASES,
    DIFFERENTIABLE,
    SEARCHES,
    cases,
    coin,
    each,
    reference_results,
    results,
)
from tests.scans.scan_cases import is_float
from tests.support import TOLERANCE, assert_close


def test_every_operator_has_a_case():
    assert set(CASES) == set(hopgt.ops.__all__) - {"prepare_edges"}  # The others call it.


def scattered(x):
    """Equal values, with the dimensions in any order in memory, and poison around and between."""
    order = random.sample(range(x.dim()), x.dim()) if coin() else range(x.dim())
    strides, span = [0] * x.dim(), 1
    for dim in reversed(order):
        strides[dim] = span * random.choice([1, 1, 1, 2]) + random.choice([0, 0, 0, 1])
        span = strides[dim] * max(x.size(dim), 1)
    start = random.choice([0, 1, 3])
    # It ends with its last element, so that AddressSanitizer sees any step beyond.
    last = sum(stride * max(count - 1, 0) for stride, count in zip(strides, x.shape, strict=True))
    storage = x.new_full([start + last + 1], torch.nan if x.is_floating_point() else -(2**30))
    view = storage.as_strided(x.shape, strides, start)
    # As in `x.conj().imag`, whose memory holds the values with the other sign.
    return torch._neg_view(view.copy_(-x)) if random.random() < 0.1 else view.copy_(x)


def disguised(arguments, device):
    """Each tensor in a layout and a dtype of its own. Some floats repeat along a dimension."""
    floats = [[torch.float64], [torch.float32], [torch.float32], [torch.float16], [torch.bfloat16]]
    floats = random.choice([*floats, [torch.float32, torch.float16, torch.bfloat16]])

    def disguise(x):
        if not torch.is_tensor(x):
            return x.to(device)
        x = x.to(device, random.choice(floats if is_float(x) else INDEX_DTYPES))
        if is_float(x) and random.random() < 0.1:
            return scattered(x.narrow(random.randrange(x.dim()), 0, 1)).expand_as(x)
        return scattered(x)

    return each(disguise, arguments, lambda x: hasattr(x, "to"))


def assert_agree(name, actual, expected, arguments):
    assert actual.keys() == expected.keys()
    if name in SEARCHES:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
        return
    tolerance = max(TOLERANCE[x.dtype] for x in arguments.values() if is_float(x))
    for key, value in actual.items():
        # The inputs are of unit scale, and so are the terms of a sum that cancels.
        assert_close(value, expected[key], tolerance, key, floor=1)


def assert_any_layout_works(name, device):
    for case in cases(name, 24):
        arguments = disguised(case, device)
        before = each(torch.clone, arguments)
        actual = results(name, arguments, scattered)
        assert all(
            torch.equal(x, before[key]) for key, x in arguments.items() if torch.is_tensor(x)
        )
        assert_agree(name, actual, reference_results(name, before), arguments)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_any_layout_and_dtype(float_device, name):
    assert_any_layout_works(name, float_device)


@pytest.mark.parametrize("name", SEARCHES)
def test_any_layout_and_dtype_of_a_search(search_device, name):
    assert_any_layout_works(name, search_device)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("threads", [5], indirect=True)
def test_any_layout_and_dtype_on_threads(threads, name):
    assert_any_layout_works(name, "cpu")


@pytest.mark.parametrize("name", ["hop_attention", "edge_attention", "selective_scan"])
def test_a_nan_comes_out_where_the_reference_has_it(float_device, name):
    for case in cases(name, 8):
        case = each(torch.Tensor.float, case, is_float)
        for key in [key for key, x in case.items() if is_float(x)]:
            arguments = case | {key: case[key].clone(memory_format=torch.contiguous_format)}
            arguments[key].view(-1)[random.randrange(case[key].numel())] = torch.nan
            moved = each(lambda x: x.to(float_device), arguments, lambda x: hasattr(x, "to"))
            actual, expected = results(name, moved), reference_results(name, arguments)
            if case.get("delta_softplus") is False and "initial_state" not in case:
                del actual["grad delta"]  # A first step is linear in Δ; the reference adds 0 · NaN.
            for result, value in actual.items():
                assert torch.equal(value.isnan().cpu(), expected[result].isnan()), (key, result)


def _with_last(x, value):
    x = x.clone(memory_format=torch.contiguous_format)
    x.view(-1)[-1] = value
    return x


def malformed(x):
    """Things that a caller might pass in the place of `x`. A few of them are valid."""
    yield from [None, "1", [1], -1, 0, True, 1.5, float("nan"), 2**63, 2**70, np.int64(2)]
    yield torch.tensor(1)
    if not isinstance(x, bool):  # A switch takes whatever `bool` does.
        yield torch.tensor([1.0, 2.0])
    if not torch.is_tensor(x):
        return
    yield from [x.numpy(), x[None], x[..., None], x[0], x.flatten(), x.transpose(0, -1)]
    yield from [x.to(kind) for kind in (torch.bool, torch.uint8, torch.int16, torch.complex64)]
    yield from [x.long(), x.float(), x.to_sparse()]
    for dim, count in enumerate(x.shape):
        yield from [x.narrow(dim, 0, 0), x.narrow(dim, 0, count - 1), torch.cat([x, x], dim)]
    if is_float(x):
        yield torch._efficientzerotensor(x.shape, dtype=x.dtype)  # Autograd's zeros have no memory.
    else:
        yield from [_with_last(x, index) for index in (-1, 1000, 2**32, 2**63 - 1, -(2**63))]


def outcome(name, arguments):
    try:
        return results(name, arguments)
    except (ValueError, TypeError, IndexError, MemoryError) as error:
        return str(error)


@pytest.mark.parametrize("name", CASES)
def test_a_malformed_argument_is_refused_clearly_or_gives_the_right_result(name):
    tried = set()
    for case in cases(name, 12):
        for key in [key for key, x in case.items() if (key, type(x)) not in tried]:
            tried.add((key, type(case[key])))
            for value in malformed(case[key]):
                arguments = case | {key: value}
                if isinstance(actual := outcome(name, arguments), str):
                    assert actual.startswith(f"{name}: "), key
                else:
                    assert_agree(name, actual, reference_results(name, arguments), arguments)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_an_upstream_gradient_that_has_no_memory(name):
    """The gradient of `sgn` is one."""
    (case,) = cases(name, 1)
    actual = results(name, case, lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype))
    assert not any(value.any() for key, value in actual.items() if key.startswith("grad"))


def test_a_freed_tensor_reaches_no_kernel():
    x = torch.ones(1, 2, 3)
    x.untyped_storage().resize_(0)  # As FSDP leaves its parameters between steps.
    with pytest.raises((ValueError, RuntimeError), match=r"memory|storage|allocated"):
        hopgt.ops.causal_conv(x, torch.ones(2, 2))
