"""The attention of `HopTransformer`. In torch it is two dozen calls on matrices of a few rows.

It is no `torch.library` operator. Whatever compiles, transforms or differentiates it twice gets the
reference, whose cost is of the same order.
"""

from typing import Any

import torch
from torch import Tensor

from hopgt import _native
from hopgt.ops.backend import backend_for
from hopgt.ops.dispatch import allows_own_derivative
from hopgt.reference.token_attention import token_attention as by_reference


def token_attention(qkv: Tensor, tokens: int, heads: int) -> Tensor:
    """As its reference."""
    if (
        _suits_kernel(qkv)
        and 0 < tokens <= _native.cpu.MOST_TOKENS
        and qkv.dim() == 2
        and qkv.numel()
        and not (qkv.shape[0] % tokens or qkv.shape[1] % (3 * heads))
        and backend_for("hop_attention", qkv.device) == "native"
    ):
        return _TokenAttention.apply(qkv.contiguous(), tokens, heads)
    return by_reference(qkv, tokens, heads)


def _suits_kernel(x: Tensor) -> bool:
    return allows_own_derivative(x) and x.is_cpu and x.dtype in (torch.float32, torch.float64)


class _TokenAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, tokens: int, heads: int) -> Tensor:
        ctx.save_for_backward(qkv)
        ctx.sizes = tokens, heads
        out = qkv.new_empty((qkv.shape[0], qkv.shape[1] // 3))
        _native.cpu.token_attention_forward(qkv, tokens, heads, out, torch.get_num_threads())
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        (qkv,), again = ctx.saved_tensors, torch.is_grad_enabled()
        if again or not _suits_kernel(grad_out):
            with torch.enable_grad():
                out = by_reference(qkv, *ctx.sizes)
            return torch.autograd.grad(out, qkv, grad_out, create_graph=again)[0], None, None
        tokens, heads = ctx.sizes
        qkv = qkv.contiguous()  # A hook may have stored it otherwise.
        grad = torch.empty_like(qkv)
        _native.cpu.token_attention_backward(
            qkv, tokens, heads, grad_out.contiguous(), grad, torch.get_num_threads()
        )
        return grad, None, None
