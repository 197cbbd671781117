"""A class decorator that keeps PyG's own message passing working in our subclasses."""

from typing import Any

import torch_geometric.nn as pyg


def drop_in(propagate: dict[str, str], edge_updater: dict[str, str] | None = None) -> Any:
    """The dicts give the argument types of the parent's `propagate` and `edge_updater`.

    PyG normally parses those from a class's source, which it caches by class name. Our classes have
    their parents' names, so PyG would read the wrong source.
    """

    def decorate(cls: Any) -> Any:
        # PyG replaces these methods with generated code, class by class. Inheriting the parent's
        # would lose the originals, which `explain` needs.
        cls.propagate, cls.propagate_type = pyg.MessagePassing.propagate, propagate
        if edge_updater:
            cls.edge_updater, cls.edge_updater_type = pyg.MessagePassing.edge_updater, edge_updater
        return cls

    return decorate
