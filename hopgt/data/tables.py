"""A graph from a folder of tables."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import torch
from torch_geometric.data import HeteroData

from hopgt.data.fields import SPLITS, set_labels, set_relations


def _read(path: Path) -> pa.Table:
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path)
    text = dict.fromkeys(("id", "src", "dst", "label", "split"), pa.string())
    return pyarrow.csv.read_csv(
        path,
        parse_options=pyarrow.csv.ParseOptions(delimiter="\t" if path.suffix == ".tsv" else ","),
        convert_options=pyarrow.csv.ConvertOptions(column_types=text),
    )


def _codes(column: pa.ChunkedArray, values: pa.Array) -> torch.Tensor:
    codes = pc.index_in(column.cast(pa.string()), values).fill_null(-1)
    return torch.from_numpy(codes.to_numpy().astype(np.int64))


def read_tables(path: str | Path, *, directed: bool = False, seed: int = 0) -> HeteroData:
    """Reads `path/nodes/TYPE.*` and `path/edges/SOURCE__RELATION__DESTINATION.*`."""
    path = Path(path)
    if not (path / "nodes").is_dir():
        raise FileNotFoundError(f"{path / 'nodes'}: no such folder")
    data, ids = HeteroData(), {}
    for file in sorted(path.glob("nodes/*"), key=lambda file: file.stem):
        table, store = _read(file), data[file.stem]
        ids[file.stem] = table["id"].cast(pa.string()).combine_chunks()
        store.num_nodes, store.ids = len(table), ids[file.stem].to_pylist()
        names = [name for name in table.column_names if name not in ("id", "label", "split")]
        if names == ["x"] and table["x"].type.num_fields:
            x = pc.list_flatten(table["x"]).to_numpy().reshape(len(table), -1)
            store.x = torch.tensor(x, dtype=torch.float32)
        elif names:
            store.x = torch.tensor(np.stack([table[n].to_numpy() for n in names], 1)).float()
            store.feature_names = names
        if "label" in table.column_names:
            classes = [str(c) for c in sorted(set(table["label"].to_pylist()) - {None, ""})]
            split = None
            if "split" in table.column_names:
                split = _codes(table["split"], pa.array(SPLITS))
            if classes:
                set_labels(store, _codes(table["label"], pa.array(classes)), classes, split, seed)
    relations = {}
    for file in path.glob("edges/*"):
        source, name, destination = file.stem.split("__")
        table = _read(file)
        ends = [_codes(table["src"], ids[source]), _codes(table["dst"], ids[destination])]
        if any((end < 0).any() for end in ends):
            raise ValueError(f"{file}: an edge has an unknown id")
        relations[source, name, destination] = torch.stack(ends)
    set_relations(data, relations, directed)
    return data
