"""The labels and the split of a node table."""

import re
import unicodedata
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from hopgt.data import cells
from hopgt.data.fields import SPLITS, is_labelled
from hopgt.data.files import Table, is_list

LABEL_SEPARATOR = "|"
PLACEHOLDERS = ("na", "n/a", "nan", "null", "-1", "?")
SPLIT_WORDS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2}
_TRUTHS = {"true": 1, "t": 1, "yes": 1, "1": 1, "1.0": 1}
_TRUTHS |= dict.fromkeys(["false", "f", "no", "0", "0.0", ""], 0)


def read_labels(table: Table) -> tuple[Tensor, list[str]]:
    """`y` and the classes. `y` is [rows], or [rows, classes] if any row has a list of labels."""
    column = table.columns["label"]
    if is_list(column.type):
        return _read_label_sets(table, column.combine_chunks(), np.asarray(column.is_valid()))
    text = cells.names(table, "label")
    labelled = np.asarray(pc.not_equal(text, ""))
    if pc.any(pc.match_substring(text, LABEL_SEPARATOR)).as_py():
        return _read_label_sets(table, pc.split_pattern(text, LABEL_SEPARATOR), labelled)
    classes = _classes(table, text, np.arange(len(table)))
    return torch.from_numpy(cells.positions(text, pa.array(classes, pa.string()))), classes


def split_columns(table: Table) -> dict[str, int | None]:
    """`split`, and masks such as PyG's `train_mask` with the part that each marks."""
    columns: dict[str, int | None] = {"split": None} if "split" in table.columns else {}
    for name in table.columns:
        word, masks = re.subn(r"^masks?|masks?$", "", re.sub(r"[\W\d_]", "", name.lower()))
        if masks and word in SPLIT_WORDS:
            columns[name] = SPLIT_WORDS[word]
    return columns


def read_split(table: Table, y: Tensor) -> Tensor | None:
    """0, 1 or 2 for train, val or test, and -1 for a row in none. None if all are in none."""
    split = torch.full([len(table)], -1)
    for name, part in split_columns(table).items():
        stated = _stated_parts(table, name, part)
        for index in ((split >= 0) & (stated >= 0) & (split != stated)).nonzero()[:1, 0].tolist():
            parts = SPLITS[stated[index]], SPLITS[split[index]]
            cause = "{} puts the node in {}, and an earlier column in {}; keep one split"
            raise table.error(index, cause.format(name, *parts))
        split = split.maximum(stated)
    if (split < 0).all():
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
    for index in np.flatnonzero(word < 0)[:1]:
        raise table.error(index, f"the {name} is {text[index].as_py()!r}, not {expected}")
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
        if plain in PLACEHOLDERS:
            cause = "is read as a class; leave the cell empty where a node has no label"
            warnings.warn(str(error(label, cause)), stacklevel=2)
    numbers = {label for label in distinct if re.fullmatch(r"-?[0-9]+(\.0*)?", label)}
    return sorted(numbers, key=lambda label: (float(label), label)) + sorted(
        distinct.keys() - numbers
    )
