"""Cuts long sets into pieces for separate programs, and merges the pieces' results in order.

Each piece leaves its result in a slot of a scratch tensor. The slots of a set are adjacent, and
`runs[i]` is (set, number of slots) if such a run starts at slot `i · spacing`, or else (any, 0).
"""

from typing import TYPE_CHECKING, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hopgt.kernels.launch import ceil_div, kernel, launch
from hopgt.kernels.sets.attention_common import NO_SCORE, exp, is_bitmap, softmax_shift

if TYPE_CHECKING:
    from hopgt.sets import Sets

# A lane walks its piece an entry at a time, so this bounds a program's time, and how long the
# lanes of tiny sets idle beside a hub.
PIECE = tl.constexpr(32)
_MERGED_SLOTS = tl.constexpr(32)
_MERGED_CHANNELS = tl.constexpr(32)


class Pieces(NamedTuple):
    """A piece of a list, for one head, in each lane."""

    lane: tl.tensor
    head: tl.tensor
    owner: tl.tensor  # The set's flat index
    begin: tl.tensor  # in `members`
    size: tl.tensor
    to_slot: tl.tensor  # The result goes to row `lane` of the scratch tensor,
    to_set: tl.tensor  # or to the set's own place. A merge overwrites that of a long set.


@triton.jit
def find_pieces(
    sets: "Sets",
    runs: tl.tensor,
    num_rows: tl.tensor,
    num_hops: tl.tensor,
    num_nodes: tl.tensor,
    num_slots: tl.tensor,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
) -> Pieces:
    """Needs no plan from the host. Slot i looks for the list that holds entry i · PIECE, and takes
    a share of it if that list is long. The lanes after the slots take a short list each.
    """
    first_lane = tl.program_id(0).to(tl.int64) * LANES
    lane = first_lane + tl.arange(0, LANES)
    item, head = lane // HEADS, lane % HEADS
    is_slot = item < num_slots
    own = tl.maximum(item - num_slots, 0)
    to_set = ~is_slot & (own < num_rows.to(tl.int64) * num_hops)
    hop = own // num_rows  # Sets of one hop have similar sizes, so they share a program.
    owner = (own - hop * num_rows) * num_hops + hop
    count = tl.load(sets.counts + owner, to_set, 0)
    begin = tl.load(sets.starts + owner, to_set, 0)
    size = tl.where((count > PIECE) | is_bitmap(count, hop, num_nodes), 0, count)

    if first_lane // HEADS < num_slots:
        entry = item * PIECE
        row = tl.full([LANES], 0, tl.int64)
        span = num_rows
        while span > 1:
            middle = row + span // 2
            row = tl.where(tl.load(sets.starts + middle * num_hops) <= entry, middle, row)
            span -= span // 2
        run_length = tl.full([LANES], 0, tl.int64)
        for other_hop in range(num_hops):
            other = row * num_hops + other_hop
            start, length = tl.load(sets.starts + other), tl.load(sets.counts + other)
            holds = is_slot & (start <= entry) & (entry < start + length) & (length > PIECE)
            holds &= ~is_bitmap(length, other_hop, num_nodes)
            leads = entry - start < PIECE
            owner = tl.where(holds, other, owner)
            begin = tl.where(holds, tl.where(leads, start, entry), begin)
            size = tl.where(holds, tl.minimum(entry + PIECE, start + length) - begin, size)
            run_length = tl.where(
                holds & leads, (start + length - 1) // PIECE - item + 1, run_length
            )
        tl.store(runs + 2 * item, owner, is_slot & (head == 0))
        tl.store(runs + 2 * item + 1, run_length, is_slot & (head == 0))
    return Pieces(lane, head, owner, begin, size.to(tl.int32), is_slot & (size > 0), to_set)


