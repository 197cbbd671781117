"""The attention of `HopTransformer`: its kernel, and the uses that go to the reference."""

import pytest
import torch
from torch.autograd import forward_ad

import hopgt
from hopgt.ops.sets.token_attention import token_attention
from hopgt.reference.token_attention import token_attention as by_reference
from tests.support import assert_close


def results(function, qkv, tokens, heads):
    out = function(qkv.requires_grad_(), tokens, heads)
    upstream = torch.randn(out.shape[::-1], generator=torch.Generator().manual_seed(1)).T
    return out, *torch.autograd.grad(out, qkv, upstream.to(out.dtype))


def assert_equals_reference(qkv, tokens, heads, tolerance):
    actual = results(token_attention, qkv, tokens, heads)
    assert ("token_attention" in actual[0].grad_fn.name()) == (tokens <= 16)
    expected = results(by_reference, qkv.detach().double(), tokens, heads)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
@pytest.mark.parametrize(("heads", "width"), [(1, 1), (4, 12), (2, 16), (3, 17), (1, 100)])
@pytest.mark.parametrize("tokens", [1, 2, 5, 9, 16, 17])
def test_equals_the_reference(instruction_set, tokens, heads, width, dtype, tolerance):
    qkv = torch.randn(3 * heads * width, 7 * tokens, dtype=dtype).T
    assert_equals_reference(qkv, tokens, heads, tolerance)


def test_many_sequences_on_several_threads(threads):
    assert_equals_reference(torch.randn(500 * 4, 3 * 2 * 9), 4, 2, 1e-5)


def test_scores_too_large_for_exp(instruction_set):
    assert_equals_reference(torch.randint(-20, 20, [60, 12]).float(), 6, 1, 1e-5)


@pytest.mark.parametrize("column", [0, 11, 17])
def test_a_nan_comes_out_where_the_reference_has_it(instruction_set, column):
    qkv = torch.randn(12, 18)
    qkv[5, column] = torch.nan
    both = (results(function, qkv, 4, 2) for function in (token_attention, by_reference))
    torch.testing.assert_close(*both, equal_nan=True)


def test_second_batched_and_forward_derivatives():
    qkv = torch.randn(6, 12, dtype=torch.float64, requires_grad=True)
    checks = {"check_batched_grad": True, "check_forward_ad": True}
    assert torch.autograd.gradcheck(lambda x: token_attention(x, 3, 2), qkv, **checks)
    assert torch.autograd.gradgradcheck(lambda x: token_attention(x, 3, 2), qkv)


@pytest.mark.parametrize("targets", [5, 200])
def test_the_layer_under_torchs_transforms(targets):
    layer, tokens = hopgt.nn.HopTransformer(8, heads=2), torch.randn(2, targets, 3, 8)
    assert_close(torch.vmap(layer)(tokens), torch.stack([layer(each) for each in tokens]))
    x, tangent = tokens
    (grad,) = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)
    assert_close(torch.func.grad(lambda x: layer(x).sum())(x), grad)
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent)).sum()).tangent
    assert_close(slope, (grad * tangent).sum())


@pytest.mark.parametrize("order", [1, 2])
def test_the_layers_derivatives_equal_the_reference_back_ends(order):
    layer, x = hopgt.nn.HopTransformer(8, heads=2), torch.randn(200, 3, 8, requires_grad=True)

    def derivatives():
        out = layer(x)
        if order == 2:
            (out,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        grads = torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])
        return grads[0], torch.cat([grad.flatten() for grad in grads[1:]])

    with hopgt.use_backend("reference"):
        expected = derivatives()
    for ours, theirs in zip(derivatives(), expected, strict=True):
        assert_close(ours, theirs)


def test_the_reference_back_end():
    qkv = torch.randn(10, 6)
    with hopgt.use_backend("reference"):
        assert torch.equal(token_attention(qkv, 5, 1), by_reference(qkv, 5, 1))


@pytest.mark.parametrize("targets", [5, 200])
def test_hooks_see_what_each_linear_layer_gave(targets):
    layer, x = hopgt.nn.HopTransformer(8, 1), torch.randn(targets, 3, 8, requires_grad=True)
    linears = [each for each in layer.modules() if isinstance(each, torch.nn.Linear)]
    calls, differentiated = [], []
    for linear in linears:
        linear.register_forward_hook(lambda *call: calls.append(call))
        linear.register_full_backward_hook(lambda module, *_: differentiated.append(module))
    layer(x).sum().backward()
    assert differentiated == linears[::-1]
    for linear, inputs, output in calls:
        assert_close(output, linear.forward(*inputs))
