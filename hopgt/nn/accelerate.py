"""Swaps a model's layers for their drop-ins."""

import logging
import sys
import warnings
from collections import Counter
from typing import TypeVar

from torch import nn

import hopgt.nn

Model = TypeVar("Model", bound=nn.Module)

_ORIGINALS = {
    "torch_geometric.nn": hopgt.nn.PYG_LAYERS,
    "mamba_ssm.modules.mamba_simple": ("Mamba",),
}

logger = logging.getLogger("hopgt")


def accelerate(model: Model) -> Model:
    """Turns each layer of `model` that has a drop-in into it, in place, and returns `model`.

    The layers keep their parameter objects, hooks and state dicts, so an optimiser stays valid.
    A subclass of such a layer is left alone. What was swapped is logged to "hopgt", at INFO.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: expected a torch.nn.Module, got {type(model).__name__}")
    # A model that holds a package's layer has loaded that package.
    drop_ins = {
        getattr(sys.modules[package], name): getattr(hopgt.nn, name)
        for package, names in _ORIGINALS.items()
        if package in sys.modules
        for name in names
    }
    swapped: Counter[str] = Counter()
    for module in model.modules():
        if drop_in := drop_ins.get(type(module)):
            module.__class__ = drop_in
            swapped[drop_in.__name__] += 1
    if swapped:
        logger.info(
            "accelerate swapped %s", ", ".join(f"{n} {name}" for name, n in swapped.items())
        )
    elif not any(isinstance(module, tuple(drop_ins.values())) for module in model.modules()):
        known = ", ".join(name for names in _ORIGINALS.values() for name in names)
        warnings.warn(f"accelerate found no layer that it has a drop-in for: {known}", stacklevel=2)
    return model
