"""PyTorch layers built on hopgt's operators."""

from importlib import import_module
from typing import TYPE_CHECKING

from hopgt.nn.graph_mamba import GraphMamba
from hopgt.nn.hop_attention import HopAttention
from hopgt.nn.hop_transformer import HopTransformer
from hopgt.nn.mamba import Mamba
from hopgt.nn.mamba2 import Mamba2
from hopgt.nn.pairs import knn_pairs
from hopgt.nn.selective_knn_conv import SelectiveKNNConv

if TYPE_CHECKING:
    from hopgt.nn.conv import DynamicEdgeConv as DynamicEdgeConv
    from hopgt.nn.conv import GATConv as GATConv
    from hopgt.nn.conv import GATv2Conv as GATv2Conv
    from hopgt.nn.conv import HANConv as HANConv
    from hopgt.nn.conv import HGTConv as HGTConv
    from hopgt.nn.conv import RGCNConv as RGCNConv
    from hopgt.nn.conv import TransformerConv as TransformerConv

PYG_LAYERS = (
    "DynamicEdgeConv",
    "GATConv",
    "GATv2Conv",
    "HANConv",
    "HGTConv",
    "RGCNConv",
    "TransformerConv",
)

__all__ = [
    "GraphMamba",
    "HopAttention",
    "HopTransformer",
    "Mamba",
    "Mamba2",
    "SelectiveKNNConv",
    "knn_pairs",
]


def __getattr__(name: str) -> type:
    # These need PyG, which is optional. So they load on first use, and are not in `__all__`.
    if name in PYG_LAYERS:
        return getattr(import_module("hopgt.nn.conv"), name)
    raise AttributeError(f"module 'hopgt.nn' has no attribute {name!r}")
