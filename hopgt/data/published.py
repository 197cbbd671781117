"""Published datasets, through PyG's loaders, with the fields that `read_tables` gives."""

import os
import tarfile
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from hopgt.data.fields import SPLITS, set_labels, set_relations
from hopgt.extras import needs_extra


def _hgb(root: Path, name: str, directed: bool) -> HeteroData:
    from torch_geometric.datasets import HGBDataset

    source = HGBDataset(str(root / "hgb"), name)[0]
    data = HeteroData()
    for node_type in sorted(source.node_types):
        _copy_nodes(source[node_type], data[node_type])
    # HGB lists most relations in both directions, under unrelated names.
    relations: dict[tuple[str, str, str], Tensor] = {}
    for edge_type, edge_index in source.edge_index_dict.items():
        if not any(
            other[::-2] == edge_type[::2] and _same_edges(edges.flip(0), edge_index)
            for other, edges in relations.items()
        ):
            relations[edge_type] = edge_index
    set_relations(data, relations, directed)
    return data


def _entities(root: Path, name: str, directed: bool) -> HeteroData:
    from torch_geometric.datasets import Entities

    source = Entities(str(root), name)[0]
    source.y = torch.full((source.num_nodes,), -1)
    for part in ("train", "test"):
        nodes = source[f"{part}_idx"]
        source.y[nodes] = source[f"{part}_y"]
        source[f"{part}_mask"] = torch.isin(torch.arange(source.num_nodes), nodes)
    data = HeteroData()
    _copy_nodes(source, data["entity"])
    data["entity"].numbered = True  # PyG orders them anew each time that it builds its cache.
    # An odd edge type is the reverse of the even one before it.
    relations = {
        ("entity", f"relation{kind // 2}", "entity"): source.edge_index[:, source.edge_type == kind]
        for kind in range(0, int(source.edge_type.max()) + 1, 2)
    }
    set_relations(data, relations, directed)
    return data


def _planetoid(root: Path, name: str, directed: bool) -> HeteroData:
    from torch_geometric.datasets import Planetoid

    source = Planetoid(str(root), name)[0]
    data = HeteroData()
    _copy_nodes(source, data["paper"])
    # Published with both directions in one relation, and no record of which was the citation.
    set_relations(data, {("paper", "cites", "paper"): source.edge_index}, directed=True)
    return data


_LOADERS = {
    **dict.fromkeys(("acm", "dblp", "freebase", "imdb"), _hgb),
    **dict.fromkeys(("aifb", "am", "bgs", "mutag"), _entities),
    **dict.fromkeys(("citeseer", "cora", "pubmed"), _planetoid),
}
DATASETS = tuple(sorted(_LOADERS))


def load_dataset(name: str, directed: bool) -> HeteroData:
    root = Path(os.environ.get("HOPGT_CACHE") or Path.home() / ".cache" / "hopgt")
    try:
        with needs_extra(f"The dataset {name}", "train"):
            return _LOADERS[name](root, name, directed)
    except (OSError, zipfile.BadZipFile, tarfile.TarError) as error:
        cause = " ".join(str(error).split())
        raise FileNotFoundError(f"{name}: not in {root}, and not downloaded: {cause}") from None


def _copy_nodes(source: Any, store: Any) -> None:
    store.num_nodes = source.num_nodes
    store.ids = [str(row) for row in range(source.num_nodes)]
    if "x" in source:
        store.x = source.x.float()
    if "y" not in source:
        return
    split = torch.full((source.num_nodes,), -1)
    for index, name in enumerate(SPLITS):
        if f"{name}_mask" in source:
            split[source[f"{name}_mask"]] = index
    y = source.y
    if y.dim() == 2:  # PyG leaves zeros, which would say "none of the classes".
        y = y.where(split[:, None] >= 0, torch.nan)
    num_classes = y.size(1) if y.dim() == 2 else int(y.max()) + 1
    set_labels(store, y, [str(index) for index in range(num_classes)], split, seed=0)


def _same_edges(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*((edges[0] << 32 | edges[1]).sort().values for edges in (first, second)))
