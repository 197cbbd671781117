"""Tells whether a graph whose ids are mere row numbers has the nodes that a run was trained on."""

import zlib
from typing import Any

import torch
from torch import Tensor

from hopgt.models import Graph

MARKED_ROWS = 256


def marks_of(store: Any, graph: Graph, nodes: Tensor, count: int) -> list[int]:
    """A hash of some of the first `count` rows: of their features, or else of their degree."""
    rows = torch.arange(0, count, -(-count // MARKED_ROWS))
    rows = rows[rows < len(nodes)]
    contents: list[list[Any]] = [[] for _ in rows]
    if store.get("x") is not None:
        values = store.x.detach().cpu().index_select(0, rows).to_dense().float().nan_to_num()
        if names := store.get("feature_names"):
            values = values[:, sorted(range(len(names)), key=names.__getitem__)]
        contents = values.tolist()
    categories = store.get("categories", {})
    for _, place, words in sorted((name, i, categories[name]) for i, name in enumerate(categories)):
        for content, code in zip(contents, store.codes[rows, place].tolist(), strict=True):
            content.append(words[code] if code >= 0 else "")
    if not any(contents):
        contents = graph.in_edges.counts[nodes[rows.to(nodes.device)]].tolist()
    return [zlib.crc32(ascii(content).encode()) for content in contents]


def is_numbered(store: Any) -> bool:
    return store.get("numbered", "ids" not in store and "n_id" not in store)


def agree(saved: list[int], found: list[int]) -> bool:
    """Some rows may have been updated."""
    return sum(a == b for a, b in zip(saved, found, strict=False)) >= 0.75 * len(found)
