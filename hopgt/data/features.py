"""Decides what kind each column is, and turns it into numbers or categories."""

import logging
import re
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from hopgt.data import cells, dates, numbers
from hopgt.data.files import Table
from hopgt.data.problems import Problems

NUMBER, CATEGORY, LEFT_OUT, DATE = "number", "category", "left out", "date "  # And its form.
_NAMES_A_KEY = re.compile(
    r"(?i:(^|[\W_])(id|key|code|zip5?|(zip|post|postal)code|postal|plz|fips|sku))$"
    r"|[a-z](ID|Id|Key|Code|Zip)$"
    r"|(?i:[a-z]{3}(id|key))$"  # Databases write userId as userid or USERID.
)
_ENDS_LIKE_A_KEY = re.compile(
    r"(?i)(paid|fluid|liquid|valid|solid|grid|hybrid|acid|humid|lipid|rapid|covid|[rbv]oid|bid"
    r"|turkey|hockey|monkey)$"
)

logger = logging.getLogger("hopgt")


@dataclass
class Features:
    """The features of one table."""

    numbers: dict[str, np.ndarray] = field(default_factory=dict)  # NaN in a gap.
    codes: dict[str, np.ndarray] = field(default_factory=dict)  # Into `categories`, or -1.
    categories: dict[str, list[str]] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)  # By column. Plain numbers have no entry.

    def store_in(self, store: Any, matrix: str, rows: Any = slice(None)) -> None:
        """`matrix` is "x" or "edge_attr"."""
        if columns := [*self.numbers.values()]:
            is_fine = any(map(numbers.needs_float64, columns))
            x = np.empty((len(columns[0]), len(columns)), np.float64 if is_fine else np.float32)
            for start in range(0, len(columns), 16):  # Columns become rows a cache line at a time.
                x[:, start : start + 16] = np.stack(columns[start : start + 16], dtype=x.dtype).T
            store[matrix], store.feature_names = torch.from_numpy(x[rows]), [*self.numbers]
        if self.codes:
            store.codes = torch.from_numpy(np.stack([*self.codes.values()], 1)[rows])
            store.categories = self.categories
        if self.kinds:
            store.kinds = self.kinds


def read_features(
    table: Table, columns: list[str], stated: Mapping[str, str], problems: Problems
) -> Features:
    """`stated` gives the kinds of some columns, and the others are told from their cells."""
    reader = _Reader(table)
    for name in columns:
        with problems.noted():
            reader.read(name, stated.get(name))
    with problems.noted():
        reader.marks.check()
    for cause, names in reader.left_out.items():
        message = f"{table.path}: left out {', '.join(map(repr, names))}, as {cause}"
        warnings.warn(message, stacklevel=2)
    return reader.found


class _Column:
    """A column's distinct texts, so that each is looked at once."""

    def __init__(self, table: Table, name: str) -> None:
        encoded = cells.as_text(table, name, table.columns[name]).dictionary_encode()
        self.distinct, self.of_row = cells.plainly(encoded.dictionary), np.asarray(encoded.indices)
        self.is_gap = np.asarray(cells.is_gap(self.distinct))
        self.filled = self.distinct.filter(pa.array(~self.is_gap))

    def by_row(self, of_filled: np.ndarray) -> np.ndarray:
        values = np.full(len(self.distinct), np.nan)
        values[~self.is_gap] = of_filled
        return values[self.of_row]


