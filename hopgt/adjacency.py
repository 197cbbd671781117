"""Turns each accepted form of a graph into a plain `edge_index`."""

import sys
from typing import Any

import torch
from torch import Tensor

from hopgt.edges import Edges


def as_edge_index(graph: Any) -> tuple[Any, int | None]:
    """Returns `edge_index`, in the order of storage, and the node count if `graph` states one.

    Sparse matrices follow PyG's `adj_t`: a row is a destination. Other input passes through.
    """
    if type(graph) is Tensor and graph.layout is torch.strided:
        return graph, None
    if isinstance(graph, Edges):
        return graph.edge_index, max(graph.size) if graph._is_size_stated else None
    if _is_instance(graph, "torch_sparse", "SparseTensor"):
        row, column, _ = graph.coo()
        return torch.stack([column, row]), max(graph.sparse_sizes())
    if _is_instance(graph, "torch_geometric", "EdgeIndex"):
        sizes = graph.sparse_size()
        return graph.as_tensor(), None if None in sizes else max(sizes)
    if is_sparse_matrix(graph):
        if graph.sparse_dim() != 2:
            raise ValueError(f"expected a sparse matrix, got shape {list(graph.shape)}")
        if graph.layout in (torch.sparse_bsr, torch.sparse_bsc):
            # The zeros that pad its blocks would count as edges.
            raise TypeError(f"expected a COO, CSR or CSC matrix, got {graph.layout}")
        # Coalescing would reorder the entries under their `edge_type`.
        return graph.to_sparse_coo()._indices().flip(0), max(graph.shape[:2])
    return graph, None


def stated_size(graph: Any) -> tuple[int, int] | None:
    """(sources, destinations), if this form of a graph states them."""
    if isinstance(graph, Edges):
        return graph.size if graph._is_size_stated else None
    if _is_instance(graph, "torch_geometric", "EdgeIndex"):
        return None if None in graph.sparse_size() else graph.sparse_size()
    return (graph.size(1), graph.size(0)) if is_sparse_matrix(graph) else None


def cached_csc(graph: Any, targets: int) -> tuple[Tensor, Tensor | None] | None:
    """The offsets and the order of a sorted PyG `EdgeIndex` by destination, which PyG caches."""
    # Without a size, PyG would guess one and store it in the user's object.
    if not (_is_instance(graph, "torch_geometric", "EdgeIndex") and graph.is_sorted):
        return None
    if (size := stated_size(graph)) is None or size[1] != targets:
        return None
    (bounds, _), order = graph.get_csc()
    return bounds, order


def is_sparse_matrix(graph: Any) -> bool:
    if isinstance(graph, Tensor):
        return graph.layout != torch.strided
    return _is_instance(graph, "torch_sparse", "SparseTensor")


def _is_instance(value: object, module: str, name: str) -> bool:
    # An instance implies that its package is loaded, so hopgt need not import it.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
