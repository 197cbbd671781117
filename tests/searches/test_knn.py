"""The contract of `knn` and `knn_graph`, on every kernel."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import NearestNeighbors

import hopgt
from tests.searches.knn_cases import CLOUDS, assert_exact


@pytest.fixture(params=["native", "reference"])
def device(request, search_device):
    """Results that are known beforehand test the reference too."""
    with hopgt.use_backend(request.param):
        yield search_device


def neighbors_of(edges, centre):
    return edges[0, edges[1] == centre].tolist()


def test_equal_points_rank_by_index(device):
    edges = hopgt.knn_graph(torch.ones(4, 2, device=device), 2)
    assert edges.tolist() == [[1, 2, 0, 2, 0, 1, 0, 1], [0, 0, 1, 1, 2, 2, 3, 3]]


def test_an_offset_cancels_nothing(device):
    x = 1e6 + torch.tensor([[0.0], [3.0], [1.0]], device=device)
    assert hopgt.knn_graph(x, 1)[0].tolist() == [2, 2, 0]


def test_far_points_are_found(device):
    x = torch.tensor([[0, 0], [1e5, 1e5]], device=device)
    assert hopgt.knn(x, torch.ones(1, 2, device=device), 2).tolist() == [[0, 0], [0, 1]]


def test_cosine(device):
    x = torch.tensor([[-1.0, -1], [-1, 1], [1, -1], [1, 1]], device=device)
    assert neighbors_of(hopgt.knn_graph(x, 2, cosine=True), 1) == [0, 3]


@pytest.mark.parametrize("scale", [1, 1e-320, 1e-200, 1e307])
def test_cosine_ignores_scale_and_is_one_for_a_zero_vector(device, scale):
    x = torch.tensor([[-3, 0], [0, 0], [3, 4], [2, 0]], dtype=torch.float64, device=device) * scale
    edges, distances = hopgt.knn(x, x[[3, 1]], 4, cosine=True, return_distance=True)
    assert edges[1].tolist() == [3, 2, 1, 0, 0, 1, 2, 3]
    assert distances.tolist() == pytest.approx([0, 0.4, 1, 2, 1, 1, 1, 1])


@pytest.mark.parametrize(
    ("batch", "k", "expected"),
    [
        ([0, 1, 1, 1], 5, [[2, 3, 1, 3, 2, 1], [1, 1, 2, 2, 3, 3]]),
        ([0, 2], 1, [[], []]),
        ([0, 1, 1, 0], 1, [[3, 2, 1, 0], [0, 1, 2, 3]]),
        ([2**62 + 1, 2**62, 2**62], 1, [[2, 1], [1, 2]]),
    ],
    ids=["short", "gaps", "unsorted", "huge numbers"],
)
def test_batches(device, batch, k, expected):
    x = torch.arange(len(batch), device=device).float()[:, None]
    assert hopgt.knn_graph(x, k, torch.tensor(batch, device=device)).tolist() == expected


@pytest.mark.parametrize("k", [101, 2**63 - 1])
def test_k_has_no_cap(device, k):
    assert hopgt.knn_graph(torch.randn(102, 3, device=device), k).shape == (2, 10_302)


def test_empty_input(device):
    none, some = torch.empty(0, 3, device=device), torch.randn(5, 3, device=device)
    no_batch = torch.empty(0, dtype=torch.int64, device=device)
    for edges in (
        hopgt.knn_graph(none, 2),
        hopgt.knn_graph(none, no_batch, no_batch),
        hopgt.knn_graph(some, 0),
        hopgt.knn(none, some, 2),
        hopgt.knn(some, none, 2, None, no_batch),
    ):
        assert (edges.shape, edges.dtype) == ((2, 0), torch.int64)


def test_loop_flow_and_distances(device):
    x = torch.tensor([[0.0, 0], [3, 4], [3, 5]], device=device, requires_grad=True)
    edges, distances = hopgt.knn_graph(
        x, 2, loop=True, flow="target_to_source", return_distance=True
    )
    assert edges.tolist() == [[0, 0, 1, 1, 2, 2], [0, 1, 1, 2, 2, 1]]
    assert distances.tolist() == [0, 5, 0, 1, 0, 1]
    assert not distances.requires_grad


def test_a_vector_is_points_on_a_line(device):
    x = torch.tensor([0.0, 3, 1], device=device)
    assert hopgt.knn_graph(x, 1)[0].tolist() == [2, 2, 0]


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_hard_clouds(search_device, cloud, cosine):
    x = CLOUDS[cloud](150, 40)
    assert_exact("knn_graph", search_device, x, 5, cosine=cosine)


@pytest.mark.parametrize("size", [15, 16, 17, 24, 25, 31, 32, 33, 63, 64, 65, 127, 128, 129])
def test_tile_edges(search_device, size):
    x, y = torch.randn(size, 7), torch.randn(size, 7)
    assert_exact("knn", search_device, x, y, 3)
    assert_exact("knn", search_device, torch.randn(40, size), torch.randn(5, size), 3)
    assert_exact("knn", search_device, torch.randn(140, 3), torch.randn(5, 3), size)


@given(
    rows=st.tuples(st.integers(0, 200), st.integers(0, 40), st.integers(0, 70)),
    graphs=st.integers(1, 5),
    k=st.one_of(st.none(), st.integers(0, 40)),
    cloud=st.sampled_from(["gaussian", "grid", "word shares", "weighted words"]),
    switches=st.tuples(*[st.booleans()] * 4),
)
def test_any_options(search_device, rows, graphs, k, cloud, switches):
    (points, queries, width), (cosine, is_sorted, is_sparse, loop) = rows, switches
    torch.manual_seed(points)
    x, y = CLOUDS[cloud](points, width), CLOUDS[cloud](queries, width)
    x = x.to_sparse() if is_sparse else x
    batch_x, batch_y = torch.randint(graphs, (points,)), torch.randint(graphs + 1, (queries,)).int()
    if is_sorted:
        batch_x, batch_y = batch_x.sort().values, batch_y.sort().values
    k_x, k_y = (torch.randint(20, (size,)) if k is None else k for size in (points, queries))
    assert_exact("knn", search_device, x, y, k_y, batch_x, batch_y, cosine)
    assert_exact("knn_graph", search_device, x, k_x, batch_x, loop, cosine=cosine)


def test_one_tensor_in_two_batches(search_device):
    x, batch = torch.randn(80, 4), torch.arange(80) // 50
    assert_exact("knn", search_device, x, x, 3, batch, batch.flip(0))
    assert_exact("knn", search_device, x, x, 3, None, batch)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes(search_device, dtype):
    x = torch.randn(70, 9).to(dtype)
    assert_exact("knn_graph", search_device, x, 4)
    with torch.autocast(search_device.type, torch.bfloat16):
        assert_exact("knn", search_device, x, torch.randn(10, 9), 4)


def test_strides(search_device):
    k = torch.randint(6, (140,))[::2]
    for x in (torch.randn(70, 9)[:, 2:5], torch.randn(3, 70).T, torch.randn(3).expand(70, 3)):
        assert_exact("knn_graph", search_device, x, k, (torch.arange(140) // 90)[::2])


def test_parameters_slices_vectors_and_other_dtypes(instruction_set):
    x, batch = torch.randn(70, 9), torch.arange(70) // 30
    for rows in torch.nn.Parameter(x), x[:, 2:5], x.T.contiguous().T, x[:, 0], x.half(), x.double():
        assert_exact("knn", "cpu", rows, rows[:2], 3)
        assert_exact("knn_graph", "cpu", rows, 3, batch.int(), batch_size=3)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_layouts(search_device, layout):
    x = CLOUDS["weighted words"](90, 200)
    assert_exact("knn_graph", search_device, x.to_sparse(layout=layout), 4)
    assert_exact("knn", search_device, x, x[:9].half().to_sparse(layout=layout), 4)


def test_hashed_features_are_not_made_dense(search_device):
    rows, columns = [0, 1, 2, 2, 2], [7, 2**40, 7, 7, 2**41]
    x = torch.sparse_coo_tensor(
        [rows, columns], [2.0, 1, 1, 1, 1], (3, 2**42), check_invariants=True
    )
    assert hopgt.knn_graph(x.to(search_device), 1)[0].tolist() == [2, 0, 0]


@pytest.mark.parametrize("width", [3, 48])
def test_agrees_with_faiss_and_scikit_learn(width):
    faiss = pytest.importorskip("faiss")
    x, y = torch.randn(3000, width), torch.randn(600, width)
    ours, distances = hopgt.knn(x, y, 9, return_distance=True)
    ours, distances = ours[1].view(-1, 9), distances.view(-1, 9)
    # Their float32 sums may swap neighbours that all but tie.
    is_clear = (distances.square().diff(dim=1) > 1e-5 * width).all(dim=1)
    assert is_clear.float().mean() > 0.9
    by_faiss = torch.from_numpy(faiss.knn(y.numpy(), x.numpy(), 8)[1])
    assert torch.equal(ours[is_clear, :8], by_faiss[is_clear])
    for metric in ("euclidean", "cosine"):
        search = NearestNeighbors(n_neighbors=8, metric=metric).fit(x.double().numpy())
        expected = torch.from_numpy(search.kneighbors(y.double().numpy())[1])
        assert torch.equal(hopgt.knn(x, y, 8, cosine=metric == "cosine")[1].view(-1, 8), expected)


X, BATCH = torch.zeros(4, 3), torch.tensor([0, 0, 1, 1])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X.log()}, ValueError, "x to be finite, got -inf"),
        ({"y": X / X}, ValueError, "y to be finite, got nan"),
        ({"x": (1 / X).half().to_sparse()}, ValueError, "x to be finite, got inf"),
        ({"y": X / X, "k": 0}, ValueError, "y to be finite"),
        ({"k": -1}, ValueError, "k to be at least 0, got -1"),
        ({"k": -BATCH}, ValueError, "k to be at least 0, got -1"),
        ({"k": BATCH[:3]}, ValueError, r"k to have shape \[4\], got \[3\]"),
        ({"k": 1.5}, TypeError, "k to be an integer"),
        ({"y": X[:, :2]}, ValueError, r"y to have shape \[N, 3\], got \[4, 2\]"),
        ({"x": X[None]}, ValueError, r"x to have shape \[N, D\]"),
        ({"x": X.long()}, TypeError, "x to have dtype"),
        ({"x": X.numpy()}, TypeError, "x to be a tensor, got ndarray"),
        ({"y": X.to("meta")}, ValueError, "y to be on the device of x"),
        ({"batch_y": BATCH.to("meta")}, ValueError, "batch_y to be on the device of x"),
        ({"batch_x": BATCH[:3]}, ValueError, r"batch_x to have shape \[4\], got \[3\]"),
        ({"batch_x": BATCH.float()}, TypeError, "batch_x to have dtype"),
        ({"batch_x": -BATCH}, IndexError, "batch_x to be non-negative"),
        ({"batch_y": BATCH, "batch_size": 1}, IndexError, r"batch_y to lie in \[0, 1\)"),
        ({"batch_x": BATCH, "batch_y": BATCH, "batch_size": 1}, IndexError, r"lie in \[0, 1\)"),
        ({"batch_x": BATCH - 1, "batch_y": BATCH}, IndexError, "batch_x to be non-negative"),
        ({"batch_x": BATCH, "batch_y": BATCH[1:]}, ValueError, r"batch_y to have shape \[4\]"),
        ({"batch_size": -1}, ValueError, "batch_size to be at least 0"),
        ({"k": 2**63}, ValueError, "k to be at most"),
        ({"x": X.to(torch.complex64)}, TypeError, "x to have dtype"),
        ({"x": X[:1].expand(2**31, 3)}, ValueError, "rows of x to be at most"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=f"knn: expected .*{message}"):
        hopgt.knn(**{"x": X, "y": X.clone(), "k": 2} | changes)


def test_bad_flow():
    with pytest.raises(ValueError, match=r"knn_graph: expected flow .* got 'up'"):
        hopgt.knn_graph(X, 1, flow="up")


def test_a_result_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="smaller k"):
        hopgt.knn_graph(torch.zeros(10**6, 1), 10**6)


def test_inside_a_compiled_function():
    x = torch.randn(30, 4)
    compiled = torch.compile(lambda x: hopgt.knn_graph(x * 2, 3) + 1, backend="eager")
    assert torch.equal(compiled(x), hopgt.reference.knn_graph(x, 3) + 1)
