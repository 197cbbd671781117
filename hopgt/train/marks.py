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
    if store.get("x") is not None:
        values = store.x.detach().cpu().index_select(0, rows).to_dense().float().nan_to_num()
    else:
        values = graph.in_edges.counts[nodes[rows.to(nodes.device)]].cpu()
    return [zlib.crc32(row.tobytes()) for row in values.numpy()]


def is_numbered(store: Any) -> bool:
    return store.get("numbered", "ids" not in store and "n_id" not in store)


def agree(saved: list[int], found: list[int]) -> bool:
    """Some rows may have been updated."""
    return sum(a == b for a, b in zip(saved, found, strict=False)) >= 0.75 * len(found)