def merge_sums(runs: Tensor, slots: Tensor, sums: Tensor) -> None:
    """sums[set] = Σ of the set's slots. Sets past the end of `sums` are left out."""
    width = sums.shape[1:].numel()
    grid = len(runs), ceil_div(width, _MERGED_CHANNELS.value)
    launch(_merge_sums, grid, sums.device, runs, slots, sums, len(sums), width)


@kernel
def _merge_sums(
    runs: tl.tensor, slots: tl.tensor, sums: tl.tensor, num_sums: tl.int64, WIDTH: tl.constexpr
) -> None:
    first = tl.program_id(0).to(tl.int64)
    owner, length = tl.load(runs + 2 * first), tl.load(runs + 2 * first + 1)
    if (length > 0) & (owner < num_sums):
        channel = tl.program_id(1) * _MERGED_CHANNELS + tl.arange(0, _MERGED_CHANNELS)
        total = tl.full([_MERGED_SLOTS, _MERGED_CHANNELS], 0, sums.dtype.element_ty)
        for done in range(0, length, _MERGED_SLOTS):
            slot = done + tl.arange(0, _MERGED_SLOTS)[:, None]
            inside = (slot < length) & (channel < WIDTH)[None, :]
            total += tl.load(slots + (first + slot) * WIDTH + channel[None, :], inside, 0)
        tl.store(sums + owner * WIDTH + channel, tl.sum(total, 0), channel < WIDTH)


def merge_softmaxes(
    runs: Tensor, spacing: int, values: Tensor, statistics: Tensor, z: Tensor, softmax: Tensor
) -> None:
    """A slot holds Σ exp(score − highest) · v, and (highest, Σ exp(score − highest)), per head.

    Where that last sum is zero, the rest need not have been written.
    """
    heads, width = z.shape[2:]
    grid = len(runs), ceil_div(heads * width, _MERGED_CHANNELS.value)
    arguments = runs, spacing, values, statistics, z, softmax, heads, width
    launch(_merge_softmaxes, grid, z.device, *arguments)


@kernel
def _merge_softmaxes(
    runs: tl.tensor,
    spacing: tl.int64,
    values: tl.tensor,
    statistics: tl.tensor,
    z: tl.tensor,
    softmax: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64)
    owner, length = tl.load(runs + 2 * run), tl.load(runs + 2 * run + 1)
    if length > 0:
        channel = tl.program_id(1) * _MERGED_CHANNELS + tl.arange(0, _MERGED_CHANNELS)
        head, exists = channel // WIDTH, channel < HEADS * WIDTH
        highest = tl.full([_MERGED_CHANNELS], NO_SCORE, z.dtype.element_ty)
        total = tl.full([_MERGED_CHANNELS], 0, z.dtype.element_ty)
        weighted = tl.full([_MERGED_CHANNELS], 0, z.dtype.element_ty)
        for done in range(0, length, _MERGED_SLOTS):
            step = done + tl.arange(0, _MERGED_SLOTS)[:, None]
            slot, inside = run * spacing + step, (step < length) & exists[None, :]
            pair = statistics + 2 * (slot * HEADS + head[None, :])
            its_total = tl.load(pair + 1, inside, 0)
            its_highest = tl.where(its_total == 0, NO_SCORE, tl.load(pair, inside, 0))
            place = values + slot * HEADS * WIDTH + channel[None, :]
            its_values = tl.load(place, its_total != 0, 0)
            before, highest = highest, tl.maximum(highest, tl.max(its_highest, 0))
            shift = softmax_shift(highest)
            decay, share = exp(before - shift), exp(its_highest - shift[None, :])
            total = total * decay + tl.sum(its_total * share, 0)
            weighted = weighted * decay + tl.sum(its_values * share, 0)
        tl.store(z + owner * HEADS * WIDTH + channel, weighted / total, exists)
        result = softmax + 2 * (owner * HEADS + head)
        tl.store(result, highest, exists & (channel % WIDTH == 0))
        tl.store(result + 1, total, exists & (channel % WIDTH == 0))
