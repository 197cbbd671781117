"""`radius_graph` and `fps`, beside SciPy, fpsample and plain torch."""

import math
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from scipy.spatial import cKDTree

import hopgt
from bench import cases
from bench.cases import sweep
from bench.floor import Work

PAIRS, MASK, LOOP, FPSAMPLE = "SciPy query_pairs", "cdist and a mask", "a loop in torch", "fpsample"


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    points: int  # Of each graph, in the unit cube.
    graphs: int = 1
    width: int = 3
    neighbors: int = 16  # About how many lie within the radius.
    most: int = 1000
    ratio: float = 0.125


def clouds(case):
    torch.manual_seed(0)
    x = torch.rand(case.graphs, case.points, case.width).to(case.device)
    batch = torch.arange(case.graphs, device=x.device).repeat_interleave(case.points)
    return x, batch if case.graphs > 1 else None


RADIUS = {
    "100,000 × 3": Case(points=100_000, peers=(PAIRS,), headline=True),
    "100,000 × 3, 100 neighbours": Case(points=100_000, neighbors=100, peers=(PAIRS,)),
    "64 clouds of 1,024": Case(points=1024, graphs=64, most=64, peers=(PAIRS, MASK)),
    "4,000 molecules of 20": Case(points=20, graphs=4000, neighbors=8, most=32, peers=(MASK,)),
    "GPU, a million × 3": Case(points=10**6, most=64, device="cuda"),
    "GPU, 64 clouds of 1,024": Case(points=1024, graphs=64, most=64, peers=(MASK,), device="cuda"),
}


@sweep("radius_graph", RADIUS)
def test_radius(case, contender, measure):
    x, batch = clouds(case)
    r = (case.neighbors / case.points * 3 / (4 * math.pi)) ** (1 / 3)

    def ours():
        return hopgt.radius_graph(x.flatten(0, 1), r, batch, max_num_neighbors=case.most)

    edges = ours()
    if contender == PAIRS:
        trees = partial(map, partial(cKDTree, balanced_tree=False), x.numpy())
        found = measure(lambda: [tree.query_pairs(r, output_type="ndarray") for tree in trees()])
        assert 2 * sum(map(len, found)) == edges.size(1)
    elif contender == MASK:
        found = measure(lambda: (torch.cdist(x, x) < r).nonzero())
        assert len(found) - x[..., 0].numel() == pytest.approx(edges.size(1), rel=1e-3)
    else:
        measure(ours, Work(x.nbytes + edges.nbytes))
        expected = hopgt.reference.radius(x[0], x[0, :1], r, max_num_neighbors=case.most)[1, 1:]
        assert torch.equal(edges[0, edges[1] == 0], expected)


FPS = {
    "2,000 of 16,000 points": Case(points=16_000, peers=(LOOP, FPSAMPLE), headline=True),
    "half of 32 clouds of 1,024": Case(points=1024, graphs=32, ratio=0.5, peers=(LOOP, FPSAMPLE)),
    "10,000 of a million points": Case(points=10**6, ratio=0.01, peers=(FPSAMPLE,)),
    "500 of 4,000 × 64": Case(points=4000, width=64, peers=(LOOP,)),
    "GPU, 2,000 of 16,000": Case(points=16_000, peers=(LOOP,), device="cuda"),
    "GPU, half of 32 clouds": Case(points=1024, graphs=32, ratio=0.5, peers=(LOOP,), device="cuda"),
}


def with_a_loop(x, count):
    graphs = torch.arange(len(x), device=x.device)
    picks, distances = [torch.zeros_like(graphs)], torch.full_like(x[..., 0], torch.inf)
    for _ in range(count - 1):
        distances = distances.minimum((x - x[graphs, picks[-1], None]).square().sum(2))
        picks.append(distances.argmax(1))
    return torch.stack(picks, 1)


@sweep("fps", FPS)
def test_fps(case, contender, measure):
    (x, batch), count = clouds(case), round(case.points * case.ratio)
    first = hopgt.reference.fps(x[0], None, 4.5 / case.points, False).tolist()
    if contender == FPSAMPLE:
        sample = pytest.importorskip("fpsample").bucket_fps_kdline_sampling
        height = max(3, case.points.bit_length() - 7)
        found = measure(lambda: [sample(rows, count, height) for rows in x.numpy()])
        assert len(set(found[0])) == count  # It starts elsewhere.
    elif contender == LOOP:
        assert measure(lambda: with_a_loop(x, count))[0, :5].tolist() == first
    else:
        found = measure(
            lambda: hopgt.fps(x.flatten(0, 1), batch, case.ratio, False), Work(x.nbytes)
        )
        assert found[:5].tolist() == first
