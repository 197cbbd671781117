"""The fields that a graph has, whatever its source."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

SPLITS = ("train", "val", "test")
DEFAULT_SHARES = (0.6, 0.2, 0.2)
VALIDATION_SHARE = 0.2
"""The share of the training nodes that validates, where a source has no validation nodes."""


def is_labelled(y: Tensor) -> Tensor:
    if not y.is_floating_point():
        return y >= 0
    return ~y.isnan() if y.dim() == 1 else ~y.isnan().any(1)


def are_nearly_unique(labels: Tensor) -> bool:
    return len(labels.unique()) > max(len(labels) / 2, 20)


def stratified_split(y: Tensor, nodes: Tensor, shares: tuple[float, ...], seed: int) -> Tensor:
    """Deals `nodes` into parts 0, 1, ...; the others get -1.

    Each class, or each set of classes, is dealt in the given shares. Its first node goes to part
    0, so that no class is tested without having been trained on, unless most are that rare.
    """
    nodes = nodes[torch.randperm(len(nodes), generator=torch.Generator().manual_seed(seed))]
    classes = y[nodes] if y.dim() == 1 else y[nodes].unique(dim=0, return_inverse=True)[1]
    classes, order = classes.sort(stable=True)
    nodes = nodes[order]
    # Multiples of the golden ratio fill [0, 1) evenly over any run, however short.
    position = torch.arange(len(nodes), dtype=torch.float64) * 0.6180339887498949 % 1
    part = torch.bucketize(position, torch.tensor(shares[:-1]).double().cumsum(0), right=True)
    if not y.is_floating_point() and not are_nearly_unique(classes):
        part[classes.diff(prepend=classes.new_tensor([-1])) != 0] = 0
    return torch.full((len(y),), -1).index_put_((nodes,), part)


def set_labels(
    store: Any, y: Tensor, classes: list[str] | None, split: Tensor | None, seed: int
) -> None:
    """`split` holds indices into SPLITS, or -1. What it lacks is drawn from `seed`."""
    labelled = is_labelled(y)

    def draw(among: Tensor, shares: tuple[float, ...]) -> Tensor:
        # In the order of the ids, so that reordering a table moves no node to another part.
        nodes = among.nonzero()[:, 0]
        order = pc.sort_indices(pa.array([store.ids[node] for node in nodes.tolist()], pa.string()))
        return stratified_split(y, nodes[order.to_numpy().astype("int64")], shares, seed)

    if split is None:
        split = draw(labelled, DEFAULT_SHARES)
    split = split.where(labelled, -1)
    if (split == 0).any() and not (split == 1).any():
        split = draw(split == 0, (1 - VALIDATION_SHARE, VALIDATION_SHARE)).maximum(split)
    store.y = y
    if classes is not None:
        store.classes = classes
    for index, name in enumerate(SPLITS):
        store[f"{name}_mask"] = split == index


def set_relations(data: HeteroData, relations: Mapping[Any, Any], directed: bool) -> None:
    """Stores the relations in sorted order, each with its reverse unless `directed`.

    A relation is its `edge_index`, or a mapping with that and its features.
    """
    stores = {
        key: {"edge_index": r} if torch.is_tensor(r) else dict(r) for key, r in relations.items()
    }
    if not directed:
        for (source, name, destination), store in list(stores.items()):
            reverse = destination, f"rev_{name}", source
            if reverse in stores:
                raise ValueError(
                    f"the relation {'__'.join(reverse)} has the name of the reverse that is added "
                    f"for {name}: remove it, or read the graph as directed"
                )
            stores[reverse] = {**store, "edge_index": store["edge_index"].flip(0)}
    for relation in sorted(stores):
        data[relation].update(stores[relation])
