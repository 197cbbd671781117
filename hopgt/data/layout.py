"""Which files make a graph, and what their columns are for: by their names, or by a graph.toml."""

import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_origin

from hopgt.data.dates import is_form
from hopgt.data.files import SUFFIXES, parts_of, table_name
from hopgt.data.problems import Problems

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

DESCRIPTION = "graph.toml"
Relation = tuple[str, str, str]


@dataclass
class TableLayout:
    """The fields are the keys of graph.toml."""

    file: Path
    ignore: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    numeric: list[str] = field(default_factory=list)
    dates: dict[str, str] = field(default_factory=dict)
    unknown_ids: str = "error"

    def required(self) -> list[str]:
        return [*self.ignore, *self.typed()]

    def typed(self) -> list[str]:
        return [*self.categorical, *self.numeric, *self.dates]


@dataclass
class NodeLayout(TableLayout):
    id: str = ""  # Without one, the ids are the row numbers.
    label: str = ""
    links: dict[str, str] = field(default_factory=dict)

    def required(self) -> list[str]:
        return [*filter(None, (self.id, self.label)), *self.links, *super().required()]


@dataclass
class EdgeLayout(TableLayout):
    src: str = "src"
    dst: str = "dst"

    def required(self) -> list[str]:
        return [self.src, self.dst, *super().required()]


class Layout(NamedTuple):
    nodes: dict[str, NodeLayout]
    edges: dict[Relation, EdgeLayout]
    is_described: bool


def read_layout(folder: Path, problems: Problems) -> Layout:
    is_described = (folder / DESCRIPTION).is_file()
    nodes, named = (_described if is_described else _by_names)(folder, problems)
    edges = {}
    for name, entry in named.items():
        where = f"{folder / DESCRIPTION}, edges.{name}" if is_described else entry.file
        parts = name.split("__")
        if len(parts) == 3 and all(parts):
            edges[parts[0], parts[1], parts[2]] = entry
        else:
            problems.add(ValueError(f"{where}: expected a name like SOURCE__RELATION__DESTINATION"))
    return Layout(dict(sorted(nodes.items())), edges, is_described)


def input_files(folder: Path) -> list[Path]:
    """The files and folders that reading `folder` may open."""
    if not (folder / DESCRIPTION).is_file():
        return [
            folder / "nodes",
            folder / "edges",
            *folder.glob("nodes/*"),
            *folder.glob("edges/*"),
        ]
    nodes, edges, _ = read_layout(folder, Problems())
    return [folder / DESCRIPTION, *(entry.file for entry in (*nodes.values(), *edges.values()))]


def _by_names(folder: Path, problems: Problems) -> tuple[Any, Any]:
    nodes, edges = (_files(folder / part, problems) for part in ("nodes", "edges"))
    if not nodes and not problems.found:
        raise FileNotFoundError(f"{folder / 'nodes'}: has no table")
    return (
        {name: NodeLayout(file, id="id") for name, file in nodes.items()},
        {name: EdgeLayout(file) for name, file in edges.items()},
    )


def _files(folder: Path, problems: Problems) -> dict[str, Path]:
    """The tables of a folder by name."""
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder}: no such folder; a graph has nodes/ and edges/, or a {DESCRIPTION}"
        )
    files: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        if file.name.startswith((".", "~$")) or file.name in ("Thumbs.db", "desktop.ini"):
            continue  # Left by file managers and open spreadsheets.
        with problems.noted():
            if (name := table_name(file)) is None:
                raise ValueError(
                    f"{file}: expected a {', '.join(SUFFIXES)} file; convert or move it"
                )
            if (other := files.setdefault(unicodedata.normalize("NFC", name), file)) != file:
                raise ValueError(f"{file}: {other.name} has the same name; keep one of them")
    return files


def _described(folder: Path, problems: Problems) -> tuple[Any, Any]:
    path = folder / DESCRIPTION
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path}: cannot be read: {error}") from None
    kinds: dict[str, Any] = {"nodes": NodeLayout, "edges": EdgeLayout}
    found: dict[str, Any] = {part: {} for part in kinds}
    for part, entries in content.items():
        if part not in kinds or not isinstance(entries, dict):
            problems.add(
                ValueError(f"{path}: expected [nodes.NAME] and [edges.NAME], found {part!r}")
            )
            continue
        for name, keys in entries.items():
            with problems.noted():
                entry = _entry(kinds[part], keys, folder, f"{path}, {part}.{name}")
                found[part][unicodedata.normalize("NFC", name)] = entry
    if not any(found.values()) and not problems.found:
        raise ValueError(f"{path}: names no table")
    problems.check()  # Without a table, every link to it would be reported too.
    return found["nodes"], found["edges"]


def _entry(kind: Any, keys: Any, folder: Path, where: str) -> Any:
    keys = keys if isinstance(keys, dict) else {}
    fields = kind.__dataclass_fields__
    faults = [] if "file" in keys else [f'{where}: expected a table with `file = "..."`']
    for key, value in keys.items():
        if key not in fields:
            faults.append(f"{where}: unknown key {key!r}; the keys are {', '.join(fields)}")
            continue
        shape = get_origin(fields[key].type) or str
        texts = value.values() if isinstance(value, dict) else value
        if not isinstance(value, shape) or not all(isinstance(text, str) for text in texts):
            example = {str: '"a"', list: '["a", "b"]', dict: '{ a = "b" }'}[shape]
            faults.append(f"{where}: expected {key} like {example}, found {value!r}")
    if keys.get("unknown_ids", "error") not in ("error", "add", "drop"):
        faults.append(f'{where}: expected unknown_ids to be "add", "drop" or "error"')
    if faults:
        raise ValueError("\n".join(faults))
    entry = kind(**{**keys, "file": folder / keys["file"]})
    if faults := [f"{where}: {cause}" for cause in _faults_of(entry, folder)]:
        raise ValueError("\n".join(faults))
    return entry


def _faults_of(entry: TableLayout, folder: Path) -> Iterator[str]:
    def is_inside(file: Path) -> bool:
        return file.resolve().is_relative_to(folder.resolve())

    if not is_inside(entry.file) or not all(map(is_inside, parts_of(entry.file))):
        yield f"{str(entry.file)!r} leads outside the folder; copy it there"
    elif not (entry.file.is_file() or entry.file.is_dir()):
        yield f"there is no file {str(entry.file)!r}"
    for column, form in entry.dates.items():
        if not is_form(form):
            yield f'expected the form of {column!r} like "%d/%m/%Y", found {form!r}'
    for column, uses in Counter([*entry.ignore, *entry.typed()]).items():
        if uses > 1:
            yield f"{column!r} is named twice among ignore, categorical, numeric and dates"
