"""The labels and the split of a node table."""

import re
import unicodedata
import warnings
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from hopgt.data import cells
from hopgt.data.fields import SPLITS, is_labelled
from hopgt.data.files import Table, is_list
from hopgt.data.numbers import DecimalMarks, are_whole, parse_numbers

LABEL_SEPARATOR = "|"
INTEGER = re.compile(r"(-?[0-9]+)(\.0*)?")  # pandas writes 1 as 1.0 in a column with gaps.
MANY_NUMBERS = 20  # Past these distinct labels, a word among numbers is hardly meant as a class.
SPLIT_WORDS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2}
_TRUTHS = {"true": 1, "t": 1, "yes": 1, "1": 1, "1.0": 1}
_TRUTHS |= dict.fromkeys(["false", "f", "no", "0", "0.0", ""], 0)


def read_labels(table: Table, name: str) -> tuple[Tensor, list[str] | None] | None:
    """`y` and the classes, or None without any label.

    `y` is int64 [rows] for classes, float32 [rows, classes] for lists of them, and float64 [rows]
    for numbers with fractions, which have no classes.
    """
    column = table.columns[name]
    if is_list(column.type):
        found = _read_label_sets(table, column.combine_chunks(), np.asarray(column.is_valid()))
        return found if found[1] else None
    text = cells.names(table, name)
    original, text = text, pc.if_else(cells.is_missing(text), "", text)
    labelled = np.asarray(pc.not_equal(text, ""))
    if not labelled.any():
        return None
    distinct = text.filter(pa.array(labelled)).unique()
    values, plain = parse_numbers(distinct)
    # Beside commas between cells, "1,2" is two labels.
    is_number = np.isfinite(values) & ~(
        (table.separator in (",", None)) & cells.matches(plain, ",")
    )
    if is_number.mean() >= 0.9 and not are_whole(values[is_number]):
        row = cells.positions(text, distinct)
        cause = "is not a finite number like the others; correct it, or empty it"
        table.refuse(labelled & ~is_number[row], lambda i: f"the label {text[i].as_py()!r} {cause}")
        marks = DecimalMarks(table)
        marks.see_both(name, plain.take(pa.array(row, mask=~labelled)))
        marks.check()
        return torch.from_numpy(np.where(labelled, values[row], np.nan)), None
    if is_number.sum() > MANY_NUMBERS and 0.9 <= is_number.mean() < 1:
        row = pc.index(text, distinct[int(is_number.argmin())]).as_py()
        cause = f"the label {text[row].as_py()!r} is no number, so all labels are read as classes"
        warnings.warn(str(table.error(row, cause)), stacklevel=2)
    if not is_number.all() and (index := cells.first(pc.not_equal(original, text))) is not None:
        cause = (
            f"the label {original[index].as_py()!r} is read as no label; rename it if it is a class"
        )
        warnings.warn(str(table.error(index, cause)), stacklevel=2)
    if _has_label_sets(table, text, labelled):
        return _read_label_sets(table, pc.split_pattern(text, LABEL_SEPARATOR), labelled)
    classes = _classes(table, text, np.arange(len(table)))
    return torch.from_numpy(cells.positions(text, pa.array(classes, pa.string()))), classes


def _has_label_sets(table: Table, text: pa.Array, labelled: np.ndarray) -> bool:
    """A rare bar may be part of a class's name, unless its parts are classes too."""
    has_bar = np.asarray(pc.match_substring(text, LABEL_SEPARATOR))
    if not has_bar.any() or has_bar.sum() > 0.02 * labelled.sum():
        return bool(has_bar.any())
    parts = pc.list_flatten(pc.split_pattern(text.filter(pa.array(has_bar)), LABEL_SEPARATOR))
    are_classes = bool(pc.any(pc.is_in(pc.utf8_trim_whitespace(parts), text)).as_py())
    index = int(has_bar.argmax())
    reading = "several labels, which makes the task multi-label" if are_classes else "one class"
    cause = f"the label {text[index].as_py()!r} is read as {reading}"
    warnings.warn(str(table.error(index, cause)), stacklevel=2)
    return are_classes


