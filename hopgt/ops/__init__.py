"""The operators: each checks its arguments, picks a back end and registers its gradient."""

from hopgt.ops.edge_attention import edge_attention
from hopgt.ops.hop_attention import hop_attention
from hopgt.ops.hop_partition import hop_partition

__all__ = [
    "edge_attention",
    "hop_attention",
    "hop_partition",
]
