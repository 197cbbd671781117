"""Inputs that reach each CPU route: see `search_graph` in csrc/cpu/searches/knn/knn.cpp."""

import subprocess
import sys
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
import torch

import hopgt
from hopgt.data import read_tables
from hopgt.ops import gpu
from tests.searches.knn_cases import CLOUDS, assert_exact
from tests.support import ROOT, real_graph

# Points and width of a self-search. A hard cloud may make a route hand over to another.
ROUTES = {
    "tree": (1100, 2),
    "half the blocks": (3100, 6),
    "half a block": (400, 1000),
    "all blocks": (700, 90),
}
one_thread = pytest.mark.parametrize("threads", [1], indirect=True)  # Sharing blocks depends on it.


@cache
def case(cloud, points, width, cosine):
    """Features, some queries among them, and the reference's neighbours of those."""
    torch.manual_seed(0)
    x = CLOUDS[cloud](points, width)
    queries = torch.randperm(points)[:24]
    return x, queries, hopgt.reference.knn(x, x[queries], 7, cosine=cosine)[1].view(-1, 7)


def assert_sample_is_exact(x, queries, expected, cosine):
    k = expected.shape[1]
    found = hopgt.knn_graph(x, k, loop=True, cosine=cosine)[0].view(-1, k)
    assert torch.equal(found[queries], expected)
    return found


@pytest.mark.parametrize("cloud", [name for name in CLOUDS if "float64" not in name])
@pytest.mark.parametrize("route", ["tree", "half the blocks"])
@one_thread
def test_hard_clouds(instruction_set, threads, route, cloud):
    assert_sample_is_exact(*case(cloud, *ROUTES[route], False), False)


# Points, queries and width. Features of float32 that are not too large or small take these routes.
FLOAT_ROUTES = {
    "few points": (70, 150, 5),
    "few points, wide": (33, 100, 130),
    "few queries": (1500, 5, 19),
    "few queries, one": (1300, 1, 3),
    "few queries, along the rows": (1101, 7, 61),
    "few queries, one along the rows": (1070, 1, 37),
    "all blocks, then in float32": (400, 100, 133),
}


@one_thread
def test_each_shape_takes_the_route_that_it_is_named_for(instruction_set, threads, routes):
    for route, shape in ROUTES.items():
        hopgt.knn_graph(torch.randn(shape), 7, loop=True)
        assert routes() == {route}
    for route, (points, queries, width) in FLOAT_ROUTES.items():
        hopgt.knn(torch.randn(points, width), torch.randn(queries, width), 6)
        assert routes() == {route.split(",")[0]}, route


@one_thread
@pytest.mark.parametrize("cosine", [False, True])
def test_streamed_points(instruction_set, threads, routes, cosine):
    assert_exact("knn", "cpu", torch.randn(3100, 6), torch.randn(120, 6), 6, cosine=cosine)
    assert routes() == {"streamed points"}


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("cloud", [name for name in CLOUDS if "float64" not in name])
@pytest.mark.parametrize("route", FLOAT_ROUTES)
def test_hard_clouds_in_float32(instruction_set, route, cloud, cosine):
    points, queries, width = FLOAT_ROUTES[route]
    x, y = CLOUDS[cloud](points + queries, width).float().split([points, queries])
    assert_exact("knn", "cpu", x, y, 6, cosine=cosine)


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_few_queries_in_float64(instruction_set, routes, cloud, cosine):
    x, y = CLOUDS[cloud](303, 11).double().split([301, 2])
    assert_exact("knn", "cpu", x, y, 6, cosine=cosine)
    assert cloud != "gaussian" or routes() == {"few queries"}


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cloud", ["gaussian", "grid", "all scales", "words"])
@pytest.mark.parametrize("route", FLOAT_ROUTES)
def test_half_types(instruction_set, route, cloud, dtype, cosine):
    points, queries, width = FLOAT_ROUTES[route]
    features = CLOUDS[cloud](points + queries, width + 1).to(dtype).nan_to_num()
    x, y = features[:, 1:].split([points, queries])
    assert_exact("knn", "cpu", x, y, 6, cosine=cosine)
    assert_exact("knn", "cpu", x.contiguous(), y.float(), 6, cosine=cosine)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_one_query_in_more_points_than_a_cache_holds(instruction_set, dtype):
    assert_exact("knn", "cpu", *torch.randn(16_002, 133).to(dtype).split([16_001, 1]), 6)


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_a_small_self_search_of_wide_rows(instruction_set, routes, cloud, cosine):
    assert_exact("knn_graph", "cpu", CLOUDS[cloud](105, 450), 9, cosine=cosine)
    assert cloud != "gaussian" or routes() == {"half a block"}


