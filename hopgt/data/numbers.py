"""Columns as numbers. A cell that could mean two numbers is an error."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopgt.data import cells
from hopgt.data.files import Table, unreadable

# 1,234 and 1.234 may be a thousand and more, or just over one.
GROUPED = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_PLAIN = r"^[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf|infinity)$"
_TRUTHS = pa.array(["false", "true"])


def is_numeric(kind: pa.DataType) -> bool:
    families = "integer", "floating", "decimal", "boolean", "null"
    return any(getattr(pa.types, f"is_{family}")(kind) for family in families)


def plain_numbers(table: Table, name: str, marks: "DecimalMarks") -> np.ndarray | None:
    """The quick way, for a column that Arrow can convert as it is. Gaps are NaN."""
    column = table.columns[name]
    if pa.types.is_integer(column.type) or pa.types.is_float32(column.type):
        return column.to_numpy()
    if not (table.separator or is_numeric(column.type)):
        return None
    try:
        values = np.asarray(column.cast(pa.float64(), safe=False))
    except pa.ArrowException:
        return None
    marks.see(name, column, ".")
    return values


def parse_numbers(distinct: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The values of texts as people type numbers, NaN for the others, and their plain forms."""
    text = pc.replace_substring(pc.ascii_lower(distinct), "−", "-")
    if pc.any(pc.is_in(text, _TRUTHS)).as_py():
        return np.asarray(pc.index_in(text, _TRUTHS).cast(pa.float64())), text
    if not cells.matches(text, r"\d|inf").any():
        return np.full(len(text), np.nan), text
    # One unit throughout changes no comparison.
    units = [unit for unit in "$€£¥%" if pc.any(pc.match_substring(text, unit)).as_py()]
    # Beside 5%, a bare 0.05 may be the same share.
    if len(units) == 1 and (units != ["%"] or cells.matches(text, "%|^[^1-9]*$").all()):
        text = pc.replace_substring_regex(
            text, rf"^([+-]?)[{units[0]}]\s*|[\s\pZ]*[{units[0]}]$", r"\1"
        )
    for group, point in (r"[\pZ'’]", ".,"), (",", "."), (r"\.", ","):
        first = rf"^[+-]?[1-9]\d{{0,2}}({group}\d{{3}})"
        is_grouped = pc.match_substring_regex(text, rf"{first}+([{point}]\d+)?$")
        # A second group or a fraction shows what a comma or a point is for.
        is_plain = cells.matches(text, _PLAIN)
        if (np.asarray(is_grouped) & ~is_plain).any():
            others = text.filter(pc.invert(is_grouped))
            if not (cells.matches(others, _PLAIN) & cells.matches(others, group)).any():
                text = pc.if_else(is_grouped, pc.replace_substring_regex(text, group, ""), text)
    text = pc.if_else(pc.match_substring_regex(text, _PLAIN), text, None)
    return np.asarray(pc.replace_substring(text, ",", ".").cast(pa.float64())), text


def needs_float64(values: np.ndarray) -> bool:
    """Whether float32 would move a value by a half, or by 0.1 % of their range."""
    if values.dtype == np.float32 or not len(values):
        return False
    low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    largest = max(-low, high)
    if largest > 2**24 and (np.abs(values.astype(np.float32) - values) >= 0.5).any():
        return True
    return bool(low < high and largest * 2**-24 > 1e-3 * (high - low))


def are_whole(values: np.ndarray) -> bool:
    return not any(
        (part != np.floor(part))[~np.isnan(part)].any() for part in (values[:64], values)
    )


def vector_features(table: Table, batches: Iterator[pa.Array]) -> np.ndarray:
    """float32 [rows, width] from Parquet's list column."""
    x, start = np.empty((0, 0), np.float32), 0
    try:
        for batch in batches:
            if not is_numeric(batch.type.value_type):
                raise ValueError(
                    f"{table.path}: expected numbers in column 'x', found {batch.type}"
                )
            widths = np.asarray(pc.list_value_length(batch).fill_null(0))
            if start == 0:
                x = np.empty((len(table), widths.max()), np.float32)
            for index in np.flatnonzero(widths != x.shape[1])[:1]:
                cause = f"x has {widths[index]} values, where other rows have {x.shape[1]}"
                raise table.error(start + index, cause)
            block = x[start : start + len(batch)]
            block[:] = np.asarray(batch.flatten().cast(pa.float32(), safe=False)).reshape(
                block.shape
            )
            if not (finite := np.isfinite(block)).all():
                index, place = np.argwhere(~finite)[0]
                raise table.error(start + index, f"x[{place}] is missing or not a finite float32")
            start += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise unreadable(table.path, error) from None
    return x


class DecimalMarks:
    """Refuses a file in which a point or a comma might be grouping thousands."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.first_use: dict[str, tuple[str, int]] = {}
        # Only where semicolons separate, as they do beside decimal commas, is a point in doubt.
        self.certain = set() if table.separator == ";" else {"."}

    def see(self, name: str, text: pa.ChunkedArray | pa.Array, mark: str) -> None:
        """`text` has a cell for each row."""
        if not pa.types.is_string(text.type) or (mark in self.first_use and mark in self.certain):
            return
        used = pc.match_substring(text, mark)
        if (index := cells.first(used)) is not None:
            self.first_use.setdefault(mark, (name, index))
            if not pc.all(pc.match_substring_regex(text.filter(used), GROUPED)).as_py():
                self.certain.add(mark)

    def see_both(self, name: str, text: pa.Array) -> None:
        for mark in ".,":
            self.see(name, text.fill_null(""), mark)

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
