"""The operators in plain PyTorch, with the same signatures. They define the right result."""

from hopgt.reference.edge_attention import edge_attention
from hopgt.reference.hop_attention import hop_attention
from hopgt.reference.hop_partition import hop_partition

__all__ = [
    "edge_attention",
    "hop_attention",
    "hop_partition",
]
