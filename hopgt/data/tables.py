"""A graph from a folder of tables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch_geometric.data import HeteroData

from hopgt.data import numbers
from hopgt.data.features import CATEGORY, DATE, NUMBER, Features, read_features
from hopgt.data.fields import set_labels, set_relations
from hopgt.data.files import Table, read_table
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
        for name, entry in self.layout.nodes.items():
            with self.problems.noted():
                links += self._read_nodes(name, entry)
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
        return data

    def _read_nodes(self, name: str, entry: NodeLayout) -> list[Any]:
        """Gives its links, to be read once all ids are known."""
        # The tables to predict on need no labels.
        required = [c for c in entry.required() if self.kinds is None or c != entry.label]
        table, store = read_table(entry.file, required), self.nodes[name]
        if entry.id:
            ids = read_ids(table, table.named(entry.id))
            with self.problems.noted():
                check_ids(table, table.named(entry.id), ids)
        else:
            ids, store.numbered = pa.array(np.arange(len(table))).cast(pa.string()), True
        self.ids[name], store.ids = Ids(name, ids), ids.to_pylist()

        label = table.named(entry.label or "label")
        used = [entry.id, label, *entry.links, *split_columns(table)]
        features = self._features(name, table, entry, used)
        features.store_in(store, "x")
        with self.problems.noted():
            if table.vectors and features.numbers:
                raise ValueError(
                    f"{table.path}: has features both in x and in column {store.feature_names[0]!r}"
                )
            if table.vectors and (x := numbers.vector_features(table, table.vectors)).size:
                store.x = torch.from_numpy(x)
            if features.numbers:
                _refuse_totals(table, store)
        if label in table.columns and label not in map(table.named, entry.ignore):
            with self.problems.noted():
                if labels := read_labels(table, label):
                    set_labels(store, *labels, read_split(table, labels[0]), self.seed)
        return [((name, column, other), entry, table) for column, other in entry.links.items()]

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
            table, columns = read_table(entry.file, entry.required()), [entry.src, entry.dst]
            if table.vectors:
                raise ValueError(f"{table.path}: has a list column x; give each feature a column")
            features = self._features("__".join(relation), table, entry, columns)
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

    def _features(self, name: str, table: Table, entry: TableLayout, used: list[str]) -> Features:
        stated = {table.named(column): DATE + form for column, form in entry.dates.items()}
        stated |= {table.named(column): CATEGORY for column in entry.categorical}
        stated |= {table.named(column): NUMBER for column in entry.numeric}
        for column, kind in (self.kinds or {}).get(name, {}).items():
            if not (
                kind.startswith(DATE) and column in stated
            ):  # A later file may state another form.
                stated[column] = kind
        skipped = {*map(table.named, [*used, *entry.ignore])}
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


def _refuse_totals(table: Table, store: Any) -> None:
    if len(table) > 2 and store.ids[-1].lower().rstrip(":") in ("total", "grand total", "sum"):
        last, sums = store.x[-1], store.x[:-1].nansum(0)
        if (torch.isclose(last, sums, rtol=1e-3) & (last != 0)).any():
            raise table.error(-1, f"{store.ids[-1]!r} is a row of totals, not a node; remove it")
