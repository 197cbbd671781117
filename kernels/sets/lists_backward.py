"""The backward pass over lists: one kernel by set, and one by source. Both recompute the scores.

No two programs write to one place. So each lane of each program has its own copy of the gradient of
an embedding table. To bound that memory, the kernel by set has a limited number of programs, which
loop over the sets.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hopgt.kernels.launch import ceil_div, kernel, launch
from hopgt.kernels.sets.common import Reduction, Score, State, accumulate
from hopgt.kernels.sets.walk import (
    Member,
    Pairs,
    Pieces,
    Settings,
    Sizes,
    Tile,
    Walk,
    find_pairs,
    find_pieces,
    heads_of,
    key_columns,
    load_member,
    load_rows,
    load_statistics,
    operands,
    store_rows,
    value_columns,
)

if TYPE_CHECKING:
    from hopgt.ops.sets.reduce_sets import Labels, Problem
    from hopgt.reference.pairs import Inputs

MOST_PROGRAMS = 8192  # Twice what an H100 holds at a time.
SCRATCH_FLOATS = 2**25  # For the tables' copies.
_MERGED_SLOTS, _MERGED_CHANNELS = tl.constexpr(16), tl.constexpr(64)


class Saved(NamedTuple):
    z: Any
    statistics: Any
    dz: Any
    means: Any  # dz · z of a softmax, as [sets, H], which the walk by set leaves for the other.
    counts: Any


class Sums(NamedTuple):
    """One gradient with a row for each group, and the slots of its long groups."""

    rows: Any
    slots: Any


def new_sums(rows: Tensor | None, runs: Tensor, saved: Saved) -> Sums:
    return Sums(
        rows,
        None if rows is None else saved.statistics.new_empty(len(runs), rows.shape[1:].numel()),
    )


def by_set(
    problem: "Problem",
    walk: Walk,
    policies: tuple[Any, Any],
    tile: Tile,
    saved: Saved,
    given: "Inputs",
    dq: Tensor | None,
) -> tuple[list[Any], list[Any]]:
    """Fills `dq`. Gives the gradients of the inputs from `att` on, and the jobs of `merge`."""
    arguments, items, runs = operands(problem, walk, tile, by_source=False)
    new_zeros, lanes = saved.statistics.new_zeros, tile.groups * tile.steps
    edge_lanes = (
        tile.groups if tile.features else lanes if problem.labels.edge_type is not None else 0
    )
    tables = (given.type_emb, lanes), (given.edge_emb, edge_lanes)
    floats = sum(table.numel() * count for table, count in tables if table is not None)
    programs = ceil_div(items, tile.groups)
    if floats or given.att is not None:
        programs = max(min(programs, MOST_PROGRAMS, SCRATCH_FLOATS // max(floats, 1)), 1)
    copies = [
        None if table is None or not count else new_zeros(programs * count, *table.shape)
        for table, count in tables
    ]
    datt = None if given.att is None else saved.statistics.new_empty(programs, *given.att.shape)
    # Self-loops that were replaced get no visit.
    per_edge = None
    if given.edge_emb is not None and not edge_lanes:
        per_edge = (given.edge_emb.new_zeros if tile.self_loops else given.edge_emb.new_empty)(
            given.edge_emb.shape
        )
    by_block = [
        None if x is None else new_zeros(tile.blocks(), *x.shape)
        for x in (given.edge_attr, given.weight)
    ]
    sums = new_sums(dq, runs, saved)
    rows = [0 if table is None else table.shape[:-2].numel() for table, _ in tables]
    rest = *saved, *sums, datt, *copies, per_edge, *by_block, *rows, *policies, tile
    launch(_by_set, (programs, tile.blocks()), runs.device, *arguments, *rest, **tile.options())
    grads = [
        None if x is None else x[0] if len(x) == 1 else x.sum(0) for x in (datt, *copies, *by_block)
    ]
    grads[2] = grads[2] if per_edge is None else per_edge
    return grads, [] if dq is None else [(runs, *sums)]


def by_source(
    problem: "Problem",
    walk: Walk,
    policies: tuple[Any, Any],
    tile: Tile,
    saved: Saved,
    dk: Tensor | None,
    dv: Tensor,
) -> list[Any]:
    """Fills `dk` and `dv`. Without `dk`, a score's gradient goes to `dv`. Gives `merge`'s jobs."""
    arguments, items, runs = operands(problem, walk, tile, by_source=True)
    of_k, of_v = new_sums(dk, runs, saved), new_sums(dv, runs, saved)
    grid, rest = (
        (ceil_div(items, tile.groups), tile.blocks()),
        (*saved, *of_k, *of_v, *policies, tile),
    )
    launch(_by_source, grid, runs.device, *arguments, *rest, **tile.options())
    return [(runs, *sums) for sums in (of_k, of_v) if sums.rows is not None]


def merge(jobs: list[Any]) -> None:
    """One launch for all gradients of the same entries, which have as many slots."""
    widths = tuple(tl.constexpr(slots.size(1)) for _, _, slots in jobs)
    launch(_merge_sums, (len(jobs[0][0]),), jobs[0][0].device, *zip(*jobs, strict=True), widths)


@kernel
def _merge_sums(runs: "Any", rows: "Any", slots: "Any", widths: "Any") -> None:
    first = tl.program_id(0).to(tl.int64)
    for job in tl.static_range(len(runs)):
        owner, length = tl.load(runs[job] + 2 * first), tl.load(runs[job] + 2 * first + 1)
        if length > 0:
            for start in range(0, widths[job], _MERGED_CHANNELS):
                column = start + tl.arange(0, _MERGED_CHANNELS)
                total = tl.full([_MERGED_SLOTS, _MERGED_CHANNELS], 0, slots[job].dtype.element_ty)
                for done in range(0, length, _MERGED_SLOTS):
                    slot = done + tl.arange(0, _MERGED_SLOTS)[:, None]
                    inside = (slot < length) & (column < widths[job])[None, :]
                    total += tl.load(
                        slots[job] + (first + slot) * widths[job] + column[None, :], inside, 0
                    )
                tl.store(
                    rows[job] + owner * widths[job] + column, tl.sum(total, 0), column < widths[job]
                )


@triton.jit
def _differentiate(
    member: Member,
    pairs: Pairs,
    saved: Saved,
    means: tl.tensor,
    reduction: Reduction,
    tile: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    """The gradients of the score and of the values after their factor. Zero where not live."""
    real: tl.constexpr = saved.statistics.dtype.element_ty
    first, columns = pairs.set * tile.row_width, value_columns(tile)
    count = tl.load(saved.counts + pairs.set, pairs.set_mask, 1)
    level, total = load_statistics(
        saved.statistics + pairs.set * tile.statistics, count, pairs.set_mask, tile
    )
    value = means
    if saved.z is not None and not tile.has_score:
        value = load_rows(saved.z + first, pairs.set_mask, columns, real)
    dz = load_rows(saved.dz + first, pairs.set_mask, columns, real)
    dscore, dvalue = reduction.gradients(member.state, State(level, total, value), dz, tile)
    return tl.where(pairs.live, dscore, 0), tl.where(pairs.live & columns[1], dvalue, 0)


@triton.jit
def _store_sums(
    rows: tl.tensor,
    slots: tl.tensor,
    total: tl.tensor,
    pieces: Pieces,
    WIDTH: tl.constexpr,
    columns: "tuple[tl.tensor, ...]",
) -> None:
    total = tl.sum(total, 1, keep_dims=True)
    store_rows(rows + pieces.group * WIDTH, total, pieces.to_group, columns)
    store_rows(slots + pieces.item * WIDTH, total, pieces.to_slot, columns)


@triton.jit
def _over_channels(terms: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tl.where(mask, terms, 0), 3, keep_dims=True), 2, keep_dims=True)


@kernel
def _by_set(
    inputs: "Inputs",
    strides: "tuple[tl.tensor, ...]",
    walk: Walk,
    labels: "Labels",
    runs: tl.tensor,
    num_groups: tl.int64,
    num_slots: tl.int64,
    num_entries: tl.int64,
    num_hops: tl.int64,
    num_nodes: tl.int64,
    num_types: tl.int64,
    num_loops: tl.int64,
    negative_slope: tl.float64,
    drop_below: tl.int64,
    kept_scale: tl.float64,
    z: tl.tensor,
    statistics: tl.tensor,
    dz: tl.tensor,
    means: tl.tensor,
    counts: tl.tensor,
    dq: tl.tensor,
    dq_slots: tl.tensor,
    datt: tl.tensor,
    type_copies: tl.tensor,
    edge_copies: tl.tensor,
    dedge_emb: tl.tensor,
    dedge_attr: tl.tensor,
    dweight: tl.tensor,
    type_rows: tl.int64,
    edge_rows: tl.int64,
    score: Score,
    reduction: Reduction,
    tile: tl.constexpr,
) -> None:
    real: tl.constexpr = statistics.dtype.element_ty
    sizes = Sizes(num_groups, num_slots, num_entries, num_hops, num_nodes, num_types, num_loops)
    settings = Settings(
        tl.full([], negative_slope, real), drop_below, tl.full([], kept_scale, real)
    )
    saved, program = Saved(z, statistics, dz, means, counts), tl.program_id(0).to(tl.int64)
    WIDTH: tl.constexpr = tile.heads * tile.width
    columns, head = key_columns(tile), heads_of(tile)
    group_lane = program * tile.groups + tl.arange(0, tile.groups)[:, None, None, None]
    lane = group_lane * tile.steps + tl.arange(0, tile.steps)[None, :, None, None]
    block_edges = tl.program_id(1) * (num_entries + tl.maximum(num_loops, 0)).to(tl.int64)
    zeros = tl.full([tile.groups, tile.steps, tile.block_heads, tile.channels], 0, real)
    att_total = tl.full([tile.groups, 1, tile.block_heads, tile.channels], 0, real)

    for first in range(
        program * tile.groups, num_slots + num_groups, tl.num_programs(0) * tile.groups
    ):
        pieces = find_pieces(walk, runs, first, sizes, tile)
        mean, q_total, att_terms = zeros, zeros, zeros
        if tile.has_score:
            place, has_any = pieces.group * tile.row_width, pieces.size > 0
            mean = load_rows(z + place, has_any, value_columns(tile), real)
            mean = tl.sum(
                mean * load_rows(dz + place, has_any, value_columns(tile), real), 3, keep_dims=True
            )
            tl.store(
                means + pieces.group * tile.heads + head,
                mean,
                pieces.is_first & (head < tile.heads),
            )
        for done in range(0, tl.max(pieces.size), tile.steps):
            pairs = find_pairs(walk, pieces, done, sizes, tile, False)
            member = load_member(inputs, strides, labels, pairs, sizes, settings, score, tile)
            dscore, dvalue = _differentiate(member, pairs, saved, mean, reduction, tile)
            if dweight is not None:
                total = _over_channels(dvalue * member.v, value_columns(tile)[1])
                tl.store(dweight + block_edges + pairs.edge, total, pairs.live)
            if tile.has_score:
                of_q, of_key, of_att = score.gradients(
                    member.q, member.key, member.att, settings.slope, dscore
                )
                q_total += tl.where(pairs.live, of_q, 0)
                if datt is not None:
                    att_terms += tl.where(pairs.live, of_att, 0)
                inside = pairs.live & columns[1]
                if type_copies is not None:
                    accumulate(
                        type_copies + (lane * type_rows + member.type_row) * WIDTH + columns[0],
                        of_key,
                        inside,
                    )
                if inputs.edge_emb is not None:
                    if tile.policy == "dot":
                        of_key += dvalue * member.factor
                    if dedge_emb is not None:
                        store_rows(dedge_emb + pairs.edge * WIDTH, of_key, pairs.live, columns)
                    elif inputs.edge_attr is None:
                        copy = edge_copies + (lane * edge_rows + member.edge_row) * WIDTH
                        accumulate(copy + columns[0], of_key, inside & (member.edge_row >= 0))
                    else:
                        of_key = tl.where(inside, of_key, 0)
                        for feature in range(tile.features):
                            at = pairs.edge * tile.features + feature
                            share = tl.load(inputs.edge_attr + at, pairs.live, 0).to(real)
                            copy = edge_copies + (group_lane * tile.features + feature) * WIDTH
                            terms = tl.sum(share * of_key, 1, keep_dims=True)
                            accumulate(copy + columns[0], terms, (pieces.size > 0) & columns[1])
                            if dedge_attr is not None:
                                basis = tl.load(
                                    inputs.edge_emb + feature * WIDTH + columns[0], columns[1], 0
                                )
                                total = _over_channels(of_key * basis.to(real), columns[1])
                                tl.store(
                                    dedge_attr + block_edges * tile.features + at, total, pairs.live
                                )
        if tile.has_score:
            _store_sums(dq, dq_slots, q_total, pieces, WIDTH, columns)
            att_total += tl.sum(att_terms, 1, keep_dims=True)
    if datt is not None:
        tl.store(
            datt + program * WIDTH + columns[0], tl.sum(att_total, 0, keep_dims=True), columns[1]
        )


@kernel
def _by_source(
    inputs: "Inputs",
    strides: "tuple[tl.tensor, ...]",
    walk: Walk,
    labels: "Labels",
    runs: tl.tensor,
    num_groups: tl.int64,
    num_slots: tl.int64,
    num_entries: tl.int64,
    num_hops: tl.int64,
    num_nodes: tl.int64,
    num_types: tl.int64,
    num_loops: tl.int64,
    negative_slope: tl.float64,
    drop_below: tl.int64,
    kept_scale: tl.float64,
    z: tl.tensor,
    statistics: tl.tensor,
    dz: tl.tensor,
    means: tl.tensor,
    counts: tl.tensor,
    dk: tl.tensor,
    dk_slots: tl.tensor,
    dv: tl.tensor,
    dv_slots: tl.tensor,
    score: Score,
    reduction: Reduction,
    tile: tl.constexpr,
) -> None:
    real: tl.constexpr = statistics.dtype.element_ty
    sizes = Sizes(num_groups, num_slots, num_entries, num_hops, num_nodes, num_types, num_loops)
    settings = Settings(
        tl.full([], negative_slope, real), drop_below, tl.full([], kept_scale, real)
    )
    saved, head = Saved(z, statistics, dz, means, counts), heads_of(tile)
    pieces = find_pieces(walk, runs, tl.program_id(0).to(tl.int64) * tile.groups, sizes, tile)
    k_total = tl.full([tile.groups, tile.steps, tile.block_heads, tile.channels], 0, real)
    v_total = tl.full([tile.groups, tile.steps, tile.block_heads, tile.value_channels], 0, real)
    for done in range(0, tl.max(pieces.size), tile.steps):
        pairs = find_pairs(walk, pieces, done, sizes, tile, True)
        member = load_member(inputs, strides, labels, pairs, sizes, settings, score, tile)
        mean = member.state.total
        if tile.has_score:
            mean = tl.load(
                means + pairs.set * tile.heads + head, pairs.live & (head < tile.heads), 0
            )
        dscore, dvalue = _differentiate(member, pairs, saved, mean, reduction, tile)
        v_total += dvalue * member.factor
        if tile.has_score:
            of_key = score.gradients(member.q, member.key, member.att, settings.slope, dscore)[1]
            if dk is None:
                v_total += tl.where(pairs.live, of_key, 0)
            else:
                k_total += tl.where(pairs.live, of_key, 0)
    if dk is not None:
        _store_sums(dk, dk_slots, k_total, pieces, tile.heads * tile.width, key_columns(tile))
    _store_sums(dv, dv_slots, v_total, pieces, tile.row_width, value_columns(tile))
