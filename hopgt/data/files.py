"""One CSV, TSV or Parquet table as named columns that know the rows they came from."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import accumulate, count, islice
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
INDEX = "unnamed: 0"  # pandas' name for the row numbers that it and R write without a header.
SEPARATORS = [",", ";", "\t"]
HEADER_WITHIN_LINES = 50
CSV_BLOCK_BYTES = 1 << 24  # Also the longest row.
VECTOR_BATCH_ROWS = 512  # Parquet needs several times a list column's size to decode it.


class EmptyFileError(ValueError):
    """A file without even a header."""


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
    parts: Sequence[tuple[Path, int]] = ()
    """The files of a folder, each with the number of rows before it."""

    def __len__(self) -> int:
        return len(self.rows)

    def error(self, index: int, cause: str) -> ValueError:
        path, row = self._place(index)
        return ValueError(f"{path}, row {row}: {cause}")

    def row_name(self, index: int) -> str:
        path, row = self._place(index)
        return f"row {row}" + f" of {path.relative_to(self.path)}" * (path != self.path)

    def _place(self, index: int) -> tuple[Path, int]:
        row = self.rows[index]
        path, before = [(self.path, 0), *(part for part in self.parts if part[1] < row)][-1]
        return path, row - before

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
        if name not in ("", INDEX, "__index_level_0__"):
            named[name], headers[name] = column, cell.strip()
        elif _blank(column).all():
            continue
        elif (name or position == 1) and _is_index(column):
            named[INDEX], headers[INDEX] = column, cell.strip()
        else:
            raise ValueError(f"{path}: column {position} has values but no name; name or remove it")
    return named, headers


def _is_index(column: pa.ChunkedArray) -> bool:
    if pa.types.is_string(column.type):
        return bool(pc.all(pc.ascii_is_decimal(column)).as_py())
    return bool(pa.types.is_integer(column.type))


def _check_header(path: Path, required: Sequence[str], header: Sequence[str]) -> None:
    spelled, lines = {column_name(cell): cell.strip() for cell in header}, []
    for name in required:
        if column_name(name) not in spelled:
            close = get_close_matches(column_name(name), spelled, 1, 0.75)
            found = f"only {[cell[:30] for cell in header[:10]]}" + " and more" * (len(header) > 10)
            found = f"but has {spelled[close[0]]!r}" if close else found
            lines.append(f"{path}: the header has no column {name!r}, {found}")
    if lines:
        raise ValueError("\n".join(lines))


def _read_parquet(path: Path, required: Sequence[str]) -> Table:
    paths = parts_of(path) if path.is_dir() else [path]
    if not paths:
        raise ValueError(f"{path}: is a folder without Parquet files")
    metadata = []
    for part in paths:
        try:
            metadata.append(pyarrow.parquet.read_metadata(part))
        except (pa.ArrowException, OSError) as error:
            raise unreadable(part, error) from None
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
    _check_header(path, required, [*table.column_names, *lists])
    columns, headers = _named(path, table.column_names, [*map(_uuids_as_text, table.columns)])
    batches = (
        batch[0]
        for part in paths
        for batch in pyarrow.parquet.ParquetFile(part).iter_batches(
            VECTOR_BATCH_ROWS, columns=lists
        )
    )
    *starts, total = accumulate((part.num_rows for part in metadata), initial=0)
    parts = [*zip(paths, starts, strict=True)]
    return Table(
        path, columns, headers, range(1, total + 1), None, batches if lists else None, parts
    )


def _uuids_as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if getattr(column.type, "extension_name", "") != "arrow.uuid":
        return column
    return pa.chunked_array([[cell and str(cell) for cell in column.to_pylist()]], pa.string())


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
            _refuse_open_quote(path, separator)
            raise (_encoding_error(path) if "UTF8" in str(error) else error) from None
    if ragged or any(map(_may_span_lines, table.columns)):
        _refuse_open_quote(path, separator)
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


def _may_span_lines(column: pa.ChunkedArray) -> bool:
    """One pass over the bytes is several times as fast as a search in each cell."""
    texts = (np.frombuffer(chunk.buffers()[2] or b"", np.uint8) for chunk in column.chunks)
    return any(text.min(initial=255) <= ord("\r") for text in texts)


def _refuse_open_quote(path: Path, separator: str) -> None:
    """Arrow lets such a quote take the rows below it into its cell."""
    with io.TextIOWrapper(streams.open_bytes(path), "utf-8-sig", "replace", newline="") as file:
        reader = csv.reader(file, delimiter=separator, strict=True)
        for row in count(1):
            lines_before = reader.line_num
            try:
                if next(reader, None) is None:
                    return
            except csv.Error:
                if reader.line_num > lines_before + 1:
                    raise ValueError(
                        f"{path}, row {row}: a cell runs into the next rows; is a quote left open?"
                    ) from None


def _find_separator(lines: list[str], required: Sequence[str]) -> str:
    with needs_extra("reading CSV", "train"):  # Here, so that all else works without it.
        import clevercsv

    # The sniffer chooses among those that the header could have, so that odd ids cannot mislead it.
    found = [sum(column_name(name) in line.lower() for name in required) for line in lines]
    headers = "".join(line for line, n in zip(lines, found, strict=True) if n == max(found))
    choices = [separator for separator in SEPARATORS if separator in headers] or ["|"]
    sample = "".join(line[:10_000].rstrip("\n") + "\n" for line in lines).replace("\0", "")
    try:
        dialect = clevercsv.Sniffer().sniff(sample, choices)
    except clevercsv.Error as error:
        raise csv.Error(error) from None
    # Only the separator is taken from it. Guessed quotes or escapes could merge rows.
    return (dialect and dialect.delimiter) or choices[0]


def _find_header(path: Path, required: Sequence[str]) -> tuple[str, list[str], int, int]:
    """The separator, and the header's cells, row and line."""
    with io.TextIOWrapper(streams.open_bytes(path), "utf-8-sig") as file:
        lines = list(islice(iter(lambda: file.readline(CSV_BLOCK_BYTES), ""), HEADER_WITHIN_LINES))
        if any(len(line) == CSV_BLOCK_BYTES for line in lines):
            raise ValueError(f"{path}: has a row of over {CSV_BLOCK_BYTES:,} characters")
    if not any(line.strip() for line in lines):
        raise EmptyFileError(f"{path}: expected a header, found an empty file")
    separator = _find_separator(lines, required)
    reader = csv.reader(lines, delimiter=separator)
    rows, ends = zip(*((cells, reader.line_num) for cells in reader), strict=True)
    wanted = {*map(column_name, required)}

    def fit(cells: list[str]) -> tuple[int, int]:
        """Where the required columns do not tell, the header is the first row that is no title."""
        names = {*map(column_name, cells)} - {""}
        found = len(names & wanted)
        return found, 0 if wanted and found == len(wanted) else min(len(names), 2)

    cells = max(rows, key=fit)
    above = rows[: rows.index(cells)]
    _check_header(path, required, cells)
    # pandas names columns 0, 1, 2 and so on.
    if not wanted and cells[0] != "0" and all(re.fullmatch(r"[-\d.,]+", cell) for cell in cells):
        raise ValueError(f"{path}, row {len(above) + 1}: expected a header, found only numbers")
    for row, other in enumerate(above, 1):
        if len(other) == len(cells) and sum(bool(cell.strip()) for cell in other) > 1:
            raise ValueError(
                f"{path}, row {row}: {separator.join(other)[:60]!r} is above the header but could "
                "be data; remove it, or move the header to the top"
            )
    if len(cells) == 1:  # What the sniffer found is part of an id.
        separator = "\t" if ".tsv" in path.name.lower() else ","
    return separator, cells, len(above) + 1, (0, *ends)[len(above)] + 1


def _blank(column: pa.ChunkedArray) -> np.ndarray:
    if not pa.types.is_string(column.type):
        return column.is_null().to_numpy()
    blank = pc.or_(pc.equal(column, ""), pc.utf8_is_space(column))
    return blank.fill_null(True).to_numpy()


def _encoding_error(path: Path) -> ValueError:
    with io.TextIOWrapper(streams.open_bytes(path), "utf-8", "replace") as file:
        row = next((row for row, line in enumerate(file, 1) if "\ufffd" in line), 1)
    return ValueError(f"{path}, row {row}: the text is not UTF-8; save the file as 'CSV UTF-8'")
