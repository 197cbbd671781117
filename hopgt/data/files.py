"""One CSV, TSV or Parquet table as named columns that know the rows they came from."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import torch

from hopgt.data import streams
from hopgt.data.problems import OF_A_KIND
from hopgt.extras import needs_extra
from hopgt.memory import memory_limit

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
    headers: dict[str, str]
    """Each column's name as the file spells it."""
    rows: range | np.ndarray
    """Each row's number in the file, from 1, as a spreadsheet shows it."""
    separator: str | None = None
    vectors: Iterator[pa.Array] | None = None
    """Batches of Parquet's list column `x`, which is not among `columns`."""

    def __len__(self) -> int:
        return len(self.rows)

    def error(self, index: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, row {self.rows[index]}: {cause}")

    def refuse(self, is_bad: Any, cause: Callable[[int], str]) -> None:
        """Raises for the first few rows of the mask `is_bad`, and counts the others."""
        rows = np.flatnonzero(is_bad).tolist()
        lines = [str(self.error(index, cause(index))) for index in rows[:OF_A_KIND]]
        if len(rows) > OF_A_KIND:
            lines[-1] += f" (and {len(rows) - OF_A_KIND:,} more such rows)"
        if lines:
            raise ValueError("\n".join(lines))

    def named(self, name: str) -> str:
        """The key in `columns` of a name that the user typed."""
        return name if name in self.columns else column_name(name)


def table_name(path: Path) -> str | None:
    """The name without its suffixes, or None if it is no table's."""
    plain = path.with_suffix("") if path.suffix.lower() in streams.OPENERS else path
    if path.is_dir():
        name = path.stem if path.suffix.lower() == ".parquet" else path.name
        return name if parts_of(path) else None
    is_table = plain.suffix.lower() in SUFFIXES[: 3 if plain is path else 2]
    return plain.stem if is_table or path.suffix.lower() == ".zip" else None


def parts_of(folder: Path) -> list[Path]:
    """Its Parquet files, with part 2 before part 10. Names with _ or a dot first are no parts."""

    def order(path: Path) -> list[Any]:
        return [int(run) if i % 2 else run for i, run in enumerate(re.split(r"(\d+)", str(path)))]

    files = [file for file in folder.rglob("*") if file.is_file()]
    shown = [f for f in files if not any(p[0] in "._" for p in f.relative_to(folder).parts)]
    return sorted(shown, key=order) if any(f.suffix.lower() == ".parquet" for f in shown) else []


def read_table(path: Path, required: Sequence[str]) -> Table:
    """Reads a file that must have the columns `required`."""
    try:
        if path.suffix.lower() == ".parquet" or path.is_dir():
            return _read_parquet(path, required)
        streams.check_size(path)
        return _read_csv(path, required)
    except UnicodeError:
        raise _encoding_error(path) from None
    except (pa.ArrowException, csv.Error, OSError, *streams.DAMAGE) as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path}: cannot be read: {' '.join(str(error).split())}")


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def column_name(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip()).lower()


def _named(path: Path, header: Sequence[str], columns: Sequence[Any]) -> tuple[Any, Any]:
    """The `columns` and the `headers` of a table."""
    named, headers, uses = {}, {}, Counter(map(column_name, header))
    for position, (cell, column) in enumerate(zip(header, columns, strict=True), 1):
        name = column_name(cell)
        if uses[name] > 1 and name not in RESERVED_NAMES:
            name = cell.strip()  # Case tells these features apart.
        if name in named:
            raise ValueError(f"{path}: two columns are named {name!r}")
        if name not in ("", "unnamed: 0", "__index_level_0__"):
            named[name], headers[name] = column, cell.strip()
        elif name or not _blank(column).all():
            raise ValueError(
                f"{path}: column {position} has values but no name; name it or remove it "
                "(pandas writes such a column unless index=False)"
            )
    return named, headers


def _missing_columns(path: Path, required: Sequence[str], found: str) -> ValueError:
    wanted = f" with {' and '.join(required)}" if required else ""
    return ValueError(f"{path}: expected a header{wanted}, found {found}")


