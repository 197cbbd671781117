"""The scores of a tile of 64 × 32 pairs, and their gradients.

A tile is computed a channel at a time. So `q` and `k` are first transposed into panels of [channels
+ 1, 64], with `type_emb` added to `q` once per type of member. The last row holds the additive
score's linear term.

A score's fast formula for tiles can lose digits on large inputs. Such a node is marked by a NaN in
the last row. Tiles without one are "tame", and the others, "wild", use the plain formula.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hopgt.kernels.launch import ceil_div, kernel, launch
from hopgt.kernels.sets.common import Score, accumulate

TILE = tl.constexpr(64)  # A word of a bitmap, and the height of Hopper's matrix instruction.
SPAN = tl.constexpr(32)  # The tile's other side. At 64, the products' operands spill.
GROUP = tl.constexpr(8)  # Channels are unrolled, and padded, in such groups.
_TAME = tl.constexpr(32.0)  # The rounding of sums of this size stays below 1e-5.


def pack(
    x: Tensor, att: Tensor, slope: float, type_emb: Tensor | None, row_type: Tensor | None
) -> Tensor:
    """[types, H, ⌈rows / 64⌉, padded D + 1, 64], from `x` of [rows, H, D]."""
    rows, heads, width = x.shape
    num_types = 1 if type_emb is None else type_emb.size(1)
    padded = ceil_div(width, GROUP.value) * GROUP.value
    shape = num_types, heads, ceil_div(rows, TILE.value)
    dtype = torch.promote_types(x.dtype, torch.float32)
    panels = x.new_empty(*shape, padded + 1, TILE.value, dtype=dtype)
    arguments = x, x.stride(0), att, type_emb, row_type, panels, rows, num_types, slope
    launch(_pack, (panels.shape[:3].numel(),), x.device, *arguments, heads, width)
    return panels


@kernel
def _pack(
    x: tl.tensor,
    stride: tl.tensor,
    att: tl.tensor,
    type_emb: tl.tensor,
    row_type: tl.tensor,
    panels: tl.tensor,
    num_rows: tl.int64,
    num_types: tl.int64,
    negative_slope: tl.float64,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    real: tl.constexpr = panels.dtype.element_ty
    slope = tl.full([], negative_slope, real)
    index, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(num_rows, TILE)
    member_type, head = index // blocks // HEADS, index // blocks % HEADS
    row = index % blocks * TILE + tl.arange(0, TILE)
    panel = find_panel(panels, index, WIDTH) + tl.arange(0, TILE)
    linear, squares = tl.full([TILE, GROUP], 0, real), tl.full([TILE, GROUP], 0, real)
    for first in range(0, WIDTH, GROUP):
        channel = first + tl.arange(0, GROUP)[None, :]
        inside = (row < num_rows)[:, None] & (channel < WIDTH)
        part = tl.load(x + row[:, None] * stride + head * WIDTH + channel, inside, 0).to(real)
        if type_emb is not None:
            pair = tl.load(row_type + row, row < num_rows, 0)[:, None] * num_types + member_type
            part += tl.load(type_emb + (pair * HEADS + head) * WIDTH + channel, inside, 0).to(real)
        tl.store(panel[:, None] + channel * TILE, part)
        term = part * tl.load(att + head * WIDTH + channel, channel < WIDTH, 0).to(real)
        linear += term
        squares += tl.where(tl.abs(part) <= _TAME, term * term, float("inf"))
    total, limit = tl.sum(linear, 1), _TAME / tl.maximum(tl.abs(slope), 1.0)
    tame = (tl.sum(squares, 1) <= limit * limit) & (tl.abs(total) <= 2 * limit)
    last_row = panel + (WIDTH + GROUP - 1) // GROUP * GROUP * TILE
    tl.store(last_row, tl.where(tame, total * (1 + slope) / 2, float("nan")))


@triton.jit
def find_panel(panels: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return panels + index * (((WIDTH + GROUP - 1) // GROUP * GROUP + 1) * TILE)


@triton.jit
def in_matrix_layout(tile: tl.tensor) -> tl.tensor:
    """The same numbers, spread over the threads as a tensor core's result: 2 × 8 in each.

    Triton would give each thread 16 × 1, which needs three times the loads for a channel, and
    shuffles for each term of a row's sum. Adding a product of zeros is the only way to ask.
    """
    if tile.dtype == tl.float32:
        tile = tl.dot(tl.full([TILE, 16], 0, tl.float16), tl.full([16, SPAN], 0, tl.float16), tile)
    return tile


@triton.jit
def is_tame(q_panel: tl.tensor, k_panel: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Asked of whole panels, so that a pair gets one answer whichever tile holds it."""
    last_row = (WIDTH + GROUP - 1) // GROUP * GROUP * TILE + tl.arange(0, TILE)
    both = tl.load(q_panel + last_row) + tl.load(k_panel + last_row)
    return tl.min((both == both).to(tl.int32)) > 0


