"""The operators in plain PyTorch, with the same signatures. They define the right result."""

from hopgt.reference.causal_conv import causal_conv
from hopgt.reference.edge_attention import edge_attention
from hopgt.reference.hop_attention import hop_attention
from hopgt.reference.hop_partition import hop_partition
from hopgt.reference.knn import knn, knn_graph
from hopgt.reference.selective_scan import selective_scan

__all__ = [
    "causal_conv",
    "edge_attention",
    "hop_attention",
    "hop_partition",
    "knn",
    "knn_graph",
    "selective_scan",
]
