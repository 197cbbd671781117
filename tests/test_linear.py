"""The kernel behind `GATv2Conv`'s projections."""

import pytest
import torch
from torch.nn import functional

from hopgt.ops import linear as fast
from tests.support import assert_close


@pytest.fixture(autouse=True)
def _take_the_kernel(monkeypatch):
    monkeypatch.setattr(fast, "_gains", lambda *_: True)


def assert_equals_torch(x, weight, bias, upstream=None):
    upstream = torch.randn(len(x), len(weight)) if upstream is None else upstream
    results = []
    for function, dtype in ((fast.linear, torch.float32), (functional.linear, torch.float64)):
        leaves = [t.to(dtype).detach().requires_grad_() for t in (x, weight, bias) if t is not None]
        out = function(*leaves)
        results.append([out, *torch.autograd.grad(out, leaves, upstream.to(dtype))])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("features", [(1, 1), (64, 7), (7, 64), (48, 100), (130, 17), (512, 512)])
@pytest.mark.parametrize("rows", [1, 517])
def test_equals_torch(instruction_set, rows, features):
    weight = torch.randn(features[::-1])
    assert_equals_torch(torch.randn(rows, features[0]), weight, torch.randn(features[1]))


def test_any_number_of_threads(threads):
    x, weight = torch.randn(3001, 40), torch.randn(150, 40, requires_grad=True)
    assert_equals_torch(x, weight, None)
    first, second = (torch.autograd.grad(fast.linear(x, weight).sum(), weight) for _ in "12")
    assert torch.equal(*first, *second)


def test_strides():
    x, weight, bias = torch.randn(20, 600).T, torch.randn(20, 18)[:, ::2].T, torch.randn(18)[::2]
    assert_equals_torch(x, weight, bias, torch.randn(()).expand(600, 9))


def test_nan_stays_in_its_row_and_column(instruction_set):
    x, weight = torch.randn(70, 5), torch.randn(19, 5)
    x[69, 4], weight[18, 0] = torch.inf, torch.nan
    actual, expected = fast.linear(x, weight), functional.linear(x, weight)
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_a_row_past_element_2_to_the_31():
    storage = torch.UntypedStorage(4 * (2**31 + 64))  # Never touched in full.
    far = torch.empty(0).set_(storage, 0, (3, 4), (2**30 + 8, 1)).copy_(torch.randn(3, 4))
    assert_equals_torch(far, torch.randn(6, 4), None)
