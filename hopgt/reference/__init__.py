"""The operators in plain PyTorch, with the same signatures. They define the right result."""

from hopgt.reference.causal_conv import causal_conv
from hopgt.reference.fps import fps
from hopgt.reference.hop_partition import hop_partition
from hopgt.reference.knn import knn, knn_graph
from hopgt.reference.radius import radius, radius_graph
from hopgt.reference.selective_scan import selective_scan
from hopgt.reference.sets import (
    aggregate,
    dot_attention,
    edge_attention,
    gat_attention,
    hop_attention,
)
from hopgt.reference.ssd_scan import ssd_scan

__all__ = [
    "aggregate",
    "causal_conv",
    "dot_attention",
    "edge_attention",
    "fps",
    "gat_attention",
    "hop_attention",
    "hop_partition",
    "knn",
    "knn_graph",
    "radius",
    "radius_graph",
    "selective_scan",
    "ssd_scan",
]
