"""GATv2's score, att · leaky_relu(q + key). With one channel and att = 1 it is GAT's.

Tiles use leaky_relu(x) = (1 + slope) / 2 · x + (1 − slope) / 2 · |x|. The first term is linear, so
tile_scores.py precomputes it for each node. The second costs an add and an FMA per channel.
"""

import triton
import triton.language as tl

from hopgt.kernels.sets.common import Score
from hopgt.kernels.sets.tile_scores import GROUP, TILE


@triton.jit
def _term(q: tl.tensor, key: tl.tensor, att: tl.tensor, slope: tl.tensor) -> tl.tensor:
    x = q + key
    return att * tl.where(x > 0, x, x * slope)


@triton.jit
def _gradients(
    q: tl.tensor, key: tl.tensor, att: tl.tensor, slope: tl.tensor, dscore: tl.tensor
) -> "tuple[tl.tensor, ...]":
    x = q + key
    gated = tl.where(x > 0, dscore, dscore * slope)
    return gated * att, gated * att, gated * x


@triton.jit
def _outer_sum(own: tl.tensor, other: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return tl.load(own + channel * TILE)[:, None] + tl.load(other + channel * TILE)[None, :]


@triton.jit
def _tile(
    scores: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    att: tl.tensor,
    slope: tl.tensor,
    tile: tl.constexpr,
) -> tl.tensor:
    WIDTH: tl.constexpr = tile.width
    for first in range(0, WIDTH, GROUP):
        for step in tl.static_range(GROUP):
            channel = first + step
            weight = tl.load(att + channel, (WIDTH % GROUP.value == 0) | (channel < WIDTH), 0)
            scores = tl.fma(tl.abs(_outer_sum(own, other, channel)), weight.to(slope.dtype), scores)
    linear = _outer_sum(own, other, (WIDTH + GROUP - 1) // GROUP * GROUP)
    return tl.fma(scores, (1 - slope) / 2, linear)


@triton.jit
def _tile_gradient(
    dscores: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    first: tl.tensor,
    slope: tl.tensor,
    tile: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    """Σ dscore · leaky_relu(q + k) = Σ dx · q + Σ dx · k, so each side adds its term to att's."""
    column = tl.arange(0, GROUP)[None, :]
    dx, terms = tl.full([TILE, GROUP], 0, slope.dtype), tl.full([TILE, GROUP], 0, slope.dtype)
    for step in tl.static_range(GROUP):
        mine = tl.load(own + (first + step) * TILE)[:, None]
        positive = tl.load(other + (first + step) * TILE)[None, :] > -mine
        part = tl.sum(dscores * positive.to(slope.dtype), 1)[:, None]
        dx, terms = tl.where(column == step, part, dx), tl.where(column == step, mine, terms)
    dx = slope * tl.sum(dscores, 1)[:, None] + (1 - slope) * dx
    return dx, terms * dx


POLICY = Score(_term, _gradients, _tile, _tile_gradient)
