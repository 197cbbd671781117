"""Decides whether a layer may fuse a submodule into a kernel, or must call it.

A submodule is "plain" if reading its parameters gives the same result as calling it.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from hopgt.ops.linear import Layer, linear, linears
from hopgt.private import has_hooks


def is_plain(module: nn.Module, *kinds: Any) -> bool:
    """Whether `module` is exactly one of `kinds`, with nothing that alters its forward.

    Adapters, quantisation and parametrisation change a module's class or that of its weights.
    Pruning and lazy sizes add hooks. Offloading replaces its `forward`.
    """
    return (
        type(module) in kinds
        and "forward" not in module.__dict__
        and not has_hooks(module)
        and _is_plain_tensor(getattr(module, "weight", None))
        and _is_plain_tensor(getattr(module, "bias", None))
    )


def is_plain_linear(module: nn.Module) -> bool:
    """Whether it is a plain `Linear` of torch or of PyG."""
    pyg = sys.modules.get("torch_geometric.nn")
    return is_plain(module, nn.Linear, getattr(pyg, "Linear", None))


def project(module: Any, x: Tensor) -> Tensor:
    """`module(x)`, with hopgt's product for the plain linear layers in it."""
    if is_plain_linear(module):
        return linear(x, module.weight, module.bias)
    if not is_plain(module, nn.Sequential):
        return module(x)
    for part in module:
        x = project(part, x)
    return x


def project_all(x: Tensor, *parts: Any) -> list[Tensor]:
    """Each part's result on `x`. A part is a module, or the weight and bias of a linear layer."""
    layers: list[Layer | None] = [
        part
        if isinstance(part, tuple)
        else (part.weight, part.bias)
        if is_plain_linear(part)
        else None
        for part in parts
    ]
    fused = [layer for layer in layers if layer is not None]
    results = iter(linears(x, fused) if fused else [])
    return [
        project(part, x) if layer is None else next(results)
        for part, layer in zip(parts, layers, strict=True)
    ]


def _is_plain_tensor(value: Any) -> bool:
    if torch.compiler.is_exporting():  # Export fakes all weights. Only a subclass has this method.
        return not hasattr(value, "__tensor_flatten__")
    return value is None or type(value) in (Tensor, nn.Parameter)