@triton.jit
def _sides(
    own: tl.tensor, other: tl.tensor, channel: tl.tensor, BY_ROWS: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """One channel of q and of k."""
    mine, theirs = tl.load(own + channel * TILE)[:, None], tl.load(other + channel * TILE)[None, :]
    return (mine, theirs) if BY_ROWS else (theirs, mine)


@triton.jit
def tile_scores(
    own: tl.tensor,
    other: tl.tensor,
    tame: tl.tensor,
    att: tl.tensor,
    slope: tl.tensor,
    score: Score,
    tile: tl.constexpr,
    BY_ROWS: tl.constexpr,
) -> tl.tensor:
    """[64, 32], from the pointers of each side's first channel."""
    scores = in_matrix_layout(tl.full([TILE, SPAN], 0, slope.dtype))
    if tame:
        scores = score.tile(scores, own, other, att, slope, tile)
    else:
        zeros = scores
        for first in range(0, tile.width, GROUP):
            part = zeros  # Summing in two levels rounds less.
            for channel in range(first, tl.minimum(first + GROUP, tile.width)):
                q, k = _sides(own, other, channel, BY_ROWS)
                part += score.term(q, k, tl.load(att + channel).to(slope.dtype), slope)
            scores += part
    return scores


@triton.jit
def add_score_gradients(
    dscores: tl.tensor,
    tame: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    att: tl.tensor,
    slope: tl.tensor,
    dside: tl.tensor,
    own_exists: tl.tensor,
    datt: tl.tensor,
    score: Score,
    tile: tl.constexpr,
    BY_ROWS: tl.constexpr,
) -> None:
    """Adds the own side's gradient to the 64 rows `dside`, and its share of att's to `datt`.

    In a wild tile the rows' side adds all of att's. What is in no pair keeps its gradient of zero,
    even beside a NaN.
    """
    column = tl.arange(0, GROUP)[None, :]
    for first in range(0, tile.width, GROUP):
        if tame:
            dx, terms = score.tile_gradient(dscores, own, other, first, slope, tile)
        else:
            dx, terms = (
                tl.full([TILE, GROUP], 0, slope.dtype),
                tl.full([TILE, GROUP], 0, slope.dtype),
            )
            for place in range(GROUP):
                q, k = _sides(own, other, first + place, BY_ROWS)
                of_q, of_k, of_att = score.gradients(q, k, 1.0, slope, dscores)
                of_own = tl.where(dscores == 0, 0.0, of_q if BY_ROWS else of_k)
                dx = tl.where(column == place, tl.sum(of_own, 1)[:, None], dx)
                if BY_ROWS:
                    term = tl.sum(tl.where(dscores == 0, 0.0, of_att), 1)[:, None]
                    terms = tl.where(column == place, term, terms)
        channel = first + tl.arange(0, GROUP)
        weights = tl.load(att + channel, channel < tile.width, 0).to(slope.dtype)[None, :]
        inside = own_exists[:, None] & (channel < tile.width)[None, :]
        accumulate(dside[:, None] + channel[None, :], tl.where(dx == 0, 0.0, dx * weights), inside)
        accumulate(datt + channel, tl.sum(terms, 0), channel < tile.width)
