"""A graph as a folder of Parquet tables."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from torch_geometric.data import HeteroData

from hopgt.data.dates import PARTS
from hopgt.data.features import DATE
from hopgt.data.fields import SPLITS, is_labelled


def write_tables(data: HeteroData, path: str | Path) -> None:
    """Writes a graph with the fields of `read_tables` into a new or empty folder.

    The reverse relations that reading adds are left out.
    """
    path = Path(path)
    if path.exists() and any(path.iterdir()):
        raise FileExistsError(f"{path}: is not empty")
    ids = {name: pa.array(store.ids, pa.string()) for name, store in data.node_items()}
    tables = {("nodes", name): _node_table(store, ids[name]) for name, store in data.node_items()}
    relations = {edge_type: store.edge_index for edge_type, store in data.edge_items()}
    for (source, name, destination), edge_index in relations.items():
        forward = relations.get((destination, name[4:], source)) if name[:4] == "rev_" else None
        if forward is None or not forward.flip(0).equal(edge_index):
            src, dst = edge_index.numpy(force=True)
            ends = {"src": ids[source].take(src), "dst": ids[destination].take(dst)}
            features = _feature_columns(data[source, name, destination], "edge_attr", ends)
            tables["edges", f"{source}__{name}__{destination}"] = pa.table(ends | features)
    for _, name in tables:
        if Path(name).name != name or name.startswith("."):
            raise ValueError(f"write_tables: the type {name!r} cannot be a file's name")
    for folder in ("nodes", "edges"):
        (path / folder).mkdir(parents=True)
    for (folder, name), table in tables.items():
        pyarrow.parquet.write_table(table, path / folder / f"{name}.parquet")


def _node_table(store: Any, ids: pa.Array) -> pa.Table:
    columns = {"id": ids}
    if "y" in store:
        labels = y = store.y.numpy(force=True)
        unlabelled = ~is_labelled(store.y).numpy(force=True)
        if "classes" in store:
            classes = np.array(store.classes)
            labels = classes[y] if y.ndim == 1 else [classes[row == 1].tolist() for row in y]
        columns["label"] = pa.array(labels, mask=unlabelled)
        masks = [store[f"{name}_mask"].numpy(force=True) for name in SPLITS]
        columns["split"] = pa.array(np.select(masks, SPLITS, ""))
    if "x" in store and "feature_names" not in store:
        x = store.x.numpy(force=True)
        columns["x"] = pa.FixedSizeListArray.from_arrays(x.reshape(-1), x.shape[1])
    return pa.table(columns | _feature_columns(store, "x", ("id", "label", "split")))


def _feature_columns(store: Any, matrix: str, reserved: Iterable[str]) -> dict[str, Any]:
    columns = {}
    if "feature_names" in store:
        columns = dict(zip(store.feature_names, store[matrix].numpy(force=True).T, strict=True))
    for name, kind in store.get("kinds", {}).items():
        if kind.startswith(DATE):
            seconds, *_ = [columns.pop(name + part) if part else columns[name] for part in PARTS]
            ticks = pa.array((seconds.astype(np.float64) * 1e6).round(), from_pandas=True)
            columns[name] = ticks.cast(pa.int64(), safe=False).cast(pa.timestamp("us"))
    for place, (name, words) in enumerate(store.get("categories", {}).items()):
        codes = store.codes[:, place].numpy(force=True)
        indices = pa.array(codes, pa.int32(), mask=codes < 0)
        columns[name] = pa.DictionaryArray.from_arrays(indices, pa.array(words, pa.string()))
    for name in columns.keys() & reserved:
        raise ValueError(f"write_tables: a feature cannot be named {name!r}")
    return columns
