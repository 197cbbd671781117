"""Makes a subclass of a PyG layer pass messages as its parent does."""

from typing import Any

import torch_geometric.nn as pyg


def drop_in(propagate: dict[str, str], edge_updater: dict[str, str] | None = None) -> Any:
    """The dicts give the types of the parent's arguments to those two methods.

    PyG reads them from a class's source, which it caches by name: ours would hide the parent's.
    """

    def decorate(cls: Any) -> Any:
        # PyG swaps these for generated code, class by class. Inheriting the parent's would lose
        # the originals, which `explain` needs.
        cls.propagate, cls.propagate_type = pyg.MessagePassing.propagate, propagate
        if edge_updater:
            cls.edge_updater, cls.edge_updater_type = pyg.MessagePassing.edge_updater, edge_updater
        return cls

    return decorate
