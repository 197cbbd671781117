"""Layers on top of the operators."""

from typing import TYPE_CHECKING

from hopgt.nn.hop_attention import HopAttention
from hopgt.nn.hop_transformer import HopTransformer
from hopgt.nn.mamba import Mamba

if TYPE_CHECKING:
    from hopgt.nn.gatv2_conv import GATv2Conv as GATv2Conv

__all__ = [
    "HopAttention",
    "HopTransformer",
    "Mamba",
]


def __getattr__(name: str) -> type:
    # It needs PyG, which `import hopgt` does not. So `__all__` leaves it out too.
    if name == "GATv2Conv":
        from hopgt.nn.gatv2_conv import GATv2Conv

        return GATv2Conv
    raise AttributeError(f"module 'hopgt.nn' has no attribute {name!r}")
