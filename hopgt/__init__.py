"""Fused PyTorch operators for learning on heterogeneous graphs."""

from hopgt import ops, reference
from hopgt.ops.backend import backend_for, use_backend

__version__ = "0.1.0"

__all__ = [
    "backend_for",
    "ops",
    "reference",
    "use_backend",
]
