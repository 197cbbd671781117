"""Ids, and the columns that point to them."""

import warnings
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopgt.data import cells
from hopgt.data.cells import ROUNDED, WAS_ROUNDED
from hopgt.data.files import Table
from hopgt.data.problems import Problems


def read_ids(table: Table, name: str) -> pa.Array:
    _refuse_inexact_floats(table, name)
    return cells.names(table, name)


def check_ids(table: Table, name: str, ids: pa.Array, problems: Problems) -> None:
    is_empty = np.asarray(pc.equal(ids, ""))
    with problems.noted():
        table.refuse(is_empty, lambda _: "the id is empty")
    if table.separator:
        with problems.noted():
            _refuse_odd_ids(table, ids)
    earliest = cells.positions(ids, ids)
    table.refuse(
        (earliest != np.arange(len(ids))) & ~is_empty,
        lambda i: f"the id {ids[i].as_py()!r} repeats that of {table.row_name(earliest[i])}",
    )


def _refuse_odd_ids(table: Table, ids: pa.Array) -> None:
    def cause(index: int) -> str:
        text = ids[index].as_py()
        return (
            f"{text!r} is a Markdown fence; remove it"
            if text[0] in "`~"
            else f"the id {text!r} {WAS_ROUNDED}"
        )

    is_odd = cells.matches(ids, f"^(```+|~~~+)$|{ROUNDED}")
    if is_odd.any():  # R writes the round number 100000 as 1e+05, which is exact.
        table.refuse(is_odd & ~cells.matches(ids, r"^\d(\.\d{1,3})?e\+(0\d|1[0-4])$"), cause)


def _refuse_inexact_floats(table: Table, name: str) -> None:
    column = table.columns[name]
    table.refuse(
        cells.inexact_floats(column),
        lambda i: f"the {name} {column[i].as_py():.0f} is a float, and {WAS_ROUNDED}",
    )


@dataclass
class Ids:
    """Those of one node type. The ones that `unknown_ids` adds come last."""

    node_type: str
    values: pa.Array

    def find(self, table: Table, name: str, unknown_ids: str, may_be_empty: bool) -> np.ndarray:
        """The node of each key in a column, or -1 for no edge."""
        column = table.columns[name]
        cells.as_text(table, name, column[:0])  # Checks the type.
        if pa.types.is_null(column.type):
            column = column.cast(pa.string())
        _refuse_inexact_floats(table, name)
        # Each distinct value is made text, and looked up, once.
        encoded = column.dictionary_encode().combine_chunks()
        keys = pa.concat_arrays([cells.as_text(table, name, encoded.dictionary), pa.array([""])])
        of_row = np.asarray(encoded.indices.cast(pa.int32()).fill_null(len(keys) - 1))
        nodes = cells.positions(keys, self.values)
        if (nodes[:-1] < 0).any() or encoded.null_count:
            nodes = self._settle(table, name, keys, of_row, nodes, unknown_ids, may_be_empty)
        return nodes[of_row]

    def _settle(
        self,
        table: Table,
        name: str,
        keys: pa.Array,
        of_row: np.ndarray,
        nodes: np.ndarray,
        unknown_ids: str,
        may_be_empty: bool,
    ) -> np.ndarray:
        is_rounded = (nodes < 0) & cells.matches(keys, ROUNDED)
        plain = cells.without_point_zero(keys)
        nodes = np.where(
            nodes < 0, cells.positions(plain, cells.without_point_zero(self.values)), nodes
        )
        is_empty = (nodes < 0) & np.asarray(
            cells.is_gap(keys) if may_be_empty else pc.equal(keys, "")
        )
        is_unknown = (nodes < 0) & ~is_empty & (np.bincount(of_row, minlength=len(keys)) > 0)
        alike = cells.positions(_loosely(plain), _loosely(self.values))

        def cause(index: int) -> str:
            key = of_row[index]
            if is_empty[key]:
                return f"{name} is empty"
            if is_rounded[key]:
                return f"{name} {keys[key].as_py()[:60]!r} {WAS_ROUNDED}"
            hint = f", though {self.values[alike[key]].as_py()!r} is" if alike[key] >= 0 else ""
            if not hint and unknown_ids == "error":
                hint = "; correct it, or set unknown_ids in graph.toml"
            return f"{name} {keys[key].as_py()[:60]!r} is not an id of {self.node_type}{hint}"

        is_bad = (is_empty & (not may_be_empty)) | (is_unknown & (unknown_ids == "error"))
        table.refuse((is_bad | is_rounded)[of_row], cause)
        if not is_unknown.any():
            return nodes
        rows = int(is_unknown[of_row].sum())
        new = plain.filter(pa.array(is_unknown)).unique().sort()
        outcome = f"dropped {rows:,} edges to {len(new):,} unknown ids of {self.node_type}"
        if unknown_ids == "add":
            outcome = f"added {len(new):,} nodes of {self.node_type}, for {rows:,} edges"
        for index in np.flatnonzero((is_unknown & (alike >= 0))[of_row])[:1]:
            outcome += f"; in {table.row_name(index)}, {cause(index)}"
        warnings.warn(f"{table.path}, column {name!r}: {outcome}", stacklevel=2)
        if unknown_ids == "add":
            nodes = np.where(is_unknown, len(self.values) + cells.positions(plain, new), nodes)
            self.values = pa.concat_arrays([self.values, new])
        return nodes


def _loosely(text: pa.Array) -> pa.Array:
    """Without the letter case and leading zeros that a spreadsheet may have changed."""
    return pc.utf8_ltrim(pc.utf8_lower(text), "0")
