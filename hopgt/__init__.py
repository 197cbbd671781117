"""Fused PyTorch operators for learning on heterogeneous graphs."""

from importlib import import_module
from types import ModuleType

import hopgt.threads  # noqa: F401

# isort: split
from hopgt import models, nn, ops, reference
from hopgt.edges import Edges
from hopgt.hops import Hops
from hopgt.nn.accelerate import accelerate
from hopgt.ops import (
    aggregate,
    dot_attention,
    fps,
    hop_attention,
    hop_partition,
    knn,
    knn_graph,
    prepare_edges,
    radius,
    radius_graph,
    selective_scan,
    ssd_scan,
)
from hopgt.ops.backend import backend_for, use_backend

__version__ = "0.2.0"

__all__ = [
    "Edges",
    "Hops",
    "accelerate",
    "aggregate",
    "backend_for",
    "dot_attention",
    "fps",
    "hop_attention",
    "hop_partition",
    "knn",
    "knn_graph",
    "models",
    "nn",
    "ops",
    "prepare_edges",
    "radius",
    "radius_graph",
    "reference",
    "selective_scan",
    "ssd_scan",
    "use_backend",
]


def __getattr__(name: str) -> ModuleType:
    # These need PyG, which `import hopgt` does not.
    if name in ("data", "train", "transforms"):
        return import_module(f"hopgt.{name}")
    raise AttributeError(f"module 'hopgt' has no attribute {name!r}")
