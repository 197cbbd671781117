"""The contract of `radius` and `radius_graph`, on every kernel."""

import pytest
import torch
from scipy.spatial import cKDTree

import hopgt
from hopgt.ops.searches import neighbors
from tests.searches.knn_cases import CLOUDS


def assert_exact(name, device, *arguments, **options):
    moved = {id(x): x.to(device) for x in arguments if torch.is_tensor(x)}
    edges = getattr(hopgt, name)(*(moved.get(id(x), x) for x in arguments), **options)
    assert edges.is_contiguous()
    assert torch.equal(edges.cpu(), getattr(hopgt.reference, name)(*arguments, **options))
    return edges


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_point_at_distance_r_is_outside_and_the_nearest_are_kept(search_device, backend):
    x = torch.tensor([[0.0, 0], [3, 4], [0, 2], [1, 0], [0, -1]], device=search_device)
    with hopgt.use_backend(backend):
        assert hopgt.radius(x, x[:1], 5).tolist() == [[0] * 4, [0, 3, 4, 2]]
        assert hopgt.radius(x, x[:1], 5, max_num_neighbors=2)[1].tolist() == [0, 3]
        assert hopgt.radius_graph(x, 1.1).tolist() == [[3, 4, 0, 0], [0, 0, 3, 4]]
        assert hopgt.radius_graph(x, 0.5, loop=True).tolist() == [[0, 1, 2, 3, 4]] * 2
        assert hopgt.radius_graph(x, 0, loop=True).shape == (2, 0)
        assert hopgt.radius_graph(x, torch.inf).shape == (2, 20)
        assert hopgt.radius_graph(x, 9, max_num_neighbors=0).shape == (2, 0)
        for most in 4, 99:
            assert hopgt.radius(x[:0], x.repeat(9, 1), 1, None, None, most).shape == (2, 0)
            assert hopgt.radius(x, x[:0], 1, None, None, most).shape == (2, 0)


@pytest.mark.parametrize("cloud", CLOUDS)
def test_hard_clouds_at_a_distance_that_occurs(search_device, cloud):
    x = CLOUDS[cloud](120, 6)
    r = float(hopgt.reference.knn(x, x[1:2], 9, return_distance=True)[1][-1])
    assert_exact("radius_graph", search_device, x, r, max_num_neighbors=12)


@pytest.mark.parametrize(
    ("route", "cloud", "points", "width", "r"),
    [
        ("tree", "tenths", 1100, 2, 0.1),
        ("tree", "gaussian", 1100, 2, 0.3),
        ("all blocks", "grid", 700, 90, 10),
        ("cells", "far clusters", 1200, 40, 8),
        ("sparse", "words", 600, 300, 2),
    ],
)
def test_each_route(threads, routes, route, cloud, points, width, r):
    edges = assert_exact("radius_graph", "cpu", CLOUDS[cloud](points, width), r, loop=True)
    assert points < edges.size(1) <= 32 * points
    assert routes() == {route}


def test_the_tree_of_a_gpu(cuda_device):
    assert_exact("radius_graph", cuda_device, torch.randint(400, [600, 1]).float(), 2)


def test_crowded_queries_get_more_room_in_an_unsorted_batch(search_device):
    x = torch.randn(400, 3) * torch.tensor([0.01, 1, 1, 1, 1]).repeat(80)[:, None]
    edges = assert_exact(
        "radius_graph", search_device, x, 0.2, torch.randint(9, [400]) // 8, max_num_neighbors=2**62
    )
    assert edges[1].bincount().max() > 48


def test_it_finds_scipys_pairs():
    x = torch.rand(5000, 3).double()
    edges = hopgt.radius_graph(x, 0.1, max_num_neighbors=10**9)
    assert {(a, b) for a, b in edges.T.tolist() if a < b} == cKDTree(x).query_pairs(0.1)


def test_memory_follows_the_pairs_and_too_many_are_refused(monkeypatch):
    monkeypatch.setattr(neighbors, "memory_limit", lambda _: 20_000_000)
    x = torch.rand(20_000, 3)
    assert hopgt.radius_graph(x, 0.03, max_num_neighbors=10**6).size(1) > 20_000
    with pytest.raises(MemoryError, match=r"radius_graph: .* a smaller r"):
        hopgt.radius_graph(x, 2, max_num_neighbors=10**6)


@pytest.mark.parametrize("most", [8, 99])
def test_bad_input_names_its_cause(search_device, most):
    x, batch = (
        torch.randn(40, 2, device=search_device),
        torch.zeros(40, device=search_device).long(),
    )
    for r in -0.1, torch.nan:
        with pytest.raises(ValueError, match="radius: expected r to lie in"):
            hopgt.radius(x, x, r)
    with pytest.raises(ValueError, match="max_num_neighbors to be at least 0"):
        hopgt.radius_graph(x, 1, max_num_neighbors=-1)
    with pytest.raises(IndexError, match="batch to lie in"):
        hopgt.radius_graph(x, 1, batch + 2, max_num_neighbors=most, batch_size=2)
    x[1, 1] = torch.inf
    with pytest.raises(ValueError, match="x to be finite"):
        hopgt.radius_graph(x, 1, batch, max_num_neighbors=most)


@pytest.mark.parametrize("batch", [None, torch.arange(48) // 16])
def test_points_without_columns_are_all_at_distance_zero(batch):
    x = torch.empty(48, 0, dtype=torch.float64)
    expected = hopgt.reference.radius_graph(x, 1.0, batch, max_num_neighbors=33)
    assert expected.size(1) == 48 * (33 if batch is None else 15)
    assert torch.equal(hopgt.radius_graph(x, 1.0, batch, max_num_neighbors=33), expected)
    assert torch.equal(hopgt.knn_graph(x, 33, batch), expected)