@pytest.mark.parametrize("loop", [False, True])
def test_a_small_self_search_on_several_threads(threads, loop):
    assert_exact("knn_graph", "cpu", torch.randn(333, 128), torch.randint(40, [333]), loop=loop)


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("route", FLOAT_ROUTES)
@pytest.mark.parametrize("exponent", [-70, -45, -39, -29, 0, 39, 47, 58, 62])
def test_orders_that_float32_would_get_wrong(instruction_set, exponent, route, cosine):
    """The points are one row in many orders, so only rounding tells their distances apart."""
    points, queries, width = FLOAT_ROUTES[route]
    x = torch.rand(width)[torch.rand(points, width).argsort()]
    x *= 1 + 2**-23 * torch.randint(-2, 3, x.shape)
    y = torch.rand(queries, 1).expand(-1, width).contiguous()
    assert_exact("knn", "cpu", x * 2.0**exponent, y * 2.0**exponent, 6, cosine=cosine)


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize(("points", "queries"), [(40_000, 2), (15_000, 30), (90, 3000)])
def test_few_queries_or_few_points_on_several_threads(threads, routes, points, queries, cosine):
    x, y = CLOUDS["grid"](points, 16), torch.randn(queries, 16)
    assert_exact("knn", "cpu", x, y, 9, cosine=cosine)
    assert_exact("knn", "cpu", x[:, :7], y[:, :7], torch.randint(40, [queries]), cosine=cosine)
    assert routes() == {"few queries" if queries < points else "few points"}


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", ["x", "y"])
@pytest.mark.parametrize("shape", [*FLOAT_ROUTES.values(), (9000, 120, 8)], ids=str)
def test_every_route_notices_a_feature_that_is_not_finite(
    instruction_set, shape, name, bad, cosine
):
    points, queries, width = shape
    for place in 0, -1:
        features = {"x": torch.randn(points, width), "y": torch.zeros(queries, width)}
        features[name][place, place] = bad
        for dtype in torch.float32, torch.float64, torch.bfloat16:
            with pytest.raises(ValueError, match=f"{name} to be finite"):
                hopgt.knn(features["x"].to(dtype), features["y"].to(dtype), 2, cosine=cosine)


def test_sorted_batches_with_graphs_that_one_side_lacks(instruction_set):
    batch_x = torch.repeat_interleave(torch.tensor([3, 0, 1, 40, 1200, 0, 9, 2]))
    batch_y = torch.repeat_interleave(torch.tensor([0, 2, 5, 30, 3, 1, 0, 4, 6]))
    x, y = torch.randn(len(batch_x), 5), torch.randn(len(batch_y), 5)
    assert_exact("knn", "cpu", x, y, 4, batch_x, batch_y)
    assert_exact("knn_graph", "cpu", y, 4, batch_y)
    x[0, 0] = torch.nan  # In a graph without queries.
    with pytest.raises(ValueError, match="x to be finite"):
        hopgt.knn(x, y, 4, batch_x, batch_y)


@pytest.mark.slow
@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("cloud", CLOUDS)
@pytest.mark.parametrize("route", ROUTES)
@one_thread
def test_routes_agree_on_every_query(threads, route, cloud, cosine):
    x, queries, expected = case(cloud, *ROUTES[route], cosine)
    found = assert_sample_is_exact(x, queries, expected, cosine)
    assert torch.equal(hopgt.knn(x, x[queries], 7, cosine=cosine)[1].view(-1, 7), expected)
    assert torch.equal(hopgt.knn(x, x.clone(), 7, cosine=cosine)[1].view(-1, 7), found)


