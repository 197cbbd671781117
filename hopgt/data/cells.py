"""Cells as text."""

import unicodedata
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopgt.data.files import Table

# How R, pandas, databases and spreadsheets write a missing value, in lower case.
MISSING = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"])
# These are gaps too, but not among labels, where "None" or "-" may be a class.
_OTHER_GAPS = ["nat", "none", ".", "-", "--", "–", "—", "0000-00-00", "0000-00-00 00:00:00"]
GAPS = pa.concat_arrays([MISSING, pa.array(_OTHER_GAPS)])
ROUNDED = r"^\d(\.\d+)?[eE]\+\d+$|^\d{16,}\.0+$"  # What spreadsheets and pandas make of long keys.
WAS_ROUNDED = "may have been rounded on its way; export the column as text"
_NARROW = {code + ord("！") - ord("!"): code for code in range(ord("!"), ord("~") + 1)}


def first(mask: pa.ChunkedArray | pa.Array) -> int | None:
    index = pc.index(mask, True).as_py()
    return None if index < 0 else index


def positions(values: pa.ChunkedArray | pa.Array, among: pa.Array) -> np.ndarray:
    """Where each value is in `among`, or -1."""
    return np.asarray(pc.index_in(values, among).fill_null(-1)).astype(np.int64)


def is_missing(text: pa.Array) -> pa.Array:
    return pc.is_in(pc.ascii_lower(text), MISSING)


def is_gap(text: pa.Array) -> pa.Array:
    return pc.is_in(pc.ascii_lower(text), GAPS)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def without_point_zero(text: pa.Array) -> pa.Array:
    """pandas writes an integer column that has gaps as 1.0, 2.0 and so on."""
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")


def plainly(text: pa.Array) -> pa.Array:
    """Without the full-width forms of ASCII, and the NULs that pad fixed-width exports."""
    if matches(text, "[！-～]").any():
        text = pa.array([cell.translate(_NARROW) for cell in text.to_pylist()])
    return pc.utf8_trim(text, "\0")


def inexact_floats(column: pa.ChunkedArray) -> np.ndarray:
    """The cells of Parquet's floats that are too large to tell neighbouring integers apart."""
    if not pa.types.is_floating(column.type):
        return np.zeros(len(column), bool)
    values = np.asarray(column)
    return np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)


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
    # Two stray quotes make one cell of the rows between them.
    if table.separator and (index := first(pc.match_substring_regex(text, "[\r\n]"))) is not None:
        raise table.error(index, f"the {name} holds a line break; is a quote left open?")
    return text
