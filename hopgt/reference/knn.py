"""K nearest neighbours, by sorting every distance."""

import numpy as np
import torch
from torch import Tensor

Edges = Tensor | tuple[Tensor, Tensor]
"""`[2, E]` int64, or that and the `[E]` distances."""

_PAIRS_AT_ONCE = 2**20


def knn(
    x: Tensor,
    y: Tensor,
    k: int | Tensor,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    return_distance: bool = False,
) -> Edges:
    """See `hopgt.knn`."""
    edges, distances = search(x, y, k, batch_x, batch_y, cosine, skip_self=False)
    return (edges, distances) if return_distance else edges


def knn_graph(
    x: Tensor,
    k: int | Tensor,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    return_distance: bool = False,
) -> Edges:
    """See `hopgt.knn_graph`."""
    edges, distances = search(x, x, k, batch, batch, cosine, skip_self=not loop)
    edges = edges.flip(0) if flow == "source_to_target" else edges
    return (edges, distances) if return_distance else edges


def search(
    x: Tensor,
    y: Tensor,
    k: int | Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    cosine: bool,
    skip_self: bool,
    r: float | None = None,
) -> tuple[Tensor, Tensor]:
    """(query, point) edges and their distances. It runs on the CPU, which always has float64."""
    device = x.device
    dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
    x, y = (rows.detach().cpu().to_dense().double() for rows in (x, y))
    x, y = (rows if rows.dim() == 2 else rows[:, None] for rows in (x, y))
    batch_x = x.new_zeros(len(x), dtype=torch.int64) if batch_x is None else batch_x.cpu()
    batch_y = y.new_zeros(len(y), dtype=torch.int64) if batch_y is None else batch_y.cpu()
    k = torch.as_tensor(k, device="cpu").expand(len(y))

    all_edges, all_distances = [x.new_empty(2, 0, dtype=torch.int64)], [x.new_empty(0)]
    for graph in batch_y.unique():
        points = (batch_x == int(graph)).nonzero()[:, 0]
        rows = max(1, _PAIRS_AT_ONCE // max(1, len(points)))
        for queries in (batch_y == graph).nonzero()[:, 0].split(rows):
            measure = cosine_distances if cosine else squared_distances
            distances, order = measure(x[points], y[queries]).sort(dim=1, stable=True)
            neighbors, centres = points[order], queries[:, None].expand_as(order)
            allowed = (neighbors != centres) | (not skip_self)
            if r is not None:
                allowed &= distances < float(r) * float(r)
            kept = allowed & (allowed.cumsum(dim=1) <= k[queries, None])
            all_edges.append(torch.stack([centres[kept], neighbors[kept]]))
            all_distances.append(distances[kept])
    edges, distances = torch.cat(all_edges, dim=1), torch.cat(all_distances)
    order = edges[0].argsort(stable=True)
    distances = distances if cosine else _sqrt(distances)
    return edges[:, order].to(device), distances[order].to(dtype).to(device)


def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """Σ(x − y)² as `[M, N]`, one rounded operation at a time, in feature order."""
    sums = x.new_zeros(len(y), len(x))
    for of_x, of_y in zip(x.T.contiguous(), y.T, strict=True):
        gaps = of_x - of_y[:, None]
        sums += gaps.mul_(gaps)
    return sums


def cosine_distances(x: Tensor, y: Tensor) -> Tensor:
    """1 − x·y / (‖x‖‖y‖) as `[M, N]`, summed likewise. It is 1 for a zero vector."""
    x, y = rescale_rows(x), rescale_rows(y)
    dots = x.new_zeros(len(y), len(x))
    for of_x, of_y in zip(x.T.contiguous(), y.T, strict=True):
        dots += of_x * of_y[:, None]
    origin = x.new_zeros(1, x.shape[1])
    norms = _sqrt(squared_distances(x, origin)) * _sqrt(squared_distances(origin, y))
    return torch.where(norms == 0, 1.0, 1 - dots / norms)


def rescale_rows(rows: Tensor) -> Tensor:
    """Brings each float64 row near 1, so that its norm can neither overflow nor vanish."""
    if rows.numel() == 0:
        return rows
    return rows * inverse_power_of_two(rows.abs().amax(dim=1, keepdim=True))


def inverse_power_of_two(sizes: Tensor) -> Tensor:
    """About 1 / `sizes`, in float64. Multiplying by it changes no rounding in a cosine."""
    exponents = (sizes.view(torch.int64) >> 52).clamp(max=2045)
    return ((2046 - exponents) << 52).view(torch.float64)


def _sqrt(values: Tensor) -> Tensor:
    # torch's, from MKL, is one unit off for about 1 % of float64 values.
    return torch.from_numpy(np.sqrt(values.numpy()))
