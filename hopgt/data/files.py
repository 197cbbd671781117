"""One CSV, TSV or Parquet file as named columns that know the rows they came from."""

import csv
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from hopgt.extras import needs_extra

SUFFIXES = (".csv", ".tsv", ".parquet")
RESERVED_NAMES = ("id", "label", "split", "src", "dst")
SEPARATORS = [",", ";", "\t"]
HEADER_WITHIN_LINES = 50
CSV_BLOCK_BYTES = 1 << 24  # Also the longest row.
VECTOR_BATCH_ROWS = 512  # Parquet needs several times a list column's size to decode it.


@dataclass
class Table:
    """CSV columns are text, so that the reader retypes nothing; Parquet's keep their types."""

    path: Path
    columns: dict[str, pa.ChunkedArray]
    rows: range | np.ndarray
    """Each row's number in the file, from 1, as a spreadsheet shows it."""
    separator: str | None = None
    vectors: Iterator[pa.Array] | None = None
    """Batches of Parquet's list column `x`, which is not among `columns`."""

    def __len__(self) -> int:
        return len(self.rows)

    def error(self, index: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, row {self.rows[index]}: {cause}")


def read_table(path: Path, required: Sequence[str]) -> Table:
    """Reads a file that must have the columns `required`."""
    try:
        if path.suffix.lower() == ".parquet":
            return _read_parquet(path, required)
        return _read_csv(path, required)
    except UnicodeError:
        raise _encoding_error(path) from None
    except (pa.ArrowException, csv.Error, OSError) as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path}: cannot be read: {' '.join(str(error).split())}")


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _column_name(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip()).lower()


def _named(path: Path, header: Sequence[str], columns: Sequence[Any]) -> dict[str, Any]:
    named, uses = {}, Counter(map(_column_name, header))
    for position, (cell, column) in enumerate(zip(header, columns, strict=True), 1):
        name = _column_name(cell)
        if uses[name] > 1 and name not in RESERVED_NAMES:
            name = cell.strip()  # Case tells these features apart.
        if name in named:
            raise ValueError(f"{path}: two columns are named {name!r}")
        if name not in ("", "unnamed: 0", "__index_level_0__"):
            named[name] = column
        elif name or not _blank(column).all():
            raise ValueError(
                f"{path}: column {position} has values but no name; name it or remove it "
                "(pandas writes such a column unless index=False)"
            )
    return named


def _missing_columns(path: Path, required: Sequence[str], found: str) -> ValueError:
    return ValueError(f"{path}: expected a header with {' and '.join(required)}, found {found}")


def _read_parquet(path: Path, required: Sequence[str]) -> Table:
    file = pyarrow.parquet.ParquetFile(path)
    schema = file.schema_arrow
    lists = [f.name for f in schema if _column_name(f.name) == "x" and is_list(f.type)][:1]
    table = file.read([name for name in schema.names if name not in lists])
    columns = _named(path, table.column_names, table.columns)
    if not set(required) <= set(columns):
        raise _missing_columns(path, required, str(schema.names[:10]))
    batches = (batch[0] for batch in file.iter_batches(VECTOR_BATCH_ROWS, columns=lists))
    return Table(path, columns, range(1, len(table) + 1), vectors=batches if lists else None)


def _read_csv(path: Path, required: Sequence[str]) -> Table:
    separator, header, header_row, header_lines = _find_header(path, required)
    shift = header_row - header_lines  # Arrow counts skipped lines, and then rows.
    dropped: list[int] = []
    ragged = []

    def on_ragged_row(row: Any) -> str:
        if row.text.replace(separator, "").strip():
            ragged.append(row)
            return "error"
        dropped.append(row.number - header_lines - 1)
        return "skip"

    # Arrow reads the header as a row, since it refuses to skip the whole of a file.
    keys = [str(position) for position in range(len(header))]
    try:
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(
                use_threads=False,  # Threads lose the row numbers.
                block_size=CSV_BLOCK_BYTES,
                skip_rows=header_lines - 1,
                column_names=keys,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        ).slice(1)
    except pa.ArrowInvalid as error:
        if ragged:
            raise ValueError(
                f"{path}, row {ragged[0].number + shift}: expected {len(header)} cells as in the "
                f"header, found {ragged[0].actual_columns} in {ragged[0].text[:60]!r}"
            ) from None
        raise (_encoding_error(path) if "UTF8" in str(error) else error) from None

    rows = header_row + 1 + np.delete(np.arange(len(table) + len(dropped)), dropped)
    empty = np.flatnonzero(_blank(table[0]))
    for column in table.columns[1:]:
        if len(empty):
            empty = empty[_blank(column.take(empty))]
    if len(empty):
        kept = np.ones(len(table), bool)
        kept[empty] = False
        table, rows = table.filter(kept), rows[kept]
    return Table(path, _named(path, header, table.columns), rows, separator)


def _find_separator(lines: list[str], column: str) -> str:
    with needs_extra("reading CSV", "train"):  # Here, so that all else works without it.
        import clevercsv

    # The sniffer chooses among those that the header could have, so that odd ids cannot mislead it.
    headers = "".join(line for line in lines if column in line.lower())
    choices = [separator for separator in SEPARATORS if separator in headers] or [","]
    sample = "".join(line[:10_000].rstrip("\n") + "\n" for line in lines).replace("\0", "")
    try:
        dialect = clevercsv.Sniffer().sniff(sample, choices)
    except clevercsv.Error as error:
        raise csv.Error(error) from None
    # Only the separator is taken from it. Guessed quotes or escapes could merge rows.
    return (dialect and dialect.delimiter) or choices[0]


def _find_header(path: Path, required: Sequence[str]) -> tuple[str, list[str], int, int]:
    """The separator, and the first row that names the required columns: cells, row and line."""
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(file, HEADER_WITHIN_LINES))
    if not any(line.strip() for line in lines):
        raise _missing_columns(path, required, "an empty file")
    separator = _find_separator(lines, required[0])

    above: list[list[str]] = []
    reader, line = csv.reader(lines, delimiter=separator), 1
    for cells in reader:
        if set(required) <= set(map(_column_name, cells)):
            break
        above.append(cells)
        line = reader.line_num + 1
    else:
        first = next(line for line in lines if line.strip())
        found = f"{first.strip()[:60]!r} (read with {separator!r} between cells)"
        raise _missing_columns(path, required, found)
    for row, other in enumerate(above, 1):
        if len(other) == len(cells) and sum(bool(cell.strip()) for cell in other) > 1:
            raise ValueError(
                f"{path}, row {row}: {separator.join(other)[:60]!r} is above the header but could "
                "be data; remove it, or move the header to the top"
            )
    if len(cells) == 1:  # What the sniffer found is part of an id.
        separator = "\t" if path.suffix.lower() == ".tsv" else ","
    return separator, cells, len(above) + 1, line


def _blank(column: pa.ChunkedArray) -> np.ndarray:
    if not pa.types.is_string(column.type):
        return column.is_null().to_numpy()
    blank = pc.or_(pc.equal(column, ""), pc.utf8_is_space(column))
    return blank.fill_null(True).to_numpy()


def _encoding_error(path: Path) -> ValueError:
    with path.open(encoding="utf-8", errors="replace") as file:
        row = next((row for row, line in enumerate(file, 1) if "\ufffd" in line), 1)
    return ValueError(f"{path}, row {row}: the text is not UTF-8; save the file as 'CSV UTF-8'")
