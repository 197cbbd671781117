"""Rows of a node table that have the right number of cells, and yet are no nodes."""

import numpy as np
import pyarrow.compute as pc

from hopgt.data import cells
from hopgt.data.files import INDEX, Table


def refuse_repeated_header(table: Table, name: str) -> None:
    """`name` is the column that names the rows."""
    # In a lone column, the header may be a word of a vocabulary.
    if not table.separator or len(table.columns) < 2:
        return
    index = cells.first(pc.equal(pc.utf8_lower(table.columns[name]), name.lower()))
    if index is not None and all(
        column[index].as_py().strip().lower() == header.lower()
        for header, column in table.columns.items()
        if header != INDEX
    ):
        raise table.error(index, "the header is repeated; remove it")


def refuse_totals(table: Table, name: str, numbers: dict[str, np.ndarray]) -> None:
    text = str(table.columns[name][-1].as_py()).strip() if len(table) > 2 else ""
    if text.lower().rstrip(":") in ("total", "grand total", "sum") and any(
        values[-1] and np.isclose(values[-1], np.nansum(values[:-1]), rtol=1e-3)
        for values in numbers.values()
    ):
        raise table.error(-1, f"{text!r} is a row of totals, not a node; remove it")
