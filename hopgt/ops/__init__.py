"""The operators: each checks its arguments, picks a back end and registers its gradient."""

from hopgt.ops.scans.causal_conv import causal_conv
from hopgt.ops.scans.selective_scan import selective_scan
from hopgt.ops.scans.ssd_scan import ssd_scan
from hopgt.ops.searches.fps import fps
from hopgt.ops.searches.hop_partition import hop_partition
from hopgt.ops.searches.knn import knn, knn_graph
from hopgt.ops.searches.radius import radius, radius_graph
from hopgt.ops.sets.aggregate import aggregate
from hopgt.ops.sets.dot_attention import dot_attention
from hopgt.ops.sets.edge_attention import edge_attention
from hopgt.ops.sets.gat_attention import gat_attention
from hopgt.ops.sets.hop_attention import hop_attention
from hopgt.ops.sets.prepare_edges import prepare_edges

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
    "prepare_edges",
    "radius",
    "radius_graph",
    "selective_scan",
    "ssd_scan",
]
