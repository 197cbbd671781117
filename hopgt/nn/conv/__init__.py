"""Drop-in subclasses of PyG's layers: the same arguments, state dicts and results, but fused."""

from hopgt.extras import needs_extra

with needs_extra("a drop-in for PyG's layers", "train"):
    from hopgt.nn.conv.dynamic_edge_conv import DynamicEdgeConv
    from hopgt.nn.conv.gat_conv import GATConv
    from hopgt.nn.conv.gatv2_conv import GATv2Conv
    from hopgt.nn.conv.han_conv import HANConv
    from hopgt.nn.conv.hgt_conv import HGTConv
    from hopgt.nn.conv.rgcn_conv import RGCNConv
    from hopgt.nn.conv.transformer_conv import TransformerConv

__all__ = [
    "DynamicEdgeConv",
    "GATConv",
    "GATv2Conv",
    "HANConv",
    "HGTConv",
    "RGCNConv",
    "TransformerConv",
]
