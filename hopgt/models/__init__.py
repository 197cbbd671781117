"""The models, and the pieces that they share."""

from hopgt.models.base import GraphModel, ModelSettings, Output
from hopgt.models.graph import Graph
from hopgt.models.h2gormer import H2Gormer
from hopgt.models.kagmn import KAGMN
from hopgt.models.projection import InputProjection
from hopgt.models.schema import Schema

MODELS: dict[str, type[GraphModel]] = {
    "h2gormer": H2Gormer,
    "kagmn": KAGMN,
}
"""By their names in `hopgt train --model`."""

__all__ = [
    "KAGMN",
    "MODELS",
    "Graph",
    "GraphModel",
    "H2Gormer",
    "InputProjection",
    "ModelSettings",
    "Output",
    "Schema",
]
