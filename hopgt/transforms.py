"""PyG transforms that add hop sets or a KNN graph to a `Data` or `HeteroData`."""

from collections.abc import Sequence
from typing import Any

import torch

from hopgt import ops, sets
from hopgt.adjacency import as_edge_index
from hopgt.extras import needs_extra
from hopgt.hops import Hops
from hopgt.models.parts import read_parts

with needs_extra("hopgt.transforms", "train"):
    from torch_geometric.data import Data, HeteroData
    from torch_geometric.transforms import BaseTransform

__all__ = ["AddHops", "AddKNNGraph", "hops_of"]


class AddHops(BaseTransform):
    """Stores the graph's `hopgt.hop_partition` as `data.hops`. Use `hops_of` on a batch.

    A `Data` gives its `edge_index` or `adj_t`, and its `node_type` and `edge_type` if it has them.
    Nodes, types and relations of a `HeteroData` are numbered as by `to_homogeneous()`.

    Args:
        target_type: the node type of a `HeteroData` to partition for. By default all nodes.
        max_per_hop: keeps a uniform sample of at most this many nodes of each set.
    """

    def __init__(
        self, num_hops: int, *, target_type: str | None = None, max_per_hop: int | None = None
    ) -> None:
        self.num_hops, self.target_type, self.max_per_hop = num_hops, target_type, max_per_hop

    def forward(self, data: Data | HeteroData) -> Data | HeteroData:
        graph, node_types, targets = data, [], None
        if isinstance(data, HeteroData):
            graph, node_types = _structure(data), data.node_types
            data.hop_types = repr(data.metadata())
        if self.target_type is not None:
            if self.target_type not in node_types:
                raise ValueError(
                    f"AddHops: expected target_type to be one of the node types {node_types}, "
                    f"got {self.target_type!r}"
                )
            targets = (graph.node_type == node_types.index(self.target_type)).nonzero()[:, 0]
        stored = graph.to_dict()  # Each look-up in a `Data` takes as long as a tiny search.
        data["hops"] = ops.hop_partition(
            _edges(stored),
            self.num_hops,
            num_nodes=graph.num_nodes,
            targets=targets,
            node_type=stored.get("node_type"),
            edge_type=stored.get("edge_type"),
            max_per_hop=self.max_per_hop,
        )
        return data

    def __repr__(self) -> str:
        return _describe(self)


class AddKNNGraph(BaseTransform):
    """Adds edges to each node from its `k` nearest neighbours, beside the graph's own edges.

    A `Data` gets `knn_edge_index`. A `HeteroData` gets a relation `(type, "knn", type)` for each
    of `node_types`, by default those that have `attribute`. No edge joins two graphs of a batch.
    """

    def __init__(
        self,
        k: int,
        *,
        attribute: str = "x",
        node_types: Sequence[str] | None = None,
        loop: bool = False,
        cosine: bool = False,
    ) -> None:
        self.k, self.attribute, self.node_types = k, attribute, node_types
        self.loop, self.cosine = loop, cosine

    def forward(self, data: Data | HeteroData) -> Data | HeteroData:
        if not isinstance(data, HeteroData):
            data.knn_edge_index = self._search(data, "the graph")
            return data
        stores = dict(data.node_items())
        having = [name for name, store in stores.items() if self.attribute in store]
        for name in (having or stores) if self.node_types is None else self.node_types:
            data[name, "knn", name].edge_index = self._search(stores.get(name, {}), repr(name))
        return data

    def _search(self, store: Any, owner: str) -> torch.Tensor:
        if self.attribute not in store:
            raise ValueError(f"AddKNNGraph: expected {owner} to have {self.attribute!r}")
        x, batch = store[self.attribute], store.get("batch")
        return ops.knn_graph(x, self.k, batch, loop=self.loop, cosine=self.cosine)

    def __repr__(self) -> str:
        return _describe(self)


def hops_of(data: Data | HeteroData) -> Hops:
    """The `Hops` that `AddHops` stored, of one graph or of a batch from PyG's `DataLoader`.

    Nodes are numbered as in the batch, or in its `to_homogeneous()`, and targets ascend.
    """
    if "hops" not in data:
        raise ValueError("hops_of: expected a graph that went through AddHops")
    if isinstance(data.hops, Hops):
        return data.hops
    hops = Hops.cat(data.hops)
    if not isinstance(data, HeteroData):
        return hops
    if len(set(data.hop_types)) > 1:
        raise ValueError("hops_of: expected all graphs to list the same types in the same order")

    # `cat` numbers graph by graph, and `to_homogeneous` type by type. Both keep the order within
    # one graph, so each set stays sorted.
    assert hops.node_type is not None
    node_type, old_number = hops.node_type.sort(stable=True)
    number = old_number.argsort()
    hops = hops[number[hops.targets].argsort()]
    every_set = torch.arange(hops.counts.numel(), device=hops.device)
    members = number[sets.unpack(hops._sets, every_set, hops.num_nodes)]
    stored = sets.pack(hops.counts, members, hops.num_nodes)
    return Hops._of(stored, number[hops.targets], hops.num_nodes, node_type, hops.edge_type)


def _edges(store: Any) -> Any:
    for name in ("edge_index", "adj_t"):
        if name in store:
            return store[name]
    raise ValueError("AddHops: expected the graph to have edge_index or adj_t")


def _structure(data: HeteroData) -> Data:
    """Like `data.to_homogeneous()`, which reads no `adj_t` and checks no index."""
    bare = HeteroData({name: {"num_nodes": store.num_nodes} for name, store in data.node_items()})
    for edge_type, store in data.edge_items():
        bare[edge_type].edge_index = as_edge_index(_edges(store))[0]
    parts = read_parts(bare)
    sizes = parts.edge_index.new_tensor([store.num_nodes for store in bare.node_stores])
    return Data(
        edge_index=parts.edge_index,
        edge_type=parts.edge_type,
        node_type=torch.repeat_interleave(sizes),
        num_nodes=bare.num_nodes,
    )


def _describe(transform: BaseTransform) -> str:
    """PyG compares this with a cached dataset's, to notice a changed `pre_transform`."""
    settings = ", ".join(f"{name}={value!r}" for name, value in vars(transform).items())
    return f"{type(transform).__name__}({settings})"