def _read_parquet(path: Path, required: Sequence[str]) -> Table:
    paths = parts_of(path) if path.is_dir() else [path]
    if not paths:
        raise ValueError(f"{path}: is a folder without Parquet files")
    metadata = [pyarrow.parquet.read_metadata(part) for part in paths]
    cells = sum(part.num_rows * part.num_columns for part in metadata)
    if 8 * cells > memory_limit(torch.device("cpu")):
        raise ValueError(f"{path}: its {cells:,} cells do not fit in memory")
    schema = metadata[0].schema.to_arrow_schema()
    lists = [f.name for f in schema if column_name(f.name) == "x" and is_list(f.type)][:1]
    tables = []
    for part in paths:
        file = pyarrow.parquet.ParquetFile(part)
        table = file.read([name for name in file.schema_arrow.names if name not in lists])
        # A folder named COLUMN=VALUE stands for a column that its files leave out.
        for name, found, value in (p.partition("=") for p in part.relative_to(path).parts[:-1]):
            if found and name not in table.column_names:
                cell = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
                table = table.append_column(
                    name, pa.repeat(pa.scalar(cell, pa.string()), len(table))
                )
        tables.append(table)
    table = pa.concat_tables(tables, promote_options="permissive") if tables[1:] else tables[0]
    columns, headers = _named(path, table.column_names, table.columns)
    if not {*map(column_name, required)} <= {*map(column_name, columns)}:
        raise _missing_columns(path, required, str(schema.names[:10]))
    batches = (
        batch[0]
        for part in paths
        for batch in pyarrow.parquet.ParquetFile(part).iter_batches(
            VECTOR_BATCH_ROWS, columns=lists
        )
    )
    rows = range(1, sum(part.num_rows for part in metadata) + 1)
    return Table(path, columns, headers, rows, vectors=batches if lists else None)


def _read_csv(path: Path, required: Sequence[str]) -> Table:
    separator, header, header_row, header_lines = _find_header(path, required)
    shift = header_row - header_lines  # Arrow counts skipped lines, and then rows.
    dropped: list[int] = []
    ragged = []

    def on_ragged_row(row: Any) -> str:
        if row.text.replace(separator, "").strip():
            cause = f"expected {len(header)} cells as in the header, found {row.actual_columns}"
            ragged.append(f"{path}, row {row.number + shift}: {cause} in {row.text[:60]!r}")
        dropped.append(row.number - header_lines - 1)
        return "skip" if len(ragged) < OF_A_KIND else "error"

    # Arrow reads the header as a row, since it refuses to skip the whole of a file.
    keys = [str(position) for position in range(len(header))]
    try:
        with streams.open_bytes(path) as file:
            table = pyarrow.csv.read_csv(
                file,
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
        if not ragged:
            raise (_encoding_error(path) if "UTF8" in str(error) else error) from None
    if ragged:
        raise ValueError("\n".join(ragged))

    rows = header_row + 1 + np.delete(np.arange(len(table) + len(dropped)), dropped)
    empty = np.flatnonzero(_blank(table[0]))
    for column in table.columns[1:]:
        if len(empty):
            empty = empty[_blank(column.take(empty))]
    if len(empty):
        kept = np.ones(len(table), bool)
        kept[empty] = False
        table, rows = table.filter(kept), rows[kept]
    return Table(path, *_named(path, header, table.columns), rows, separator)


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
    with io.TextIOWrapper(streams.open_bytes(path), "utf-8-sig") as file:
        lines = list(islice(iter(lambda: file.readline(CSV_BLOCK_BYTES), ""), HEADER_WITHIN_LINES))
        if any(len(line) == CSV_BLOCK_BYTES for line in lines):
            raise ValueError(f"{path}: has a row of over {CSV_BLOCK_BYTES:,} characters")
    if not any(line.strip() for line in lines):
        raise _missing_columns(path, required, "an empty file")
    separator = _find_separator(lines, column_name(required[0]) if required else "")
    # Where no column is required, the header is the first row that is no mere title.
    widths = (
        sum(bool(cell.strip()) for cell in row) for row in csv.reader(lines, delimiter=separator)
    )
    least = 0 if required else min(max(widths), 2)

    above: list[list[str]] = []
    reader, line = csv.reader(lines, delimiter=separator), 1
    for cells in reader:
        names = {*map(column_name, cells)}
        if {*map(column_name, required)} <= names and len(names - {""}) >= least:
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
        separator = "\t" if ".tsv" in path.name.lower() else ","
    return separator, cells, len(above) + 1, line


def _blank(column: pa.ChunkedArray) -> np.ndarray:
    if not pa.types.is_string(column.type):
        return column.is_null().to_numpy()
    blank = pc.or_(pc.equal(column, ""), pc.utf8_is_space(column))
    return blank.fill_null(True).to_numpy()


def _encoding_error(path: Path) -> ValueError:
    with io.TextIOWrapper(streams.open_bytes(path), "utf-8", "replace") as file:
        row = next((row for row, line in enumerate(file, 1) if "\ufffd" in line), 1)
    return ValueError(f"{path}, row {row}: the text is not UTF-8; save the file as 'CSV UTF-8'")
