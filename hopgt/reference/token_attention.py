"""Dot-product attention within each of many short sequences."""

from torch import Tensor


def token_attention(qkv: Tensor, tokens: int, heads: int) -> Tensor:
    """[T · tokens, 3 · heads · D] → [T · tokens, heads · D]: softmax(q kᵀ / √D) v."""
    width = qkv.size(1) // (3 * heads)
    q, k, v = qkv.reshape(-1, tokens, 3, heads, width).permute(2, 0, 3, 1, 4)
    weights = (q @ k.mT * width**-0.5).softmax(3)
    return (weights @ v).transpose(1, 2).reshape(-1, heads * width)
