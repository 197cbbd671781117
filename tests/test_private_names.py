"""The operators work with a torch that has dropped a private name which hopgt looks for."""

import runpy

import pytest
import torch

from hopgt.ops import dispatch


def doubling():
    @torch.library.custom_op("hopgt_tests::double", mutates_args=())
    def operator(x: torch.Tensor, backend: str) -> torch.Tensor:
        return 2 * x

    return operator


def assert_doubles(module, operator):
    x = torch.ones(2, requires_grad=True)
    assert module["direct"](operator)(x.detach(), "native").tolist() == [2, 2]
    call = module["differentiable"](
        operator, lambda ctx, inputs, output: None, lambda _, grad: (2 * grad, None)
    )
    assert torch.autograd.grad(call(x, "native").sum(), x)[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    "name",
    [
        "_C.DispatchKeySet",
        "_C._dispatch_tls_local_include_set",
        "_C._any_requires_grad",
        "autograd._profiler_enabled",
        "autograd.forward_ad._current_level",
    ],
)
def test_a_missing_function(name, monkeypatch):
    with monkeypatch.context() as patch:  # Torch itself needs it afterwards.
        patch.delattr(f"torch.{name}")
        module = runpy.run_path(dispatch.__file__)
    assert not module["allows_own_derivative"](torch.ones(1))
    assert_doubles(module, doubling())


def test_an_operator_that_hides_its_function():
    operator = doubling()

    def public(*arguments):
        return operator(*arguments)

    public.register_autograd = operator.register_autograd
    assert_doubles(vars(dispatch), public)
