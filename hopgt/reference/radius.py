"""The points within a distance, by sorting every distance."""

from torch import Tensor

from hopgt.reference.knn import search


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """See `hopgt.radius`."""
    return search(x, y, max_num_neighbors, batch_x, batch_y, False, False, r)[0]


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """See `hopgt.radius_graph`."""
    edges = search(x, x, max_num_neighbors, batch, batch, False, not loop, r)[0]
    return edges.flip(0) if flow == "source_to_target" else edges
