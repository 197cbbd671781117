"""The four terms that KA-GMN adds to the task's loss (section 3.11), each as a mean.

The selected graph is a constant in them: otherwise dropping pairs would lower the loss.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hopgt.checks import accumulation_dtype
from hopgt.nn.selection import Neighborhood
from hopgt.ops.sets.segments import segment_sum

BLOCK_ROWS = 32


def knn_loss(h: Tensor, neighborhood: Neighborhood) -> Tensor:
    """The mean of (h_i − h_j)² over kept pairs and channels. As A is symmetric, it is 2 hᵀ L h."""
    pairs, kept = neighborhood.pairs, neighborhood.kept.detach()
    degree, fixed = segment_sum(kept, pairs.target, len(h)), h.detach()
    pull = (degree[:, None] * fixed).sub_(pairs.nodes.times(fixed, kept))
    half = (h * pull).sum() * 2 / (kept.sum().clamp(min=1) * h.size(1))
    return 2 * half - half.detach()  # Both factors h have the same gradient.


def structure_loss(
    h: Tensor, neighborhood: Neighborhood, batch: Tensor | None, num_rows: int
) -> Tensor:
    """The mean over rows i of ‖Ã_i − softmax(h_i Hᵀ / √width)‖², within i's graph.

    Of more than `num_rows` rows it takes a random sample. One block of them is held at a time.
    """
    rows = torch.randperm(len(h), device=h.device)[:num_rows]
    pairs, adjacency = neighborhood.pairs, neighborhood.adjacency.detach()

    def block(h: Tensor, rows: Tensor) -> Tensor:
        score = (h.index_select(0, rows) * h.size(1) ** -0.5 @ h.T).to(h.dtype)
        if batch is not None:
            score = score.masked_fill(batch[rows, None] != batch, -torch.inf)
        # The pairs of all other rows go to a spare one, so no size depends on the sample.
        place = rows.new_full([len(h)], len(rows)).index_copy_(
            0, rows, torch.arange(len(rows), device=h.device)
        )
        wanted = score.new_zeros(len(rows) + 1, len(h))
        wanted.view(-1).scatter_(
            0, place[pairs.target].mul_(len(h)).add_(pairs.source), adjacency.to(score.dtype)
        )
        wanted = wanted[:-1]
        return torch.nn.functional.mse_loss(score.softmax(1), wanted, reduction="sum")

    *others, last = rows.split(BLOCK_ROWS)
    recomputed = (checkpoint(block, h, part, use_reentrant=False) for part in others)
    return sum(recomputed, block(h, last)) / max(len(rows), 1)


def type_loss(h: Tensor, node_type: Tensor, num_types: int) -> Tensor:
    """The mean of (h_v − the centre of v's type)², over nodes and channels."""
    sizes = segment_sum(torch.ones_like(node_type), node_type, num_types).clamp(min=1)
    # The deviations sum to zero, so no gradient passes through the centres.
    centres = segment_sum(h.detach(), node_type, num_types) / sizes[:, None]
    squares = torch.nn.functional.mse_loss(h, centres.index_select(0, node_type), reduction="sum")
    return squares / max(h.numel(), 1)


def weight_loss(parameters: Iterable[Tensor]) -> Tensor:
    """The mean of θ²."""
    flat = torch.cat([parameter.flatten() for parameter in parameters])
    return flat.to(accumulation_dtype(flat.dtype)).square().mean()