def split_columns(table: Table) -> dict[str, int | None]:
    """`split`, and masks such as PyG's `train_mask` with the part that each marks."""
    columns: dict[str, int | None] = {"split": None} if "split" in table.columns else {}
    for name in (name for name in table.columns if "mask" in name.lower()):
        word, masks = re.subn(r"^masks?|masks?$", "", re.sub(r"[\W\d_]", "", name.lower()))
        if masks and word in SPLIT_WORDS:
            columns[name] = SPLIT_WORDS[word]
    return columns


def read_split(table: Table, columns: Mapping[str, int | None], y: Tensor | None) -> Tensor | None:
    """0, 1 or 2 for train, val or test, and -1 for a row in none. None if all are in none."""
    split = torch.full([len(table)], -1)
    for name, part in columns.items():
        stated = _stated_parts(table, name, part)
        for index in ((split >= 0) & (stated >= 0) & (split != stated)).nonzero()[:1, 0].tolist():
            parts = SPLITS[stated[index]], SPLITS[split[index]]
            cause = "{} puts the node in {}, and an earlier column in {}; keep one split"
            raise table.error(index, cause.format(name, *parts))
        split = split.maximum(stated)
    if y is None or (split < 0).all():
        return None
    if len(unused := (is_labelled(y) & (split < 0)).nonzero()):
        cause = f"the label is not used, as the split is empty ({len(unused)} such rows)"
        warnings.warn(str(table.error(int(unused[0]), cause)), stacklevel=2)
    return split


def _stated_parts(table: Table, name: str, part: int | None) -> Tensor:
    words, expected = {**SPLIT_WORDS, "": -1}, "train, val or test"
    if part is not None:
        words, expected = {w: part if true else -1 for w, true in _TRUTHS.items()}, "true or false"
    text = cells.names(table, name)
    word = cells.positions(pc.ascii_lower(text), pa.array(list(words)))
    word = np.where(cells.is_gap(text), [*words].index(""), word)
    table.refuse(word < 0, lambda i: f"the {name} is {text[i].as_py()!r}, not {expected}")
    return torch.tensor(list(words.values()))[word]


def _read_label_sets(
    table: Table, lists: pa.Array, labelled: np.ndarray
) -> tuple[Tensor, list[str]]:
    text = cells.as_text(table, "label", pc.list_flatten(lists))
    owner = np.repeat(np.arange(len(table)), np.asarray(pc.list_value_length(lists).fill_null(0)))
    classes = _classes(table, text, owner)
    code = cells.positions(text, pa.array(classes, pa.string()))
    y = np.zeros((len(table), len(classes)), np.float32)
    np.add.at(y, (owner[code >= 0], code[code >= 0]), 1)
    for index, repeated in np.argwhere(y > 1)[:1]:
        cause = f"the label {classes[repeated]!r} is repeated; list class names, not 0/1 flags"
        raise table.error(index, cause)
    y[~labelled] = np.nan
    return torch.from_numpy(y), classes


def _classes(table: Table, text: pa.Array, owner: np.ndarray) -> list[str]:
    """The distinct labels: integers by value, then the rest. `owner` is the row of each text."""
    distinct = dict.fromkeys(label for label in text.unique().to_pylist() if label)

    def error(label: str, cause: str) -> ValueError:
        return table.error(owner[pc.index(text, label).as_py()], f"the label {label!r} {cause}")

    spellings: dict[str, str] = {}
    for label in distinct:
        plain = re.sub(r"\.0*$", "", unicodedata.normalize("NFKC", label).casefold())
        if (other := spellings.setdefault(plain, label)) != label:
            raise error(label, f"may be a spelling of {other!r}; make them equal or distinct")
        parts = [part.strip() for part in re.split("[,;]", label)]
        if re.fullmatch(r"\[.*,.*\]", label) or (len(parts) > 1 and set(parts) <= distinct.keys()):
            raise error(label, f"may be several labels; separate labels with {LABEL_SEPARATOR}")
        if plain == "-1" and not any(
            re.fullmatch(r"-[0-9]+(\.0*)?", x) for x in distinct.keys() - {label}
        ):
            cause = "is read as a class; leave the cell empty where a node has no label"
            warnings.warn(str(error(label, cause)), stacklevel=2)
    numbers = {label for label in distinct if INTEGER.fullmatch(label)}
    return sorted(numbers, key=lambda label: (float(label), label)) + sorted(
        distinct.keys() - numbers
    )
