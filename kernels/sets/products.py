"""The matrix products of a tile, on tensor cores, a chunk of the values' channels at a time."""

from typing import NamedTuple

import triton
import triton.language as tl

from hopgt.kernels.sets.tile_scores import SPAN, TILE


class Block(NamedTuple):
    """Rows of `v` or `dz`, of one head."""

    first: tl.tensor  # Each row's pointer
    exists: tl.tensor


@triton.jit
def load_block(
    block: Block, channel: tl.tensor, real: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    inside = block.exists[:, None] & (channel < tile.value_width)
    return tl.load(block.first[:, None] + channel, inside, 0).to(real)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    return tl.dot(left, right, input_precision=tile.precision, out_dtype=left.dtype)


@triton.jit
def weighted_sums(weights: tl.tensor, values: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """weights × values. A weight of -1 marks a pair that is absent: no NaN passes through it."""
    # A thread holds columns 2i and 2i + 1 of a result, but i and i + 4 of a left operand. Taking
    # the terms of the sums in that order spares a shuffle for each.
    weights = weights.reshape(TILE, SPAN // 8, 4, 2).permute(0, 1, 3, 2).reshape(TILE, SPAN)
    values = values.reshape(SPAN // 8, 4, 2, tile.value_channels).permute(0, 2, 1, 3)
    values = values.reshape(SPAN, tile.value_channels)
    absent, finite = weights < 0, tl.abs(values) < float("inf")
    sums = tl.full([TILE, tile.value_channels], 0, weights.dtype)
    if tl.min(finite.to(tl.int32)) == 0:
        # Counts each sum's +inf in the low bits and its -inf in the high ones. A NaN is both.
        codes = tl.where(values < 0, 0.0, 1.0) + tl.where(values > 0, 0.0, 64.0)
        counts = tl.dot(tl.where(absent, 0.0, 1.0), tl.where(finite, 0.0, codes))
        sums += tl.where(counts.to(tl.int32) & 63 != 0, float("inf"), 0.0)
        sums -= tl.where(counts >= 64, float("inf"), 0.0)
        values = tl.where(finite, values, 0.0)
    return sums + _product(tl.where(absent, 0.0, weights), values, tile)


@triton.jit
def row_products(own: Block, other: Block, real: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    """own × otherᵀ"""
    products = tl.full([TILE, SPAN], 0, real)
    for first in tl.range(0, tile.value_width, tile.value_channels, disable_licm=True):
        channel = first + tl.arange(0, tile.value_channels)[None, :]
        left, right = load_block(own, channel, real, tile), load_block(other, channel, real, tile)
        products += _product(left, right.T, tile)
    return products
