"""Farthest point sampling, by measuring every point for each pick."""

import torch
from torch import Tensor

from hopgt.reference.knn import squared_distances
from hopgt.reference.random import draw_seed, random_bits


def fps(
    x: Tensor,
    batch: Tensor | None = None,
    ratio: float = 0.5,
    random_start: bool = True,
    batch_size: int | None = None,
) -> Tensor:
    """See `hopgt.fps`."""
    return sample(x, batch, ratio, draw_start(x.device, random_start))


def draw_start(device: torch.device, random_start: bool) -> Tensor | None:
    return draw_seed(device) if random_start else None


def sample_sizes(sizes: Tensor, ratio: float) -> Tensor:
    """In float32, as in PyG: 0.07 of 100 points is then 7, where float64 would give 8."""
    return (sizes.float() * ratio).ceil().long().clamp(min=1).minimum(sizes)


def first_places(sizes: Tensor, seed: Tensor | None) -> Tensor:
    """Where in its graph each sample starts."""
    if seed is None:
        return torch.zeros_like(sizes)
    return (
        random_bits(seed, sizes.new_zeros(()), torch.arange(len(sizes), device=sizes.device))
        * sizes
        >> 32
    )


def sample(x: Tensor, batch: Tensor | None, ratio: float, seed: Tensor | None) -> Tensor:
    """It runs on the CPU, which always has float64."""
    device, x = x.device, x.detach().cpu().to_dense().double()
    x = x[:, None] if x.dim() == 1 else x.flatten(1)
    batch = x.new_zeros(len(x), dtype=torch.int64) if batch is None else batch.cpu()
    graphs, sizes = batch.unique(return_counts=True)
    firsts = first_places(sizes, None if seed is None else seed.cpu())
    picked = []
    for graph, count, place in zip(graphs, sample_sizes(sizes, ratio), firsts, strict=True):
        rows = (batch == graph).nonzero()[:, 0]
        points, distances = x[rows], x.new_full([len(rows)], torch.inf)
        for _ in range(count):
            picked.append(int(rows[place]))
            distances = distances.minimum(squared_distances(points, points[place, None])[0])
            distances[place] = -1
            place = distances.argmax()  # The first of equal ones.
    return torch.tensor(picked, dtype=torch.int64, device=device)