@pytest.mark.parametrize(
    ("cloud", "points", "width"),
    [("grid", 2100, 3), ("gaussian", 2000, 1000), ("grid", 6200, 9), ("word shares", 1500, 90)],
)
def test_threads(threads, cloud, points, width):
    x, queries, expected = case(cloud, points, width, False)
    assert_sample_is_exact(x, queries, expected, False)
    assert torch.equal(hopgt.knn(x, x[queries], 7)[1].view(-1, 7), expected)
    assert torch.equal(hopgt.knn(x, x[queries[:2]], 7)[1].view(-1, 7), expected[:2])


def test_graphs_of_all_sizes_in_one_batch(threads):
    sizes = torch.tensor([1, 1100, 0, 30, 2, 300, *range(40)])
    batch = torch.repeat_interleave(sizes)
    x, k = torch.randn(len(batch), 2), torch.randint(12, (len(batch),))
    assert_exact("knn_graph", "cpu", x, k, batch[torch.randperm(len(batch))])


@pytest.mark.parametrize("k", [1, 100, pytest.param(700, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("cloud", "width"), [("gaussian", 1), ("grid", 20), ("word shares", 64)])
def test_small_and_large_k(instruction_set, cloud, width, k):
    assert_exact("knn_graph", "cpu", CLOUDS[cloud](1025, width), k)


@pytest.mark.parametrize("cloud", ["gaussian", "grid", "duplicates", "all scales"])
def test_long_lists_with_ties(instruction_set, cloud):
    x = CLOUDS[cloud](2000, 6)
    assert_exact("knn", "cpu", x, x[:5], 900)


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("width", [2, 20])
def test_surplus_duplicates_leave_enough_for_the_largest_k(instruction_set, width, cosine):
    x, k = torch.randn(1100, width), torch.randint(4, (1100,))
    x[::2], x[1::8], k[[0, 1, 1097, 1098]] = 0, x[1].clone(), 90
    assert_exact("knn_graph", "cpu", x, k, cosine=cosine)


@pytest.mark.parametrize("cosine", [False, True])
def test_far_clusters_in_order_with_stragglers(instruction_set, cosine):
    x = torch.randn(1200, 9) + 1e4 * torch.randn(4, 9).repeat_interleave(300, dim=0)
    x[5::400] = torch.randn(3, 9)
    assert_exact("knn_graph", "cpu", x, 4, cosine=cosine)


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("width", [1, 2, 3, 33])
@pytest.mark.parametrize("radius", [1e-9, 1e-4, 1e-2, 1, 1e3])
def test_gaps_of_every_size_around_the_margin(search_device, radius, width, cosine):
    """Each query has a shell of points whose distances differ by 1e-9 to 1e-2 of its radius."""
    y = torch.randn(6, width, dtype=torch.float64)
    directions = torch.nn.functional.normalize(torch.randn(6, 50, width).double(), dim=2)
    thickness = torch.logspace(-7, 0, 6, dtype=torch.float64)[:, None, None]
    x = y[:, None] + radius * directions * (1 + thickness * torch.rand(6, 50, 1))
    assert_exact("knn", search_device, x.flatten(0, 1), y, 10, cosine=cosine)


TIES = """
import resource, torch, hopgt
x = torch.randint(2, (12_000, 16)).float() * torch.tensor([1.0] * 3 + [1e-30] * 13)
hopgt.knn_graph(x[:99], 4)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
hopgt.knn_graph(x, 4)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kilobytes on Linux")
def test_ties_do_not_make_memory_quadratic():
    # The filter cannot tell 18 million pairs apart, which would take 144 MB to list.
    command = [sys.executable, "-c", TIES]
    assert int(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout) < 30_000


def mirrored_pairs(pairs, width):
    """Rows (p, q) and (q, p), and whether an FMA would put some (q, p) nearer to the origin."""
    first = torch.rand(600, 2, dtype=torch.float64)

    def fused(p, q):
        return float(Fraction(p * p) + Fraction(q) ** 2)

    swaps = torch.tensor([fused(q, p) < fused(p, q) for p, q in first.tolist()])
    assert swaps.any()
    first = first[swaps.argsort(descending=True)[:pairs]]
    rows = torch.stack([first, first.flip(1)], dim=1).view(-1, 2)
    return torch.nn.functional.pad(rows, (0, width - 2))


@pytest.mark.parametrize(
    ("pairs", "queries", "width", "route"),
    [
        (12, 9, 2, "direct"),
        (12, 9, 16, "direct"),
        (600, 1, 2, "few queries"),
        (600, 1, 16, "few queries"),
        (600, 9, 16, "all blocks"),
        (600, 512, 2, "tree"),
        (600, 70, 256, "sparse"),
    ],
)
def test_no_product_is_fused(search_device, routes, pairs, queries, width, route):
    x = mirrored_pairs(pairs, width).to(search_device)
    k = torch.ones(queries, dtype=torch.int64, device=search_device)
    k[0] = count = min(200, 2 * pairs)
    found = hopgt.knn(x, x.new_zeros(queries, width), k)[1, :count].view(-1, 2)
    assert torch.equal(found[:, 0] + 1, found[:, 1])
    assert routes() == (set() if gpu.runs_on(search_device) else {route})


@pytest.mark.slow
@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("name", ["dblp", "acm", "acm-hgb"])
def test_real_features(name, cosine):
    features = read_tables(real_graph(name)).collect("x")
    for x in features.values():
        queries = torch.randperm(len(x))[:16]
        expected = hopgt.reference.knn(x, x[queries], 16, cosine=cosine)[1].view(len(queries), -1)
        found = assert_sample_is_exact(x, queries, expected, cosine)
        assert torch.equal(hopgt.knn(x.to_sparse(), x, 16, cosine=cosine)[1].view_as(found), found)


@pytest.mark.slow
def test_a_row_past_element_2_to_the_31(instruction_set):
    # Only the rows' own pages are ever touched.
    storage = torch.from_numpy(np.zeros(2**31 + 2**27, dtype="float32"))
    x = storage.as_strided((33, 8), (2**26 + 2**20, 1)).copy_(torch.randn(33, 8))
    assert torch.equal(hopgt.knn_graph(x, 3), hopgt.reference.knn_graph(x.contiguous(), 3))


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize(("dimensions", "width"), [(2, 10), (2, 32), (14, 14)])
def test_the_points_decide_whether_the_tree_is_taken(threads, routes, dimensions, width, cosine):
    x = torch.randn(9000, dimensions) @ torch.linalg.qr(torch.randn(width, dimensions)).Q.T + 1
    x[::7] = x[1::7]
    queries = torch.randperm(9000)[:24]
    expected = hopgt.reference.knn(x, x[queries], 7, cosine=cosine)[1].view(-1, 7)
    assert_sample_is_exact(x, queries, expected, cosine)
    assert ("tree" in routes()) == (dimensions == 2)


def clusters(cloud, points, width):
    """Twelve far copies of a cloud, with some rows that belong to none."""
    x = CLOUDS[cloud](points, width).double()
    scale = x.abs().max().clamp(min=1e-300) * 30
    x += scale * torch.randn(12, width).double()[torch.randint(12, [points])]
    x[3::150] = scale * torch.randn_like(x[3::150])
    return x


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("cloud", ["gaussian", "grid", "tenths", "huge float64", "tiny float64"])
def test_cells_skip_far_clusters(threads, routes, cloud, cosine):
    x, k = clusters(cloud, 1500, 34), torch.randint(9, [1500])
    x[7], k[:4] = 0, 300  # Past their own cluster.
    assert_exact("knn_graph", "cpu", x, k, cosine=cosine)
    assert_exact("knn", "cpu", x[300:], x[:300], k[:300], cosine=cosine)
    assert routes() == {"cells"}


def test_cells_that_touch(instruction_set, routes):
    x = torch.rand(3000, 2) @ torch.randn(2, 40) + 1e3
    assert_exact("knn_graph", "cpu", x, 12)
    assert routes() == {"cells"}


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("cloud", ["words", "word shares", "weighted words"])
@pytest.mark.parametrize("scale", [1, 2**-38, 2**-60, 3e10])
def test_common_words(instruction_set, routes, cloud, scale, cosine):
    x = CLOUDS[cloud](900, 120) * scale
    x[::11], x[1::50] = 0, x[1::50] * 1000
    assert_exact(
        "knn_graph", "cpu", x.to_sparse(), 3, (torch.arange(900) > 70).long(), cosine=cosine
    )
    assert routes() == {"sparse"}
