"""Layers on top of the operators."""

from typing import TYPE_CHECKING

from hopgt.nn.graph_mamba import GraphMamba
from hopgt.nn.hop_attention import HopAttention
from hopgt.nn.hop_transformer import HopTransformer
from hopgt.nn.mamba import Mamba
from hopgt.nn.pairs import knn_pairs
from hopgt.nn.selective_knn_conv import SelectiveKNNConv

if TYPE_CHECKING:
    from hopgt.nn.gatv2_conv import GATv2Conv as GATv2Conv

__all__ = [
    "GraphMamba",
    "HopAttention",
    "HopTransformer",
    "Mamba",
    "SelectiveKNNConv",
    "knn_pairs",
]


def __getattr__(name: str) -> type:
    # It needs PyG, which `import hopgt` does not. So `__all__` leaves it out too.
    if name == "GATv2Conv":
        from hopgt.nn.gatv2_conv import GATv2Conv

        return GATv2Conv
    raise AttributeError(f"module 'hopgt.nn' has no attribute {name!r}")
