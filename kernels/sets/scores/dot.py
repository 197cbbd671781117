"""The scaled dot product, att · q · key, where att holds the scale in every channel."""

import triton
import triton.language as tl

from hopgt.kernels.sets.common import Score
from hopgt.kernels.sets.tile_scores import GROUP, TILE

_DEPTH = tl.constexpr(16)  # The least that every Triton multiplies on tensor cores.


@triton.jit
def _term(q: tl.tensor, key: tl.tensor, att: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """One channel's share of a score."""
    return (q * key) * att


@triton.jit
def _gradients(
    q: tl.tensor, key: tl.tensor, att: tl.tensor, slope: tl.tensor, dscore: tl.tensor
) -> "tuple[tl.tensor, ...]":
    """Of `q`, `key` and `att`, which here is a constant."""
    of_q = (dscore * att) * key
    return of_q, (dscore * att) * q, tl.zeros_like(of_q)


@triton.jit
def _channels(side: tl.tensor, first: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    channel = first + tl.arange(0, _DEPTH)[None, :]
    return tl.load(side[:, None] + channel * TILE, channel < tile.width, 0)


@triton.jit
def _tile(
    scores: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    att: tl.tensor,
    slope: tl.tensor,
    tile: tl.constexpr,
) -> tl.tensor:
    """The scores of a tile of moderate, finite numbers, from zeros and each side's pointers."""
    for first in range(0, tile.width, _DEPTH):
        left, right = _channels(own, first, tile), _channels(other, first, tile)
        scores += tl.dot(left, right.T, input_precision=tile.precision, out_dtype=scores.dtype)
    return scores * tl.load(att).to(scores.dtype)


@triton.jit
def _tile_gradient(
    dscores: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    first: tl.tensor,
    slope: tl.tensor,
    tile: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    """For `GROUP` channels of such a tile: the own side's gradient over att, and att's terms."""
    channel = first + tl.arange(0, GROUP)[None, :]
    right = tl.load(other[:, None] + channel * TILE)
    right = tl.join(right, tl.full(right.shape, 0, right.dtype)).reshape(other.shape[0], _DEPTH)
    products = tl.dot(dscores, right, input_precision=tile.precision, out_dtype=dscores.dtype)
    dx, zeros = tl.split(products.reshape(TILE, GROUP, 2))
    return dx, zeros


POLICY = Score(_term, _gradients, _tile, _tile_gradient)
