"""Attention and aggregation in Triton: the back end of hopgt/ops/sets/reduce_sets.py.

Nothing synchronises with the host, and no two programs write to the same place. tiles.py computes
attention over bitmaps. lists.py computes everything else, including aggregation over bitmaps.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hopgt.edges import Grouping
from hopgt.kernels.sets import lists, lists_backward, tiles, tiles_backward
from hopgt.kernels.sets.reductions import extremum, softmax
from hopgt.kernels.sets.reductions import sum as summation
from hopgt.kernels.sets.scores import additive, dot
from hopgt.kernels.sets.walk import Walk, tile_of
from hopgt.ops.sets.prepare_edges import sort_edges
from hopgt.sets import is_bitmap, offsets

if TYPE_CHECKING:
    from hopgt.ops.sets.reduce_sets import Problem
    from hopgt.reference.pairs import Inputs

POLICIES: dict[str, tuple[Any, Any]] = {
    "additive": (additive.POLICY, softmax.POLICY),
    "dot": (dot.POLICY, softmax.POLICY),
    **dict.fromkeys(["sum", "mean"], (None, summation.POLICY)),
    **dict.fromkeys(["max", "min"], (None, extremum.POLICY)),
}


def forward(
    problem: "Problem", z: Tensor | None, statistics: Tensor, bias: Tensor | None, result: Tensor
) -> None:
    if not result.numel():
        statistics.zero_()
        return
    tile, policies = tile_of(problem, statistics), POLICIES[problem.settings.policy]
    stride = tile.row_width if bias is not None and bias.dim() > 2 else 0
    outputs = lists.Outputs(z, bias, stride, result)
    listed, walk = _lists(problem)
    lists.forward(listed, walk, policies, tile, statistics, outputs)  # A bitmap is empty there.
    if _has_bitmaps(problem) and tile.has_score:
        runs, splits, slots = tiles.forward(problem, policies[0], statistics)
        lists.merge(
            runs, splits, slots, problem.sets.counts, policies[1], tile, statistics, outputs
        )
    elif _has_bitmaps(problem):
        lists.forward(problem, _bitmaps(problem), policies, tile, statistics, outputs)


def backward(
    problem: "Problem",
    z: Tensor | None,
    statistics: Tensor,
    dz: Tensor,
    given: "Inputs",
    by_source: Grouping | None,
) -> list[Any]:
    """The gradients of those `given` that are not None."""
    if not dz.numel() or not len(problem.inputs.v):
        return [None if x is None else x.new_zeros(x.shape) for x in given]
    tile, policies = tile_of(problem, statistics), POLICIES[problem.settings.policy]
    # The long kernels go first, so that the host prepares the short ones while they run.
    shares = []
    if _has_bitmaps(problem) and tile.has_score:
        assert z is not None
        shares = tiles_backward.backward(problem, policies[0], z, statistics, dz.to(z.dtype))

    def new(x: Tensor | None, *rows: int) -> Any:
        """Hop sets add up their gradients from several kernels, so those are not rounded yet."""
        if x is None:
            return None
        return (statistics if tile.has_hops else x).new_empty(
            (*rows, *x.shape[1:]) if rows else x.shape
        )

    listed, walk = _lists(problem)
    means = statistics.new_empty(statistics.shape[:3]) if tile.has_score else None
    saved = lists_backward.Saved(z, statistics, dz, means, problem.sets.counts)
    dq, dk, dv = new(given.q, problem.sets.counts.numel()), new(given.k), new(given.v)
    others: list[Any] = [None] * 5
    jobs: list[Any] = []
    if tile.has_score or given.weight is not None:
        others, jobs = lists_backward.by_set(listed, walk, policies, tile, saved, given, dq)
    sources = _transposed(walk, len(dv)) if by_source is None else Walk(*by_source)
    jobs += lists_backward.by_source(listed, sources, policies, tile, saved, dk, dv)
    lists_backward.merge(jobs)
    if dq is not None and tile.has_hops:
        dq = dq.unflatten(0, problem.sets.counts.shape).sum(1)

    grads = [dq, dk, dv, *others]
    if _has_bitmaps(problem) and not tile.has_score:
        shares = [None, None, new(given.v)]
        lists_backward.by_source(problem, _bitmaps(problem), policies, tile, saved, None, shares[2])
    for index, share in enumerate(shares):
        into = grads[2 if index == 1 and dk is None else index]
        if share is not None and into is not None:
            into += share
    return grads


def _has_bitmaps(problem: "Problem") -> bool:
    return problem.sets.bitmaps is not None and len(problem.sets.bitmaps) > 0


def _lists(problem: "Problem") -> tuple["Problem", Walk]:
    """Hop sets are walked as edges are: with a relation for each entry, and -1 outside hop 1."""
    inputs, sets, labels, _ = problem
    if sets.bitmaps is None:
        return problem, Walk(sets.counts, sets.starts, sets.members, labels.edge_ids)
    counts = sets.counts.masked_fill(is_bitmap(sets.counts, len(inputs.v)), 0).flatten()
    if labels.edge_type is not None and labels.edge_starts is not None:
        edges = len(labels.edge_type)
        places = (sets.starts[:, 1] - labels.edge_starts).repeat_interleave(
            sets.counts[:, 1], output_size=edges
        )
        places += torch.arange(edges, device=places.device)
        types = places.new_full(sets.members.shape, -1).index_copy_(0, places, labels.edge_type)
        problem = problem._replace(labels=labels._replace(edge_type=types))
    return problem, Walk(counts, offsets(counts), sets.members, None)


def _bitmaps(problem: "Problem") -> Walk:
    counts, starts, _, bitmaps = problem.sets
    places = starts.where(is_bitmap(counts, len(problem.inputs.v)), len(bitmaps)).flatten()
    numbers = torch.arange(len(places), device=places.device)
    return Walk(
        None,
        None,
        None,
        None,
        bitmaps,
        places.new_empty(len(bitmaps) + 1).scatter_(0, places, numbers),
    )


def _transposed(walk: Walk, nodes: int) -> Walk:
    groups = torch.repeat_interleave(walk.counts.flatten(), output_size=len(walk.others))
    counts, starts, others, order = sort_edges(groups, walk.others, nodes)
    return Walk(counts, starts, others, order if walk.ids is None else walk.ids[order])
