"""A graph from a folder of tables."""

import unicodedata
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from hopgt.data import cells
from hopgt.data.fields import set_labels, set_relations
from hopgt.data.files import SUFFIXES, Table, read_table
from hopgt.data.labels import read_labels, read_split, split_columns


def read_tables(path: str | Path, *, directed: bool = False, seed: int = 0) -> HeteroData:
    """Reads `path/nodes/TYPE.*` and `path/edges/SOURCE__RELATION__DESTINATION.*`.

    A node type has `num_nodes` and `ids`, and with features `x` [n, features] and, if they are
    columns, `feature_names`. A labelled type also has `classes`, `train_mask`, `val_mask`,
    `test_mask` and `y`: int64 [n] with -1 where unlabelled, or for multi-label targets float32
    [n, classes] with rows of NaN. `seed` draws the split where the table has none. Each relation
    gets a reverse, `rev_RELATION`, unless `directed`.
    """
    path = Path(path)
    node_files, edge_files = _files(path / "nodes"), _files(path / "edges")
    if not node_files:
        raise FileNotFoundError(f"{path / 'nodes'}: has no table")
    edge_types = {name: _edge_type(name, file, node_files) for name, file in edge_files.items()}

    data = HeteroData()
    ids = {
        name: _read_nodes(read_table(file, ["id"]), data[name], seed)
        for name, file in node_files.items()
    }
    relations = {
        edge_types[name]: _read_edges(read_table(file, ["src", "dst"]), edge_types[name], ids)
        for name, file in edge_files.items()
    }
    pa.default_memory_pool().release_unused()
    set_relations(data, relations, directed)
    return data


def _files(folder: Path) -> dict[str, Path]:
    """The tables of a folder by name, sorted."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder}: no such folder; a graph has nodes/ and edges/")
    files: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        if file.name.startswith((".", "~$")) or file.name in ("Thumbs.db", "desktop.ini"):
            continue  # Left by file managers and open spreadsheets.
        if file.suffix.lower() not in SUFFIXES or not file.is_file():
            raise ValueError(f"{file}: expected a {', '.join(SUFFIXES)} file; convert or move it")
        other = files.setdefault(unicodedata.normalize("NFC", file.stem), file)
        if other != file:
            raise ValueError(f"{file}: {other.name} has the same name; keep one of them")
    return dict(sorted(files.items()))


def _edge_type(name: str, file: Path, node_files: dict[str, Path]) -> tuple[str, str, str]:
    parts = name.split("__")
    if len(parts) != 3 or not all(parts):
        raise ValueError(f"{file}: expected a name like SOURCE__RELATION__DESTINATION")
    source, relation, destination = parts
    for node_type in (source, destination):
        if node_type not in node_files:
            raise ValueError(f"{file}: nodes/ has no table {node_type!r}, only {list(node_files)}")
    return source, relation, destination


def _read_nodes(table: Table, store: Any, seed: int) -> pa.Array:
    """Fills a node store, and returns its ids."""
    ids = cells.names(table, "id")
    if (index := cells.first(pc.equal(ids, ""))) is not None:
        raise table.error(index, "the id is empty")
    if table.separator:
        _refuse_stray_rows(table, ids)
    earliest = cells.positions(ids, ids)
    for index in np.flatnonzero(earliest != np.arange(len(ids)))[:1]:
        cause = f"the id {ids[index].as_py()!r} repeats that of row {table.rows[earliest[index]]}"
        raise table.error(index, cause)
    store.num_nodes, store.ids = len(ids), ids.to_pylist()

    reserved = {"id", "label", *split_columns(table)}
    columns = [name for name in table.columns if name not in reserved]
    if table.vectors and columns:
        raise ValueError(f"{table.path}: has features both in x and in column {columns[0]!r}")
    if table.vectors and (x := cells.vector_features(table, table.vectors)).size:
        store.x = torch.from_numpy(x)
    if columns:
        store.x, store.feature_names = torch.from_numpy(cells.features(table, columns)), columns
        _refuse_totals(table, store)

    if "label" in table.columns:
        y, classes = read_labels(table)
        if classes:
            set_labels(store, y, classes, read_split(table, y), seed)
    return ids


def _refuse_stray_rows(table: Table, ids: pa.Array) -> None:
    """Lines of a text file that have the right number of cells, and yet are no nodes."""
    if (index := cells.first(pc.match_substring_regex(ids, "^(```+|~~~+)$"))) is not None:
        raise table.error(index, f"{ids[index].as_py()!r} is a Markdown fence; remove it")
    index = cells.first(pc.equal(pc.ascii_lower(ids), "id"))
    if index is not None and len(table.columns) > 1:  # Alone, it may be a word of a vocabulary.
        row = {name.lower(): column[index].as_py() for name, column in table.columns.items()}
        if all(cell.strip().lower() == name for name, cell in row.items()):
            raise table.error(index, "the header is repeated; remove it")


def _refuse_totals(table: Table, store: Any) -> None:
    if len(table) > 2 and store.ids[-1].lower().rstrip(":") in ("total", "grand total", "sum"):
        last, sums = store.x[-1], store.x[:-1].sum(0)
        if (torch.isclose(last, sums, rtol=1e-3) & (last != 0)).any():
            raise table.error(-1, f"{store.ids[-1]!r} is a row of totals, not a node; remove it")


def _read_edges(table: Table, edge_type: tuple[str, str, str], ids: dict[str, pa.Array]) -> Tensor:
    unused = [name for name in table.columns if name not in ("src", "dst")]
    if unused := unused + ["x"] * bool(table.vectors):
        warnings.warn(f"{table.path}: only src and dst are used, not {unused}", stacklevel=2)
        for name in unused if table.separator else ():
            cells.names(table, name)  # An open quote there would swallow edges too.
    edge_index = np.empty((2, len(table)), np.int64)
    for end, name, node_type in ((0, "src", edge_type[0]), (1, "dst", edge_type[2])):
        # Each distinct value is made text, and looked up, once.
        column = table.columns[name]
        cells.as_text(table, name, column[:0])  # Checks the type.
        column = column.dictionary_encode().combine_chunks()
        if column.null_count:
            raise table.error(cells.first(column.is_null()) or 0, f"{name} is empty")
        text = cells.as_text(table, name, column.dictionary)
        np.take(cells.positions(text, ids[node_type]), column.indices, out=edge_index[end])
        for index in np.flatnonzero(edge_index[end] < 0)[:1]:
            value = text[column.indices[index].as_py()].as_py()[:60]
            cause = f"{value!r} is not an id of {node_type}" if value else "is empty"
            raise table.error(index, f"{name} {cause}")
    return torch.from_numpy(edge_index)