class _Reader:
    def __init__(self, table: Table) -> None:
        self.table, self.found, self.marks = table, Features(), numbers.DecimalMarks(table)
        self.left_out: dict[str, list[str]] = {}  # By cause.

    def read(self, name: str, kind: str | None) -> None:
        table, stored = self.table, self.table.columns[name]
        if pa.types.is_dictionary(stored.type):  # pandas' categories.
            table.columns[name], kind = stored.cast(stored.type.value_type), kind or CATEGORY
        if kind == LEFT_OUT:
            self.found.kinds[name] = kind
        elif kind is None and pa.types.is_nested(stored.type):
            self._leave_out(name, "lists and records are not read, but for a list of numbers x")
        elif kind is None and stored.type in (pa.binary(), pa.large_binary()):
            self._leave_out(name, "bytes are not read")
        elif kind == CATEGORY:
            self._add_category(name, _Column(table, name), may_drop=False)
        elif pa.types.is_duration(stored.type):
            self._add_numbers(name, dates.seconds_of(stored))
        elif pa.types.is_temporal(stored.type):
            self._add_dates(name, dates.seconds_of(stored), dates.ISO)
        elif kind and kind.startswith(DATE):
            column, form = _Column(table, name), kind.removeprefix(DATE)
            seconds = dates.parse_dates(column.filled, form)
            self._add_dates(name, self._complete(name, column, seconds, f"a date as {form}"), form)
        elif (values := numbers.plain_numbers(table, name, self.marks)) is None:
            self._read_text(name, _Column(table, name), kind)
        elif kind is None and self._holds_names(name, values):
            self._add_keys(name, _Column(table, name))
        elif kind is None and len(table) and np.isnan(values[0]) and np.isnan(values).all():
            self._leave_out(name, "no row has a value")
        else:
            self._add_numbers(name, values)

    def _read_text(self, name: str, column: _Column, kind: str | None) -> None:
        values, plain = numbers.parse_numbers(column.filled)
        # Of the distinct texts, so that 0, 1, 2 and 3+ are categories. Parquet states its types.
        is_number = ~np.isnan(values) & bool(self.table.separator)
        share = is_number.mean() if len(values) else 0
        if kind is None and len(self.table) and not len(values):
            self._leave_out(name, "no row has a value")
        elif kind is None and share > 0.5 and self._holds_names(name, column.by_row(values)):
            self._add_keys(name, column)
        elif kind == NUMBER or share >= 0.9 or not len(values):
            by_row = self._complete(name, column, values, "a number like the others")
            place = (np.cumsum(~column.is_gap) - 1)[column.of_row]
            self.marks.see_both(
                name, plain.take(pa.array(place, mask=column.is_gap[column.of_row]))
            )
            self._add_numbers(name, by_row)
        elif dates.look_temporal(column.filled):
            self._read_dates(name, column)
        else:
            if share >= 0.5:
                cause = "is no number, so the column is read as text"
                self._warn(name, column.by_row(is_number) == 0, cause)
            self._add_category(name, column)

    def _read_dates(self, name: str, column: _Column) -> None:
        table = self.table
        if not (readings := dates.readings(column.filled)):
            cause = "looks like a date, but no one form fits the column, so it is read as text"
            self._warn(name, cells.matches(column.distinct, dates.FULL_DATE)[column.of_row], cause)
            self._add_category(name, column)
            return
        (form, values), *others = readings.items()
        for other, differ in ((o, np.abs(v - values) > 0) for o, v in others):
            for index in np.flatnonzero(column.by_row(differ) == 1)[:1]:
                raise table.error(
                    index,
                    f"{table.columns[name][index].as_py()!r} in column {name!r} may be {form} or "
                    f"{other}, and no row tells which; write dates as 2024-12-31, or name the "
                    "column under `dates` or `categorical` in graph.toml",
                )
        seconds = self._complete(name, column, values, "a date like the others")
        if "%y" in form:
            self._warn(name, seconds > time.time(), "is read as in the future; write years in full")
        self._add_dates(name, seconds, form)

    def _warn(self, name: str, is_doubtful: np.ndarray, cause: str) -> None:
        for index in np.flatnonzero(is_doubtful)[:1]:
            cell = str(self.table.columns[name][index].as_py())[:40]
            message = self.table.error(index, f"{cell!r} in column {name!r} {cause}")
            warnings.warn(str(message), stacklevel=2)

    def _leave_out(self, name: str, cause: str) -> None:
        self.found.kinds[name] = LEFT_OUT
        self.left_out.setdefault(cause, []).append(name)

    def _holds_names(self, name: str, values: np.ndarray) -> bool:
        """Whole numbers that a header calls keys, or that are written with leading zeros."""
        header = self.table.headers[name]
        is_key = _NAMES_A_KEY.search(header) and not _ENDS_LIKE_A_KEY.search(header)
        # Zeros and ones are a flag, such as the word "code" in a bag of words.
        if not (is_key or self.table.separator) or not (values > 1).any():
            return False
        return numbers.are_whole(values) and (bool(is_key) or self._is_padded(name, values))

    def _is_padded(self, name: str, values: np.ndarray) -> bool:
        """To three digits or more, since months and hours are padded to two."""
        text = pc.ascii_ltrim_whitespace(self.table.columns[name])
        suspects = np.asarray(pc.starts_with(text, "0")) & (values >= 1)
        return bool(
            suspects.any() and cells.matches(text.filter(pa.array(suspects)), r"^0\d\d+\s*$").any()
        )

    def _complete(
        self, name: str, column: _Column, values: np.ndarray, expected: str
    ) -> np.ndarray:
        def cause(index: int) -> str:
            cell = column.distinct[column.of_row[index]].as_py()[:40]
            return (
                f"the feature {name!r} is {cell!r}, not {expected}; correct it, empty it, or name "
                "the column under `categorical` in graph.toml"
            )

        self.table.refuse(column.by_row(np.isnan(values)) == 1, cause)
        return column.by_row(values)

    def _add_numbers(self, name: str, values: np.ndarray) -> None:
        table = self.table
        if name in self.found.numbers:
            raise ValueError(f"{table.path}: two features are named {name!r}; rename a column")
        largest = np.abs(values).max(initial=0)
        if not largest < 2.0**53:  # Gaps lead here too.
            table.refuse(
                np.abs(values) > np.finfo(np.float32).max,
                lambda i: (
                    f"the feature {name!r} is {str(table.columns[name][i].as_py())!r}, "
                    "past the range of float32; correct it, or empty it"
                ),
            )
            if np.isnan(largest):
                self.found.kinds.setdefault(name, NUMBER)
            has_many_digits = (np.abs(values) >= 2.0**53).any()
            if has_many_digits and np.nanmax(values) < np.nanmin(values) + 2.0**20:
                message = (
                    f"{table.path}: column {name!r} has over 15 digits, and the last are rounded"
                )
                warnings.warn(message, stacklevel=2)
        self.found.numbers[name] = values

    def _add_dates(self, name: str, seconds: np.ndarray, form: str) -> None:
        for part, values in zip(dates.PARTS, dates.with_calendar(seconds), strict=True):
            self._add_numbers(name + part, values)
            self.found.kinds.pop(name + part, None)
        self.found.kinds[name] = DATE + form

    def _add_keys(self, name: str, column: _Column) -> None:
        self._add_category(name, column)
        if name in self.found.codes:
            logger.info(f"{self.table.path}: column {name!r} is read as names, not as quantities")

    def _add_category(self, name: str, column: _Column, may_drop: bool = True) -> None:
        words = pc.utf8_lower(cells.without_point_zero(column.distinct))
        is_empty = column.is_gap if _is_numbered(column) else np.asarray(pc.equal(words, ""))
        known = words.filter(pa.array(~is_empty)).unique().sort()
        filled_rows = (~column.is_gap)[column.of_row].sum()
        if may_drop and len(known) >= 10 and len(known) > 0.9 * filled_rows:
            self._leave_out(name, "nearly every row differs")
            return
        is_rounded = cells.matches(column.distinct, cells.ROUNDED)[column.of_row]
        is_rounded |= cells.inexact_floats(self.table.columns[name])
        self._warn(name, is_rounded, cells.WAS_ROUNDED)
        self.found.kinds[name], self.found.categories[name] = CATEGORY, known.to_pylist()
        self.found.codes[name] = cells.positions(words, known)[column.of_row]


def _is_numbered(column: _Column) -> bool:
    """Among numbers NA is a gap, but among words it may be Namibia."""
    return bool(len(column.filled) and cells.matches(column.filled, r"^-?[\d.]+$").all())
