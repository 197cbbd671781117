"""Columns as names or as numbers. A cell that could mean two things is an error."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopgt.data.files import Table, unreadable

# 1,234 and 1.234 may be a thousand and more, or just over one.
GROUPED = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def first(mask: pa.ChunkedArray | pa.Array) -> int | None:
    index = pc.index(mask, True).as_py()
    return None if index < 0 else index


def positions(values: pa.ChunkedArray | pa.Array, among: pa.Array) -> np.ndarray:
    """Where each value is in `among`, or -1."""
    return np.asarray(pc.index_in(values, among).fill_null(-1)).astype(np.int64)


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


def features(table: Table, columns: list[str]) -> np.ndarray:
    """float32 [rows, columns], all finite."""
    x = np.empty((len(table), len(columns)), np.float32)
    marks = _DecimalMarks(table)
    # Columns are turned into rows a cache line at a time.
    for start in range(0, len(columns), 16):
        block = [_numbers(table, name, marks) for name in columns[start : start + 16]]
        x[:, start : start + 16] = np.stack(block).T
    marks.check()
    return x


def vector_features(table: Table, batches: Iterator[pa.Array]) -> np.ndarray:
    """float32 [rows, width] from Parquet's list column."""
    x, start = np.empty((0, 0), np.float32), 0
    try:
        for batch in batches:
            _require_numbers(table, "x", batch.type.value_type)
            widths = np.asarray(pc.list_value_length(batch).fill_null(0))
            if start == 0:
                x = np.empty((len(table), widths.max()), np.float32)
            for index in np.flatnonzero(widths != x.shape[1])[:1]:
                cause = f"x has {widths[index]} values, where other rows have {x.shape[1]}"
                raise table.error(start + index, cause)
            block = x[start : start + len(batch)]
            block[:] = _float32(batch.flatten()).reshape(block.shape)
            if not (finite := np.isfinite(block)).all():
                index, place = np.argwhere(~finite)[0]
                raise table.error(start + index, f"x[{place}] is missing or not a finite float32")
            start += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise unreadable(table.path, error) from None
    return x


def _require_numbers(table: Table, name: str, kind: pa.DataType) -> None:
    """Parquet states its types, so text such as a postcode is not taken for a number."""
    numeric = "integer", "floating", "decimal", "boolean", "null"
    if not any(getattr(pa.types, f"is_{family}")(kind) for family in numeric):
        raise ValueError(
            f"{table.path}: expected numbers in column {name!r}, found {kind}; "
            "write it as numbers, or remove it"
        )


def _float32(values: pa.ChunkedArray | pa.Array) -> np.ndarray:
    return np.asarray(values.cast(pa.float32(), safe=False))


def _numbers(table: Table, name: str, marks: "_DecimalMarks") -> np.ndarray:
    column = table.columns[name]
    if not table.separator:
        _require_numbers(table, name, column.type)
    try:
        values = _float32(column)
        marks.see(name, column, ".")
    except pa.ArrowException:
        values = _parse(table, name, marks)
    for index in np.flatnonzero(~np.isfinite(values))[:1]:
        raise _not_a_number(table, name, index)
    return values


def _parse(table: Table, name: str, marks: "_DecimalMarks") -> np.ndarray:
    """The slower way, for padded cells, decimal commas and truth values. NaN where it fails."""
    text = pc.ascii_lower(as_text(table, name, table.columns[name]))
    if pc.all(pc.is_in(text, pa.array(["true", "false"]))).as_py():
        return _float32(pc.equal(text, "true"))
    is_number = pc.match_substring_regex(text, r"^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$")
    for mark in ".,":
        marks.see(name, text, mark)
    return _float32(pc.if_else(is_number, pc.replace_substring(text, ",", "."), None))


def _not_a_number(table: Table, name: str, index: int) -> ValueError:
    value = table.columns[name][index].as_py()
    if value is None or not str(value).strip():
        return table.error(index, f"the feature {name!r} has no value; fill it in")
    return table.error(
        index,
        f"the feature {name!r} is {str(value)[:40]!r}, not a plain, finite float32 number; "
        "write it as one, or remove the column",
    )


class _DecimalMarks:
    """Refuses a file in which a point or a comma might be grouping thousands."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.first_use: dict[str, tuple[str, int]] = {}
        # Only where semicolons separate, as they do beside decimal commas, is a point in doubt.
        self.certain = set() if table.separator == ";" else {"."}

    def see(self, name: str, text: pa.ChunkedArray, mark: str) -> None:
        if not pa.types.is_string(text.type) or (mark in self.first_use and mark in self.certain):
            return
        used = pc.match_substring(text, mark)
        if (index := first(used)) is not None:
            self.first_use.setdefault(mark, (name, index))
            if not pc.all(pc.match_substring_regex(text.filter(used), GROUPED)).as_py():
                self.certain.add(mark)

    def check(self) -> None:
        doubtful = [mark for mark in self.first_use if mark not in self.certain]
        if doubtful or len(self.first_use) > 1:
            name, index = self.first_use[doubtful[0] if doubtful else ","]
            value = self.table.columns[name][index].as_py()
            doubt = "may have a thousands separator or a decimal mark"
            if not doubtful:
                doubt = "has a decimal comma, but other numbers have a point"
            raise self.table.error(
                index,
                f"{value!r} in column {name!r} {doubt}; save the file with commas between cells, "
                "decimal points and no thousands separators",
            )
