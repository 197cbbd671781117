"""A small graph's partition in one native call. The general way's checks alone take as long.

This raises nothing. It declines, and the general way then says what is wrong.
"""

from typing import Any

import torch

from hopgt import _native, sets
from hopgt.hops import Hops
from hopgt.ops.backend import is_plain, searches_in_cpp


def shortcut(edge_index: Any, num_hops: Any, num_nodes: Any, targets: Any) -> Hops | None:
    """Takes contiguous int64 indices."""
    if not (
        is_plain(edge_index, torch.int64, 2)
        and edge_index.shape[0] == 2
        and searches_in_cpp()
        and _is_count(num_hops)
        and (num_nodes is None or _is_count(num_nodes))
        and (targets is None or is_plain(targets, torch.int64, 1))
    ):
        return None
    num_nodes = -1 if num_nodes is None else num_nodes
    found = _native.cpu.partition_small_graph(edge_index, num_hops, num_nodes, targets)
    if found is None:
        return None
    targets, *stored = map(torch.from_numpy, found[0])
    return Hops._of(sets.Sets(*stored), targets, found[1], None, None)


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value <= sets.MAX_NODES
