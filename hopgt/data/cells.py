"""Cells as text."""

import unicodedata
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopgt.data.files import Table

# How R, pandas, databases and spreadsheets write a missing value, in lower case.
GAPS = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "?", "-"])


def first(mask: pa.ChunkedArray | pa.Array) -> int | None:
    index = pc.index(mask, True).as_py()
    return None if index < 0 else index


def positions(values: pa.ChunkedArray | pa.Array, among: pa.Array) -> np.ndarray:
    """Where each value is in `among`, or -1."""
    return np.asarray(pc.index_in(values, among).fill_null(-1)).astype(np.int64)


def is_gap(text: pa.Array) -> pa.Array:
    return pc.is_in(pc.ascii_lower(text), GAPS)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def without_point_zero(text: pa.Array) -> pa.Array:
    """pandas writes an integer column that has gaps as 1.0, 2.0 and so on."""
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")


def as_text(table: Table, name: str, values: pa.ChunkedArray | pa.Array) -> pa.Array:
    """Trimmed, with composed accents, and "" where a value is missing."""
    if pa.types.is_floating(values.type):  # What pandas makes of integers with gaps.
        values = pc.if_else(pc.is_nan(values), None, values)
        with suppress(pa.ArrowInvalid):  # Arrow would write whole floats as 1.2e+10.
            values = values.cast(pa.int64())
    try:
        text = values.cast(pa.string()).fill_null("")
    except pa.ArrowException:
        raise ValueError(
            f"{table.path}: expected text or integers in column {name!r}, found {values.type}"
        ) from None
    text = pc.utf8_trim_whitespace(text)
    text = text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    # Arrow's utf8_normalize leaves accents decomposed in some releases.
    return pa.array([unicodedata.normalize("NFC", cell) for cell in text.to_pylist()])


def names(table: Table, name: str) -> pa.Array:
    """A node table's column of ids, labels or splits."""
    text = as_text(table, name, table.columns[name])
    # A quote left open would swallow the rows below it.
    if table.separator and (index := first(pc.match_substring_regex(text, "[\r\n]"))) is not None:
        raise table.error(index, f"the {name} holds a line break; is a quote left open?")
    return text
