"""HAN's attention over relations, computed a few rows at a time so that they stay in the cache."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopgt.checks import accumulation_dtype
from hopgt.ops import linear
from hopgt.ops.registry import Differentiable, Tensors
from hopgt.tracing import is_recorded


def semantic_attention(h: Tensor, weight: Tensor, bias: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Σ_r w[r] h[r], and w = softmax_r(q · mean(tanh(linear(h[r])))).

    `h` is [relations, N, C], with N > 0. Backward recomputes the keys.
    """
    # Input that fits in one step gains nothing.
    if is_recorded() or not h.is_cpu or h.numel() <= linear.CPU_STEP:
        out, weights = _reference(_Arguments(h, weight, bias, q))
        return out, weights
    wide = (x.to(accumulation_dtype(h.dtype)) for x in (h, weight, bias, q))
    with torch.autocast(h.device.type, enabled=False):
        out, weights = _operator(_Arguments(*wide))
    return out.to(h.dtype), weights.to(h.dtype)


class _Arguments(NamedTuple):
    h: Tensor
    weight: Tensor
    bias: Tensor
    q: Tensor

    def gains(self) -> bool:
        return linear.suits_kernel(self.h) and linear.has_kernel()

    def product(self, x: Tensor, y: Tensor, added: Tensor, out: Tensor) -> Tensor:
        return (
            linear.matmul(x, y, added, out) if self.gains() else torch.addmm(added, x, y, out=out)
        )

    def gates(self) -> Iterator[tuple[int, slice, Tensor]]:
        """(relation, rows, sigmoid(2 y)). That is (tanh(y) + 1) / 2, and several times as fast."""
        relations, nodes, width = self.h.shape
        step = max(linear.CPU_STEP // width, 1)
        layer = (2 * self.weight.T).contiguous(), 2 * self.bias
        scratch = self.h.new_empty((min(step, nodes), width))
        for first, relation in itertools.product(range(0, nodes, step), range(relations)):
            h = self.h[relation, rows := slice(first, first + step)]
            yield relation, rows, self.product(h, *layer, scratch[: len(h)]).sigmoid_()


def mix_relations(
    h: Tensor, to_keys: Callable[[Tensor], Tensor], q: Tensor
) -> tuple[Tensor, Tensor]:
    """`semantic_attention` in plain PyTorch, with any function in place of the linear layer."""
    weights = (q * to_keys(h).tanh().mean(1)).sum(1).softmax(0)
    return (h * weights[:, None, None]).sum(0), weights


def _reference(a: _Arguments) -> Tensors:
    return mix_relations(a.h, lambda h: torch.nn.functional.linear(h, a.weight, a.bias), a.q)


def _new_outputs(a: _Arguments, training: bool) -> Tensors:
    """The results; and for backward, a copy of the weights and the mean of each relation's keys."""
    (relations, nodes, width), new = a.h.shape, a.h.new_empty
    return new((nodes, width)), new(relations), new(relations), new((relations, width))


def _forward(a: _Arguments, training: bool) -> Tensors:
    out, weights, kept, keys = _new_outputs(a, training)
    keys.zero_()
    for relation, _, gates in a.gates():
        keys[relation] += gates.sum(0).sub_(len(gates) / 2)
    keys *= 2 / len(out)
    weights.copy_(kept.copy_((keys * a.q).sum(1).softmax(0)))
    torch.mul(a.h[0], weights[0], out=out)
    for h, weight in zip(a.h[1:], weights[1:], strict=True):
        out.addcmul_(h, weight)
    return out, weights, kept, keys


def _backward(a: _Arguments, upstream: Tensors, saved: Tensors, needs: Sequence[bool]) -> Tensors:
    (grad, of_weights), (weights, keys), dh = upstream, saved, a.h.new_empty(a.h.shape)
    grad = a.h.new_zeros(a.h.shape[1:]) if grad is None else grad
    dweights = torch.stack([torch.mul(h, grad, out=dh[0]).sum() for h in a.h])
    dweights += 0 if of_weights is None else of_weights
    dscores = weights * (dweights - (weights * dweights).sum())
    # All rows of a relation have one gradient of tanh(y), and that of y is 4 gate (1 - gate) of it.
    factors = dscores[:, None] * a.q * (4 / len(grad))
    dweight, dbias = a.h.new_zeros(a.weight.shape), a.h.new_zeros(a.bias.shape)
    for relation, rows, gates in a.gates():
        h, into = a.h[relation, rows], dh[relation, rows]
        dy = gates.addcmul_(gates, gates, value=-1).mul_(factors[relation])
        a.product(dy, a.weight, torch.mul(grad[rows], weights[relation], out=into), into)
        shares = linear.layer_gradients(h, dy) if a.gains() else (dy.T @ h, dy.sum(0))
        dweight, dbias = dweight + shares[0], dbias + shares[1]
    return dh, dweight, dbias, (dscores[:, None] * keys).sum(0)


_operator = Differentiable(
    "semantic_attention",
    _Arguments,
    inputs=4,
    results=2,
    saved=2,
    kernel=_forward,
    fake=_new_outputs,
    reference=_reference,
    backward=_backward,
    flops=lambda a: 2 * a.h.numel() * a.h.shape[2],
)
