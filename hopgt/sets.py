"""How sets of nodes are stored for the kernels. csrc/sets.h is the same layout in C++."""

from typing import NamedTuple

import torch
from torch import Tensor

MAX_NODES = 2**31 - 1
FIRST_BITMAP_HOP = 2  # Hop 1 stays a list, because each of its members carries a relation.


class Sets(NamedTuple):
    """A [rows, hops] grid of node sets, each a list or a bitmap, whichever is smaller."""

    counts: Tensor  # int64 [rows, hops]
    starts: Tensor  # int64 [rows, hops]: a list's offset in `members`, or a bitmap's row
    members: Tensor  # int32: the lists, one after another, row by row
    bitmaps: Tensor  # int64 [bitmaps, ⌈nodes / 64⌉], in the same order; node w is bit w % 64


def is_bitmap(counts: Tensor, num_nodes: int) -> Tensor:
    dense = counts > num_nodes // 32
    dense[:, :FIRST_BITMAP_HOP] = False
    return dense


def bitmap_words(num_nodes: int) -> int:
    return (num_nodes + 63) // 64


class Layout(NamedTuple):
    """Where sets of given sizes go. It follows from the sizes alone."""

    counts: Tensor
    starts: Tensor
    num_members: int
    bitmaps_shape: tuple[int, int]

    @classmethod
    def of(cls, counts: Tensor, num_nodes: int) -> "Layout":
        listed = counts.flatten()
        num_bitmaps = 0
        if listed.numel() and int(listed.max()) > num_nodes // 32:
            dense = is_bitmap(counts, num_nodes).flatten()
            listed = listed.masked_fill(dense, 0)
            starts = torch.where(dense, dense.cumsum(0) - 1, offsets(listed))
            num_bitmaps = int(dense.sum())
        else:
            starts = offsets(listed)
        shape = num_bitmaps, bitmap_words(num_nodes)
        return cls(counts, starts.view_as(counts), int(listed.sum()), shape)

    @property
    def nbytes(self) -> int:
        bitmaps, words = self.bitmaps_shape
        return 2 * self.counts.nbytes + 4 * self.num_members + 8 * bitmaps * words

    def allocate(self) -> Sets:
        device = self.counts.device
        members = torch.empty(self.num_members, dtype=torch.int32, device=device)
        bitmaps = torch.empty(*self.bitmaps_shape, dtype=torch.int64, device=device)
        return Sets(self.counts, self.starts, members, bitmaps)


def offsets(counts: Tensor) -> Tensor:
    """The exclusive prefix sum."""
    return counts.cumsum(0).sub_(counts)


def ranges(starts: Tensor, counts: Tensor) -> Tensor:
    """`arange(start, start + count)` for each pair, concatenated."""
    positions = (starts - offsets(counts)).repeat_interleave(counts)
    return positions.add_(torch.arange(len(positions), device=positions.device))


def pack(counts: Tensor, members: Tensor, num_nodes: int) -> Sets:
    """Stores sets whose `members` are given in one list, row by row, each set ascending."""
    layout = Layout.of(counts, num_nodes)
    in_bitmap = is_bitmap(counts, num_nodes).flatten().repeat_interleave(counts.flatten())
    bitmap = layout.starts.flatten().repeat_interleave(counts.flatten())[in_bitmap]
    node = members[in_bitmap].long()
    bitmaps = counts.new_zeros(layout.bitmaps_shape)
    bitmaps.index_put_((bitmap, node // 64), 1 << (node % 64), accumulate=True)
    return Sets(counts, layout.starts, members[~in_bitmap].int(), bitmaps)


def unpack(sets: Sets, chosen: Tensor, num_nodes: int) -> Tensor:
    """The int64 members of the sets with the flat indices `chosen`, in one list."""
    hops = sets.counts.size(1)
    counts, starts = sets.counts.flatten()[chosen], sets.starts.flatten()[chosen]
    dense = is_bitmap(sets.counts[chosen // hops], num_nodes)
    dense = dense.gather(1, (chosen % hops)[:, None]).flatten()
    listed = sets.members[ranges(starts[~dense], counts[~dense])].long()
    if not dense.any():
        return listed
    in_bitmap = dense.repeat_interleave(counts)
    members = counts.new_empty(len(in_bitmap)).masked_scatter_(~in_bitmap, listed)
    marked = _bits(sets.bitmaps[starts[dense]]).nonzero()[:, 1]
    return members.masked_scatter_(in_bitmap, marked)


def select_rows(sets: Sets, rows: Tensor, num_nodes: int) -> Sets:
    counts, starts = sets.counts[rows], sets.starts[rows]
    dense = is_bitmap(counts, num_nodes)
    # A row's lists are adjacent, and its first set is always a list.
    members = sets.members[ranges(starts[:, 0], counts.masked_fill(dense, 0).sum(1))]
    return Sets(counts, Layout.of(counts, num_nodes).starts, members, sets.bitmaps[starts[dense]])


def count_bits(bitmaps: Tensor) -> Tensor:
    rows_at_once = max(1, 2**16 // max(1, bitmaps.size(1)))
    return torch.cat([_bits(part).count_nonzero(1) for part in bitmaps.split(rows_at_once)])


def _bits(bitmaps: Tensor) -> Tensor:
    """uint8 [bitmaps, 64 · words], non-zero where a bit is set."""
    masks = 1 << torch.arange(8, dtype=torch.uint8, device=bitmaps.device)
    return (bitmaps.flatten().view(torch.uint8)[:, None] & masks).view(
        len(bitmaps), 64 * bitmaps.size(1)
    )
