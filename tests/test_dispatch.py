"""A plain call skips the dispatcher. Whatever watches or transforms a call still sees it."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import hopgt
from tests.operator_cases import DIFFERENTIABLE, cases, each, results
from tests.scans.scan_cases import is_float

pytestmark = pytest.mark.parametrize("name", DIFFERENTIABLE)


@pytest.fixture
def case(name):
    (case,) = cases(name, 1)
    return case | {key: 0 for key in ["dropout"] if key in case}


@pytest.fixture
def function(name, case):
    """The operator's first output, as a function of its first argument, and that argument."""
    key = next(iter(case))

    def call(x):
        output = getattr(hopgt.ops, name)(**case | {key: x})
        return output[0] if isinstance(output, tuple) else output

    return call, case[key]


def test_a_plain_call_skips_the_dispatcher(name, case, monkeypatch):
    called, original = [], torch._ops.OpOverload.__call__

    def record(overload, *arguments):
        called.append(overload.namespace)
        return original(overload, *arguments)

    monkeypatch.setattr(torch._ops.OpOverload, "__call__", record)
    results(name, case)
    assert "hopgt" not in called


def test_a_dispatch_mode_sees_both_directions_and_changes_no_bit(name, case):
    seen = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    with Record():
        watched = results(name, case)
    *_, forward, backward = (op for op in seen if op.startswith("hopgt::"))
    assert backward == f"{forward}_backward"
    torch.testing.assert_close(watched, results(name, case), rtol=0, atol=0)


def test_a_function_mode_sees_the_operator(function):
    seen = []

    class Record(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(getattr(function, "namespace", None))
            return function(*args, **kwargs or {})

    call, x = function
    with Record():
        call(x)
    assert "hopgt" in seen


def test_a_profile_names_the_operator(name, case):
    with torch.autograd.profiler.profile() as profile:
        results(name, case)
    names = {event.name for event in profile.function_events if event.name.startswith("hopgt::")}
    assert any(f"{forward}_backward" in names for forward in names)


def test_a_traced_graph_holds_the_operator(function):
    call, x = function
    assert torch.equal(make_fx(call)(x)(2 * x), call(2 * x))


def test_vmap(function):
    call, x = function
    assert torch.equal(torch.vmap(call)(torch.stack([x, -x])), torch.stack([call(x), call(-x)]))


def test_a_tensor_subclass(function):
    call, x = function
    x = x.contiguous()
    assert torch.equal(call(TwoTensor(x, -x)).b, call(-x))


def test_fake_tensors_outside_their_mode(name, case):
    fakes = each(FakeTensorMode(allow_non_fake_inputs=True).from_tensor, case, is_float)
    assert results(name, fakes)["output 0"].shape == results(name, case)["output 0"].shape


def test_a_forward_derivative_is_refused(function):
    call, x = function
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        call(forward_ad.make_dual(x, torch.ones_like(x)))


def test_a_second_derivative_is_refused(function):
    call, x = function
    (grad,) = torch.autograd.grad(call(x.requires_grad_()).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        grad.sum().backward()
