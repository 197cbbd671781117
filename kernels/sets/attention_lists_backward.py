"""The gradients of attention over lists.

A walk along the lists gives those of `q` and `att`, and leaves a short record of each entry.
Sorting the records by member and by table row turns the other gradients into sums in a fixed order,
which need neither atomics nor a second look at `q`, `k` and the tables.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from hopgt.kernels.launch import ceil_div, kernel, launch
from hopgt.kernels.sets.attention_common import (
    exp,
    leaky,
)
from hopgt.kernels.sets.attention_lists import (
    list_grid,
    list_operands,
    list_tile,
    load_entry,
    load_head,
    load_row,
    load_rows,
    store_rows,
)
from hopgt.kernels.sets.attention_pieces import find_pieces, merge_sums
from hopgt.sets import Sets

if TYPE_CHECKING:
    from hopgt.ops.sets.set_attention import Inputs, Labels, Problem


class _Records(NamedTuple):
    """Of each entry of the lists."""

    owners: Tensor  # int64 [E]
    weights: Tensor  # [E, H], after dropout
    dscores: Tensor  # [E, H]
    signs: Tensor  # int32 [E, H, words]: a bit per channel, set where q + k + e > 0
    # [E] each: the rows of (dk, dtype_emb, dedge_emb), stacked, that the entry adds to
    member_keys: Tensor
    type_keys: Tensor | None
    edge_keys: Tensor | None


def backward(problem: "Problem", z: Tensor, softmax: Tensor, dz: Tensor) -> list[Any]:
    """The lists' share of the gradient of each input."""
    (q, k, _, _, type_emb, edge_emb, _), sets, labels, _ = problem
    tile, warps = list_tile(problem)
    runs, grid = list_grid(sets, tile)
    row_shape, entries = q.shape[1:], len(sets.members)
    typed, related = type_emb is not None, edge_emb is not None and labels.edge_type is not None
    first_edge_key = len(k) + (0 if type_emb is None else type_emb.shape[:2].numel())
    num_keys = first_edge_key + (len(edge_emb) if edge_emb is not None and related else 0)

    key_dtype = torch.int32 if num_keys < 2**31 else torch.int64
    # Whole 16-byte rows, so that their alignment does not depend on the graph. Keys of `num_keys`
    # add to nothing.
    keys = z.new_full((1 + typed + related, ceil_div(entries, 4) * 4), num_keys, dtype=key_dtype)
    records = _Records(
        sets.counts.new_empty(entries),
        z.new_empty(entries, tile.heads),
        z.new_empty(entries, tile.heads),
        sets.members.new_empty(entries, tile.heads, tile.sign_words),
        keys[0],
        keys[1] if typed else None,
        keys[-1] if related else None,
    )
    dq, dq_slots = z.new_empty(sets.counts.numel(), *row_shape), z.new_empty(len(runs), *row_shape)
    datt = z.new_empty(len(dq) + len(runs), *row_shape)
    dedge = None if edge_emb is None or related else torch.empty_like(edge_emb)
    arguments = z, softmax, dz, dq, dq_slots, datt, dedge, records, first_edge_key, tile
    operands = list_operands(problem, runs)
    # Left to choose, ptxas may spill a little to fit one more program on a multiprocessor.
    # It trusts a given limit, even one that takes a program past a block's 65,536 registers.
    options = {"num_warps": warps, "maxnreg": min(255, 2**16 // (32 * warps))}
    launch(_lists_backward, grid, z.device, *operands, *arguments, **options)
    merge_sums(runs, dq_slots, dq)
    dq = dq if len(dq) == len(q) else dq.unflatten(0, sets.counts.shape).sum(1)

    stacked, dv = _sum_records(problem, records, keys, num_keys, dz)
    dtype = None if type_emb is None else stacked[len(k) : first_edge_key].view_as(type_emb).clone()
    dedge = stacked[first_edge_key:].clone() if related else dedge
    return [dq, stacked[: len(k)], dv, datt.sum(0), dtype, dedge, None]


def _sum_records(
    problem: "Problem", records: _Records, keys: Tensor, num_keys: int, dz: Tensor
) -> tuple[Tensor, Tensor]:
    """The stacked gradients, and that of `v`."""
    v, att = problem.inputs.v, problem.inputs.att
    tile, warps = list_tile(problem)
    ordered, order = keys.flatten().sort(stable=True)
    bounds = torch.searchsorted(
        ordered, torch.arange(num_keys + 1, dtype=keys.dtype, device=keys.device)
    )
    by_key = Sets(bounds.diff(), bounds, order, problem.sets.bitmaps)
    runs, grid = list_grid(by_key, tile)
    sums = dz.new_empty(num_keys, *att.shape), dz.new_empty(v.shape)
    slots = tuple(x.new_empty(len(runs), *x.shape[1:]) for x in sums)
    if num_keys:
        sizes = num_keys, len(v), len(runs), keys.size(1), problem.settings.negative_slope
        arguments = by_key, runs, records, att, dz, *sums, *slots, *sizes, tile
        launch(_sum_by_key, grid, dz.device, *arguments, num_warps=warps, maxnreg=96)
    for pair in zip(slots, sums, strict=True):
        merge_sums(runs, *pair)
    return sums


@kernel
def _lists_backward(
    inputs: "Inputs",
    strides: "tuple[tl.tensor, ...]",
    sets: "Sets",
    labels: "Labels",
    runs: tl.tensor,
    num_rows: tl.int64,
    num_hops: tl.int64,
    num_nodes: tl.int64,
    num_slots: tl.int64,
    num_types: tl.int64,
    negative_slope: tl.float64,
    drop_below: tl.int64,
    kept_scale: tl.float64,
    z: tl.tensor,
    softmax: tl.tensor,
    dz: tl.tensor,
    dq: tl.tensor,
    dq_slots: tl.tensor,
    datt: tl.tensor,
    dedge: tl.tensor,
    records: _Records,
    first_edge_key: tl.int64,
    tile: tl.constexpr,
) -> None:
    real: tl.constexpr = z.dtype.element_ty
    slope, kept = tl.full([], negative_slope, real), tl.full([], kept_scale, real)
    pieces = find_pieces(
        sets, runs, num_rows, num_hops, num_nodes, num_slots, tile.heads, tile.lanes
    )
    row = load_row(inputs, strides, sets, labels, pieces, num_hops, num_types, tile)
    place, used = pieces.owner * tile.heads + pieces.head, pieces.size > 0
    result = load_rows(z + place * tile.value_width, used, tile.value_width, tile.value_channels)
    dresult = load_rows(dz + place * tile.value_width, used, tile.value_width, tile.value_channels)
    highest, total = (
        tl.load(softmax + 2 * place, used, 0),
        tl.load(softmax + 2 * place + 1, used, 1),
    )
    dx_sum = tl.full([tile.lanes, tile.channels], 0, real)
    datt_sum = tl.full([tile.lanes, tile.channels], 0, real)
    bit = 1 << (tl.arange(0, tile.channels) % 32)[None, :]
    for step in range(tl.max(pieces.size)):
        entry = load_entry(
            inputs, strides, sets, labels, pieces, row, step, slope, drop_below, kept, tile
        )
        live = step < pieces.size
        weight = exp(tl.where(entry.score > highest, 0.0, entry.score - highest)) / total
        # Subtracting before the sum keeps this exact where one member has all the weight.
        pull = tl.sum(dresult * (entry.scale[:, None] * entry.v - result), 1)
        dscore = tl.where(live, weight * pull, 0.0)
        dx = leaky(entry.x, dscore[:, None], slope)
        dx_sum += dx
        datt_sum += dx * entry.x
        if dedge is not None:
            first = dedge + (entry.edge_row * tile.heads + pieces.head) * tile.width
            store_rows(first, dx * row.att, live & row.is_direct, tile.width)

        index = pieces.begin + step
        record, once = index * tile.heads + pieces.head, live & (pieces.head == 0)
        bits = tl.where(entry.x > 0, bit, 0)
        signs = tl.sum(
            bits.reshape(tile.lanes, tile.sign_words, tile.channels // tile.sign_words), 2
        )
        store_rows(records.signs + record * tile.sign_words, signs, live, tile.sign_words)
        tl.store(records.weights + record, weight * entry.scale, live)
        tl.store(records.dscores + record, dscore, live)
        tl.store(records.owners + index, pieces.owner, once)
        tl.store(records.member_keys + index, entry.member, once)
        if records.type_keys is not None:
            tl.store(records.type_keys + index, num_nodes + entry.type_pair, once)
        if records.edge_keys is not None:
            tl.store(
                records.edge_keys + index, first_edge_key + entry.edge_row, once & row.is_direct
            )

    dx_sum *= row.att
    store_rows(dq + place * tile.width, dx_sum, pieces.to_set, tile.width)
    store_rows(dq_slots + pieces.lane * tile.width, dx_sum, pieces.to_slot, tile.width)
    exists = pieces.to_set | (pieces.lane // tile.heads < num_slots)
    store_rows(datt + pieces.lane * tile.width, datt_sum, exists, tile.width)


@kernel
def _sum_by_key(
    by_key: "Sets",
    runs: tl.tensor,
    records: _Records,
    att: tl.tensor,
    dz: tl.tensor,
    stacked: tl.tensor,
    dv: tl.tensor,
    stacked_slots: tl.tensor,
    dv_slots: tl.tensor,
    num_keys: tl.int64,
    num_nodes: tl.int64,
    num_slots: tl.int64,
    keys_per_table: tl.int64,
    negative_slope: tl.float64,
    tile: tl.constexpr,
) -> None:
    real: tl.constexpr = dz.dtype.element_ty
    slope = tl.full([], negative_slope, real)
    pieces = find_pieces(by_key, runs, num_keys, 1, num_nodes, num_slots, tile.heads, tile.lanes)
    is_node = pieces.owner < num_nodes
    dx_sum = tl.full([tile.lanes, tile.channels], 0, real)
    dv_sum = tl.full([tile.lanes, tile.value_channels], 0, real)
    weights = load_head(att, 0, pieces.head, pieces.size > 0, tile)
    channel = tl.arange(0, tile.channels)[None, :]
    for step in range(tl.max(pieces.size)):
        live = step < pieces.size
        index = tl.load(by_key.members + pieces.begin + step, live, 0)
        for _ in tl.static_range(2):  # The remainder, without a 64-bit division.
            index = tl.where(index < keys_per_table, index, index - keys_per_table)
        record = index * tile.heads + pieces.head
        signs = tl.full([tile.lanes, tile.channels], 0, tl.int32)
        for word in tl.static_range(tl.constexpr(tile.sign_words)):
            loaded = tl.load(records.signs + record * tile.sign_words + word, live, 0)
            signs = tl.where(channel // 32 == word, loaded[:, None], signs)
        dscore = tl.load(records.dscores + record, live, 0)[:, None]
        dx_sum += tl.where((signs >> (channel % 32)) & 1 != 0, dscore, dscore * slope) * weights

        live &= is_node
        place = tl.load(records.owners + index, live, 0) * tile.heads + pieces.head
        dresult = load_rows(
            dz + place * tile.value_width, live, tile.value_width, tile.value_channels
        )
        dv_sum += tl.load(records.weights + record, live, 0)[:, None] * dresult

    place = pieces.owner * tile.heads + pieces.head
    store_rows(stacked + place * tile.width, dx_sum, pieces.to_set, tile.width)
    store_rows(stacked_slots + pieces.lane * tile.width, dx_sum, pieces.to_slot, tile.width)
    store_rows(dv + place * tile.value_width, dv_sum, pieces.to_set & is_node, tile.value_width)
    first_value = dv_slots + pieces.lane * tile.value_width
    store_rows(first_value, dv_sum, pieces.to_slot & is_node, tile.value_width)
