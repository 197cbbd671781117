"""Self-attention over very short sequences, for `HopTransformer`.

One kernel replaces about two dozen torch calls on tiny matrices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Differentiable, Tensors
from hopgt.reference.token_attention import token_attention as by_reference
from hopgt.tracing import is_recorded


def token_attention(qkv: Tensor, tokens: int, heads: int) -> Tensor:
    """See the reference. Traced programs use that instead, so that `tokens` may vary."""
    if (
        not is_recorded()
        and qkv.is_cpu
        and qkv.dtype in (torch.float32, torch.float64)
        and 0 < tokens <= _native.cpu.MOST_TOKENS
        and qkv.dim() == 2
        and qkv.numel()
        and not (qkv.shape[0] % tokens or qkv.shape[1] % (3 * heads))
        and backend_for("hop_attention", qkv.device) == "native"
    ):
        return _operator(_Arguments(qkv, tokens, heads))[0]
    return by_reference(qkv, tokens, heads)


class _Arguments(NamedTuple):
    qkv: Tensor
    tokens: int
    heads: int


def _new_output(a: _Arguments, training: bool) -> Tensors:
    return [a.qkv.new_empty((a.qkv.shape[0], a.qkv.shape[1] // 3))]


def _forward(a: _Arguments, training: bool) -> Tensors:
    (out,), threads = _new_output(a, training), torch.get_num_threads()
    _native.cpu.token_attention_forward(a.qkv.contiguous(), a.tokens, a.heads, out, threads)
    return [out]


def _backward(a: _Arguments, upstream: Tensors, saved: Tensors, needs: Sequence[bool]) -> Tensors:
    qkv, grad_out, threads = a.qkv.contiguous(), upstream[0].contiguous(), torch.get_num_threads()
    grad = torch.empty_like(qkv)
    _native.cpu.token_attention_backward(qkv, a.tokens, a.heads, grad_out, grad, threads)
    return [grad]


_operator = Differentiable(
    "token_attention",
    _Arguments,
    inputs=1,
    kernel=_forward,
    fake=_new_output,
    reference=lambda a: [by_reference(*a)],
    backward=_backward,
    flops=lambda a: 4 * a.tokens * a.qkv.numel() // 3,
)
