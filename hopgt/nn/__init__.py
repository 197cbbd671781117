"""Layers on top of the operators."""

from hopgt.nn.mamba import Mamba

__all__ = [
    "Mamba",
]
