"""`hopgt.accelerate`: converts a model's PyG and Mamba layers to hopgt's versions, in place."""

import logging
import sys
import warnings
from collections import Counter
from typing import Any, TypeVar

from torch import nn

import hopgt.nn
from hopgt.nn import transformers_mixers as mixers

Model = TypeVar("Model", bound=nn.Module)

_ORIGINALS = {
    "torch_geometric.nn": hopgt.nn.PYG_LAYERS,
    "mamba_ssm.modules.mamba_simple": ("Mamba",),
    "mamba_ssm.modules.mamba2": ("Mamba2",),
}

logger = logging.getLogger("hopgt")


def accelerate(model: Model) -> Model:
    """Converts each supported layer of `model` to hopgt's version, in place, and returns `model`.

    The layers keep their parameter objects, hooks and state dicts, so an optimiser stays valid.
    A subclass of such a layer is left alone. What was swapped is logged to "hopgt", at INFO.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: expected a torch.nn.Module, got {type(model).__name__}")
    # A package that is not imported cannot have a layer in the model, so none is imported here.
    drop_ins = {
        getattr(sys.modules[package], name): getattr(hopgt.nn, name)
        for package, names in _ORIGINALS.items()
        if package in sys.modules
        for name in names
    }
    swapped: Counter[str] = Counter()
    unknown = set()
    for module in model.modules():
        kind: Any = type(module)
        drop_in = drop_ins.get(kind)
        if mixers.is_mixer(module) and not (drop_in := mixers.drop_in_for(kind)):
            unknown.add(type(module).__name__)
        if drop_in and getattr(module, "process_group", None) is None:
            module.__class__ = drop_in
            swapped[drop_in.__name__] += 1
    if unknown:
        version = sys.modules["transformers"].__version__
        message = (
            f"accelerate does not recognise {', '.join(sorted(unknown))} of transformers {version}"
        )
        warnings.warn(f"{message}, and leaves it alone", stacklevel=2)
    if swapped:
        logger.info(
            "accelerate swapped %s", ", ".join(f"{n} {name}" for name, n in swapped.items())
        )
    elif not unknown and not any(
        isinstance(x, (mixers.Mixer, *drop_ins.values())) for x in model.modules()
    ):
        known = ", ".join(name for names in _ORIGINALS.values() for name in names)
        message = f"accelerate found no layer to swap. It knows {known}"
        warnings.warn(f"{message} and the state-space mixers of transformers", stacklevel=2)
    return model
