"""KNN beside faiss, scikit-learn, SciPy and a matrix product with top-k.

hopgt's results must equal the reference on a sample of the queries. The peers round in float32, so
they only need to come close to its distances.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.spatial import cKDTree
from sklearn.neighbors import NearestNeighbors

import hopgt
from bench.floor import Work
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


CASES = {
    "knn_graph, 20,000 x 128": lambda: Search(torch.randn(20_000, 128)),
    "knn, 20,000 x 128": lambda: Search(*torch.randn(2, 20_000, 128)),
    "knn_graph, 512 graphs x 64": ragged,
    "knn_graph, DBLP papers": lambda: Search(read_tables(real_graph("dblp"))["paper"].x),
    "knn_graph, 100,000 x 3": lambda: Search(torch.randn(100_000, 3)),
}


@cache
def load(case):
    torch.manual_seed(0)
    return CASES[case]()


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
    "product + top-k": with_product,
    "padded product + top-k": with_padded_product,
    "faiss": with_faiss,
    "scikit-learn": with_scikit_learn,
    "scikit-learn on CSR": lambda search: with_scikit_learn(search, scipy.sparse.csr_matrix),
    "SciPy cKDTree": with_scipy,
    "flashlib": with_flashlib,
}
DENSE_PEERS = ["product + top-k", "faiss", "scikit-learn"]
CPU_PEERS = [
    DENSE_PEERS,
    DENSE_PEERS,
    ["faiss", "padded product + top-k"],
    ["scikit-learn on CSR"],
    ["SciPy cKDTree"],
]
GPU_PEERS = [
    ["product + top-k", "flashlib"],
    ["product + top-k", "flashlib"],
    ["padded product + top-k"],
    ["product + top-k"],
    ["product + top-k", "flashlib"],
]


def pairings(peers):
    return [
        (case, name) for case, names in zip(CASES, peers, strict=True) for name in ["hopgt", *names]
    ]


def check(search, contender, found):
    """Compares the first queries, which lie in the first graph, with the reference."""
    x, y = search.x[: search.sizes[0]] if search.sizes else search.x, search.queries[:20]
    edges, distances = hopgt.reference.knn(x, y, search.peer_k, return_distance=True)
    found = torch.as_tensor(found[:20]).cpu().long()
    if contender != "hopgt":
        actual = (x[found] - y[:, None]).norm(dim=2).flatten()
        torch.testing.assert_close(actual, distances, rtol=1e-3, atol=1e-2)
        return
    for query, row in enumerate(edges[1].view(20, -1)):
        expected = row[row != query][: search.k] if search.y is None else row
        assert torch.equal(found[query], expected)


@pytest.mark.parametrize(("case", "contender"), pairings(CPU_PEERS))
def test_cpu(measure, case, contender):
    search = load(case)
    check(search, contender, measure(case, contender, CONTENDERS[contender](search)))


def work(search):
    """One product for each pair that needs one, and a pass over the inputs and the edges."""
    x, queries = search.x, search.queries
    pairs = sum(size**2 for size in search.sizes) or len(x) * len(queries)
    is_self = search.y is None
    nbytes = x.nbytes + (0 if is_self else queries.nbytes) + 16 * search.k * len(queries)
    return Work(nbytes, tensor_flops=pairs * x.shape[1] * (1 if is_self else 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("case", "contender"), pairings(GPU_PEERS))
def test_gpu(measure, gpu, case, contender, dtype):
    x, y, sizes, k = load(case)
    search = Search(x.to(gpu, dtype), None if y is None else y.to(gpu, dtype), sizes, k)
    found = measure(f"{case}, GPU, {dtype}", contender, CONTENDERS[contender](search), work(search))
    if contender == "hopgt" or dtype == torch.float32:  # In bfloat16 the peers miss neighbours.
        rounded = Search(
            search.x.cpu().float(), None if y is None else search.y.cpu().float(), sizes, k
        )
        check(rounded, contender, found)
