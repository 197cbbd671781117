"""The models, and the pieces that they share."""

from hopgt.models.base import GraphModel, ModelSettings, Output
from hopgt.models.columns import ColumnsNetwork
from hopgt.models.deep import DeepNetwork
from hopgt.models.graph import Graph
from hopgt.models.h2gormer import H2Gormer
from hopgt.models.kagmn import KAGMN
from hopgt.models.projection import InputProjection
from hopgt.models.schema import Schema
from hopgt.models.smooth import SmoothNetwork

MODELS: dict[str, type[GraphModel]] = {
    "columns": ColumnsNetwork,
    "smooth": SmoothNetwork,
    "deep": DeepNetwork,
    "h2gormer": H2Gormer,
    "kagmn": KAGMN,
}
"""By their names in `hopgt train --model`."""

__all__ = [
    "KAGMN",
    "MODELS",
    "ColumnsNetwork",
    "DeepNetwork",
    "Graph",
    "GraphModel",
    "H2Gormer",
    "InputProjection",
    "ModelSettings",
    "Output",
    "Schema",
    "SmoothNetwork",
]
