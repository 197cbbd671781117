"""The hop partition as one breadth-first search per target."""

from typing import Any

import torch
from torch import Tensor

from hopgt import sets
from hopgt.adjacency import as_edge_index
from hopgt.hops import Hops
from hopgt.reference.random import draw_seed, random_bits


def hop_partition(
    edge_index: Any,
    num_hops: int,
    *,
    num_nodes: int | None = None,
    targets: Tensor | None = None,
    node_type: Tensor | None = None,
    edge_type: Tensor | None = None,
    max_per_hop: int | None = None,
    generator: torch.Generator | None = None,
) -> Hops:
    """See `hopgt.hop_partition`."""
    edge_index, stated_nodes = as_edge_index(edge_index)
    source, destination = edge_index.long()
    device = source.device
    if num_nodes is None:
        num_nodes = stated_nodes if node_type is None else len(node_type)
    if num_nodes is None:
        mentioned = [source, destination] if targets is None else [source, destination, targets]
        num_nodes = int(torch.cat([*mentioned, source.new_tensor([-1])]).max()) + 1
    if targets is None:
        targets = torch.arange(num_nodes, device=device)
    seed = None if max_per_hop is None else draw_seed(device, generator)
    stored, relations = search_each(
        edge_index, edge_type, targets, num_nodes, num_hops, max_per_hop, seed
    )
    node_type = None if node_type is None else node_type.long().clone()
    return Hops._of(stored, targets.long().clone(), num_nodes, node_type, relations)


def search_each(
    edge_index: Tensor,
    edge_type: Tensor | None,
    targets: Tensor,
    num_nodes: int,
    num_hops: int,
    max_per_hop: int | None,
    seed: Tensor | None,
) -> tuple[sets.Sets, Tensor | None]:
    """The sets, and the relation of each member of hop 1."""
    source, destination = edge_index.long()
    counts = source.new_zeros(len(targets), num_hops + 1)
    members, relations = [source[:0]], [source[:0]]
    for row, target in enumerate(targets):
        distance = source.new_full((num_nodes,), -1)
        distance[target] = 0
        for hop in range(num_hops + 1):
            found = (distance == hop).nonzero().flatten()
            if seed is not None:
                order = random_bits(seed, source.new_tensor(row), found).argsort()
                found = found[order[:max_per_hop]].sort().values
            counts[row, hop] = len(found)
            members.append(found)
            if hop == 1 and edge_type is not None:
                into = destination == target
                smallest = source.new_zeros(num_nodes).scatter_reduce(
                    0, source[into], edge_type[into].long(), "amin", include_self=False
                )
                relations.append(smallest[found])
            distance[source[(distance[destination] == hop) & (distance[source] < 0)]] = hop + 1

    stored = sets.pack(counts, torch.cat(members), num_nodes)
    return stored, None if edge_type is None else torch.cat(relations)
