"""A graph from a folder of tables."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch_geometric.data import HeteroData

from hopgt.data import numbers, strays
from hopgt.data.features import CATEGORY, DATE, NUMBER, Features, read_features
from hopgt.data.fields import set_labels, set_relations
from hopgt.data.files import INDEX, EmptyFileError, Table, read_table
from hopgt.data.keys import Ids, check_ids, read_ids
from hopgt.data.labels import read_labels, read_split, split_columns
from hopgt.data.layout import EdgeLayout, NodeLayout, Relation, TableLayout, read_layout
from hopgt.data.problems import Problems

Kinds = Mapping[str, Mapping[str, str]]
"""By node type or relation, and then by column."""

_FILLS = {"x": torch.nan, "codes": -1, "train_mask": False, "val_mask": False, "test_mask": False}


def read_tables(
    path: str | Path, *, directed: bool = False, seed: int = 0, kinds: Kinds | None = None
) -> HeteroData:
    """Reads a folder that has a graph.toml, or else nodes/ and edges/. See docs/tables.md.

    Args:
        directed: otherwise each relation gets a reverse, `rev_RELATION`.
        seed: draws the split where a table has none.
        kinds: a run's `kinds`, so that columns are read as in its training.
    """
    return _Folder(Path(path), seed, kinds).read(directed)


class _Folder:
    def __init__(self, path: Path, seed: int, kinds: Kinds | None) -> None:
        self.seed, self.kinds, self.problems = seed, kinds, Problems()
        self.layout = read_layout(path, self.problems)
        self.ids: dict[str, Ids] = {}
        self.nodes = HeteroData()
        self.edges: dict[Relation, Any] = {}

    def read(self, directed: bool) -> HeteroData:
        links = []
        for name, nodes in self.layout.nodes.items():
            with self.problems.noted():
                links += self._read_nodes(name, nodes)
        # Added nodes come first, so that no other table finds them unknown.
        work = [*links, *((r, entry, None) for r, entry in self.layout.edges.items())]
        for relation, entry, table in sorted(work, key=lambda item: item[1].unknown_ids != "add"):
            with self.problems.noted():
                self._read_edges(relation, entry, table)
        self.problems.check()
        data = HeteroData()
        for name, ids in sorted(self.ids.items()):
            data[name].update(self.nodes[name])
            _set_ids(data[name], ids)
        pa.default_memory_pool().release_unused()
        set_relations(data, self.edges, directed)
        for store in data.edge_stores:
            # PyG's link to the graph is weak, and `read_tables(path)[relation].num_edges` needs it.
            vars(store)["_parent"] = lambda: data
        return data

    def _read_nodes(self, name: str, entry: NodeLayout) -> list[Any]:
        """Gives its links, to be read once all ids are known."""
        table, store = read_table(entry.file, self._required(entry)), self.nodes[name]
        if entry.id:
            ids = read_ids(table, table.named(entry.id))
            with self.problems.noted():
                check_ids(table, table.named(entry.id), ids, self.problems)
            self.ids[name] = Ids(name, ids)
        else:
            ids, store.numbered = pa.array(np.arange(len(table))).cast(pa.string()), True
            with self.problems.noted():
                self._refuse_unstated_ids(name, table, ids)
                self.ids[name] = Ids(name, ids)
        store.ids = ids.to_pylist()

        # A column that graph.toml gives another job is no label or split, whatever its name.
        stated = {*map(table.named, [entry.id, *entry.links, *entry.ignore, *entry.typed()])}
        label = table.named(entry.label) if entry.label or "label" in stated else "label"
        splits = {c: part for c, part in split_columns(table).items() if c not in {*stated, label}}
        features = self._features(name, table, entry, [entry.id, label, *entry.links, *splits])
        features.store_in(store, "x")
        with self.problems.noted():
            if table.vectors and features.numbers:
                raise ValueError(
                    f"{table.path}: has features both in x and in column {store.feature_names[0]!r}"
                )
            if table.vectors and (x := numbers.vector_features(table, table.vectors)).size:
                store.x = torch.from_numpy(x)
        if heading := table.named(entry.id) or next(iter(table.columns), ""):
            with self.problems.noted():
                strays.refuse_repeated_header(table, heading)
                strays.refuse_totals(table, heading, features.numbers)
        if label in table.columns:
            self._read_labels(table, label, splits, store)
        return [((name, column, other), entry, table) for column, other in entry.links.items()]

    def _required(self, entry: Any) -> list[str]:
        """The tables to predict on need no labels, nor the columns that are ignored."""
        optional = [] if self.kinds is None else [getattr(entry, "label", ""), *entry.ignore]
        return [column for column in entry.required() if column not in optional]

    def _refuse_unstated_ids(self, name: str, table: Table, row_numbers: pa.Array) -> None:
        """Keys that mean such a column would be taken for row numbers, and join other nodes."""
        ends = [end for relation in self.layout.edges for end in relation[::2]]
        ends += [end for entry in self.layout.nodes.values() for end in entry.links.values()]
        own = [c for c in table.columns if re.sub(r"[\W_]", "", c) in ("id", f"{name.lower()}id")]
        for column in (own or {INDEX} & table.columns.keys()) if name in ends else ():
            if not read_ids(table, column).equals(row_numbers):
                raise ValueError(
                    f"{table.path}: keys point to {name}, whose ids would be row numbers from 0 "
                    f"and not its column {table.headers[column]!r}; give its `id` in graph.toml"
                )

    def _read_labels(self, table: Table, name: str, splits: Any, store: Any) -> None:
        labels = None
        with self.problems.noted():
            labels = read_labels(table, name)
        with self.problems.noted():
            split = read_split(table, splits, labels[0] if labels else None)
            if labels:
                set_labels(store, *labels, split, self.seed)

    def _read_edges(self, relation: Relation, entry: Any, table: Table | None) -> None:
        """`table` is the node table, if the relation is one of its links."""
        if relation in self.edges:
            raise ValueError(f"{entry.file}: the relation {'__'.join(relation)} is given twice")
        for node_type in relation[::2]:
            if node_type not in self.layout.nodes and entry.unknown_ids == "add":
                self.ids.setdefault(node_type, Ids(node_type, pa.array([], pa.string())))
            elif node_type not in self.layout.nodes and node_type not in self.ids:
                where = "graph.toml" if self.layout.is_described else "nodes/"
                raise ValueError(
                    f"{entry.file}: {where} has no table {node_type!r}, only {[*self.layout.nodes]}"
                )
        if isinstance(entry, EdgeLayout):
            table, columns = self._edge_table(entry), [entry.src, entry.dst]
            features = self._features("__".join(relation), table, entry, columns)
            if table.vectors:
                x = numbers.vector_features(table, table.vectors)
                features.numbers |= {f"x[{place}]": values for place, values in enumerate(x.T)}
        else:
            columns, features = ["", relation[1]], Features()
        assert table is not None
        edge_index = np.empty((2, len(table)), np.int64)
        edge_index[0] = np.arange(len(table)) if isinstance(entry, NodeLayout) else 0
        for end, column, node_type in zip((0, 1), columns, relation[::2], strict=True):
            if column and node_type in self.ids:  # Or else its table has been reported.
                with self.problems.noted():
                    arguments = table.named(column), entry.unknown_ids, self.layout.is_described
                    edge_index[end] = self.ids[node_type].find(table, *arguments)
        kept: Any = (edge_index >= 0).all(0) if self.layout.is_described else slice(None)
        store = self.edges[relation] = HeteroData()[relation]
        store.edge_index = torch.from_numpy(np.ascontiguousarray(edge_index[:, kept]))
        features.store_in(store, "edge_attr", kept)

    def _edge_table(self, entry: EdgeLayout) -> Table:
        try:
            return read_table(entry.file, self._required(entry))
        except EmptyFileError:  # Some databases export no header without rows.
            warnings.warn(f"{entry.file}: is empty, so the relation has no edges", stacklevel=2)
            headers = {column: column for column in (entry.src, entry.dst)}
            columns = dict.fromkeys(headers, pa.chunked_array([], pa.string()))
            return Table(entry.file, columns, headers, range(0))

    def _features(self, name: str, table: Table, entry: TableLayout, used: list[str]) -> Features:
        stated = {table.named(column): DATE + form for column, form in entry.dates.items()}
        stated |= {table.named(column): CATEGORY for column in entry.categorical}
        stated |= {table.named(column): NUMBER for column in entry.numeric}
        for column, kind in (self.kinds or {}).get(name, {}).items():
            # A later file may write its dates in another form.
            if not (kind.startswith(DATE) and stated.get(column, "").startswith(DATE)):
                stated[column] = kind
        skipped = {*map(table.named, [*used, *entry.ignore, INDEX])}
        if "x" in skipped:
            table.vectors = None
        return read_features(
            table, [c for c in table.columns if c not in skipped], stated, self.problems
        )


def _set_ids(store: Any, ids: Ids) -> None:
    """An added node has a gap in every column, and no label."""
    listed = store.get("ids", [])
    store.num_nodes, store.ids = len(ids.values), listed + ids.values[len(listed) :].to_pylist()
    if not (added := store.num_nodes - len(listed)):
        return
    for key, values in [*store.items()]:
        if torch.is_tensor(values):
            fill = _FILLS.get(key, torch.nan if values.is_floating_point() else -1)
            store[key] = torch.cat([values, values.new_full((added, *values.shape[1:]), fill)])
    if "x" in store:
        store.kinds = store.get("kinds", {})
