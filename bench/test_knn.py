"""KNN beside faiss, scikit-learn, SciPy and a matrix product with top-k.

hopgt's results must equal the reference on a sample of the queries. The peers round in float32, so
they only need to come close to its distances.
"""

from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.spatial import cKDTree
from sklearn.neighbors import NearestNeighbors

import hopgt
from bench.floor import Work
from hopgt import _native
from hopgt.data import read_tables
from tests.support import real_graph


class Search(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor | None = None  # None for `knn_graph`.
    sizes: tuple[int, ...] = ()  # Of the graphs of a batch.
    k: int = 16

    @property
    def queries(self):
        return self.x if self.y is None else self.y

    @property
    def peer_k(self):
        """In a self-search the peers find each point itself too."""
        return self.k + (self.y is None)

    def batch(self):
        sizes = torch.tensor(self.sizes, device=self.x.device)
        return torch.repeat_interleave(sizes) if self.sizes else None


def ragged():
    sizes = torch.randint(20, 401, (512,)).tolist()
    return Search(torch.randn(sum(sizes), 64), sizes=tuple(sizes))


def clusters():
    centres = 1000 * torch.randn(10, 64)
    return Search(centres[torch.randint(10, (10_000,))] + torch.randn(10_000, 64))


def gaussian(points, width, queries=None, k=16):
    def draw():
        return Search(torch.randn(points, width), queries and torch.randn(queries, width), k=k)

    return draw


def papers():
    return Search(read_tables(real_graph("dblp"))["paper"].x)


PRODUCT, PADDED = "product + top-k", "padded product + top-k"
DENSE = [PRODUCT, "faiss", "scikit-learn"]

# The input, the CPU's peers and the GPU's.
CASES = {
    "knn_graph, 20,000 x 128": (gaussian(20_000, 128), DENSE, [PRODUCT, "flashlib"]),
    "knn, 20,000 x 128": (gaussian(20_000, 128, 20_000), DENSE, [PRODUCT, "flashlib"]),
    "knn_graph, 512 graphs x 64": (ragged, ["faiss", PADDED], [PADDED]),
    "knn_graph, DBLP papers": (papers, ["scikit-learn on CSR"], [PRODUCT]),
    "knn_graph, 100,000 x 3": (gaussian(100_000, 3), ["SciPy cKDTree"], [PRODUCT, "flashlib"]),
    "knn_graph, 10,000 x 16": (gaussian(10_000, 16), DENSE, []),
    "knn_graph, 5,000 x 1,000": (gaussian(5000, 1000), DENSE, []),
    "knn_graph, 10,000 x 64, k = 300": (gaussian(10_000, 64, k=300), DENSE, []),
    "knn_graph, 10,000 x 64 in far clusters": (clusters, DENSE, []),
    "knn, 30 queries, 200,000 x 128": (gaussian(200_000, 128, 30), DENSE, [PRODUCT]),
    "knn_graph, 30 x 8": (gaussian(30, 8, k=4), [PRODUCT, "faiss"], []),
}


@cache
def load(case):
    torch.manual_seed(0)
    return CASES[case][0]()


# A contender prepares its input, and returns the function to time. That gives neighbours' indices,
# nearest first: a matrix, or one for each graph.


def with_hopgt(search):
    batch = search.batch()
    if search.y is None:
        return lambda: hopgt.knn_graph(search.x, search.k, batch)[0].view(-1, search.k)
    return lambda: hopgt.knn(search.x, search.y, search.k)[1].view(-1, search.k)


def with_product(search):
    x, k = search.x, search.peer_k
    rows = 8192 if x.is_cuda else 256  # On a CPU, a block of distances should stay in the cache.

    def run():
        norms = x.square().sum(1)
        blocks = (torch.addmm(norms, y, x.T, alpha=-2) for y in search.queries.split(rows))
        return torch.cat([block.topk(k, largest=False).indices for block in blocks])

    return run


def with_padded_product(search):
    sizes = torch.tensor(search.sizes, device=search.x.device)
    is_real = torch.arange(max(search.sizes), device=sizes.device) < sizes[:, None]

    def run():
        padded = search.x.new_zeros(*is_real.shape, search.x.shape[1])
        padded[is_real] = search.x
        norms = padded.square().sum(2).masked_fill_(~is_real, torch.inf)
        distances = torch.baddbmm(norms[:, None], padded, padded.mT, alpha=-2)
        return distances.topk(search.peer_k, largest=False).indices[is_real]

    return run


def with_faiss(search):
    faiss = pytest.importorskip("faiss")
    faiss.omp_set_num_threads(torch.get_num_threads())
    if not search.sizes:
        return lambda: faiss.knn(search.queries.numpy(), search.x.numpy(), search.peer_k)[1]
    graphs = [graph.numpy() for graph in search.x.split(search.sizes)]
    return lambda: np.concatenate([faiss.knn(x, x, search.peer_k)[1] for x in graphs])


def with_scikit_learn(search, layout=np.asarray):
    x, y = layout(search.x.numpy()), layout(search.queries.numpy())
    model = NearestNeighbors(n_neighbors=search.peer_k, n_jobs=torch.get_num_threads())
    return lambda: model.fit(x).kneighbors(y, return_distance=False)


def with_scipy(search):
    x, workers = search.x.numpy(), torch.get_num_threads()
    return lambda: cKDTree(x).query(x, search.peer_k, workers=workers)[1]


def with_flashlib(search):
    flash_knn = pytest.importorskip("flashlib").flash_knn
    return lambda: flash_knn(search.queries, search.x, search.peer_k)[1]


CONTENDERS = {
    "hopgt": with_hopgt,
    PRODUCT: with_product,
    PADDED: with_padded_product,
    "faiss": with_faiss,
    "scikit-learn": with_scikit_learn,
    "scikit-learn on CSR": lambda search: with_scikit_learn(search, scipy.sparse.csr_matrix),
    "SciPy cKDTree": with_scipy,
    "flashlib": with_flashlib,
}


def pairings(column):
    peers = {case: row[column] for case, row in CASES.items() if row[column]}
    return [(case, name) for case, names in peers.items() for name in ["hopgt", *names]]


def check(search, contender, found):
    """Compares the first queries, which lie in the first graph, with the reference."""
    x, y = search.x[: search.sizes[0]] if search.sizes else search.x, search.queries[:20]
    edges, distances = hopgt.reference.knn(x, y, search.peer_k, return_distance=True)
    found = torch.as_tensor(found[:20]).cpu().long()
    if contender != "hopgt":
        actual = (x[found] - y[:, None]).norm(dim=2).flatten()
        torch.testing.assert_close(actual, distances, rtol=0, atol=2e-3 * y.norm(dim=1).max())
        return
    for query, row in enumerate(edges[1].view(20, -1)):
        expected = row[row != query][: search.k] if search.y is None else row
        assert torch.equal(found[query], expected)


@pytest.mark.parametrize(("case", "contender"), pairings(1))
def test_cpu(measure, case, contender):
    search = load(case)
    check(search, contender, measure(case, contender, CONTENDERS[contender](search)))


@pytest.mark.skipif(
    "avx512" not in _native.INSTRUCTION_SETS, reason="AVX2 is the default or absent"
)
@pytest.mark.parametrize("case", CASES)
def test_cpu_without_avx512(measure, monkeypatch, case):
    monkeypatch.setattr(_native, "cpu", import_module("hopgt._native.avx2"))
    check(load(case), "hopgt", measure(f"{case}, AVX2", "hopgt", with_hopgt(load(case))))


def work(search):
    """One product for each pair that needs one, and a pass over the inputs and the edges."""
    x, queries = search.x, search.queries
    pairs = sum(size**2 for size in search.sizes) or len(x) * len(queries)
    is_self = search.y is None
    nbytes = x.nbytes + (0 if is_self else queries.nbytes) + 16 * search.k * len(queries)
    return Work(nbytes, tensor_flops=pairs * x.shape[1] * (1 if is_self else 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("case", "contender"), pairings(2))
def test_gpu(measure, gpu, case, contender, dtype):
    x, y, sizes, k = load(case)
    search = Search(x.to(gpu, dtype), None if y is None else y.to(gpu, dtype), sizes, k)
    found = measure(f"{case}, GPU, {dtype}", contender, CONTENDERS[contender](search), work(search))
    if contender == "hopgt" or dtype == torch.float32:  # In bfloat16 the peers miss neighbours.
        rounded = Search(
            search.x.cpu().float(), None if y is None else search.y.cpu().float(), sizes, k
        )
        check(rounded, contender, found)
