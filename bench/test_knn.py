"""KNN beside faiss, k-d trees, sparse products and a matrix product with top-k.

hopgt's results must equal the reference on a sample of the queries. The peers round in float32, so
they only need to come close to its distances.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from scipy.spatial import cKDTree
from sklearn.neighbors import NearestNeighbors
from torch_geometric.data import Data

import hopgt
from bench import cases
from bench.cases import GPU_TYPES, HALF_TYPES, sweep
from bench.floor import Work
from hopgt.data import read_tables
from tests.support import nycflights13, real_graph

PRODUCT, PADDED, FAISS = "product + top-k", "padded product + top-k", "faiss"
SKLEARN, SKLEARN_CSR, TREE = "scikit-learn", "scikit-learn on CSR", "SciPy cKDTree"
PYKDTREE, NANOFLANN, IVF, TOP_N = "pykdtree", "pynanoflann", "faiss IVF", "sparse_dot_topn"
DENSE = (PRODUCT, FAISS)
INDEXED = (
    "DBLP",
    "words",
    "surface",
    "flights",
    "200 clusters",
    "Zipf words",
)  # An index skips most of their pairs.
CHECKED_QUERIES = 12


def flights(rows, width):
    """nycflights13's first complete rows and numeric columns, standardised."""
    table = pandas.read_csv(nycflights13() / "flights.csv.zip").drop(columns="year")
    x = torch.tensor(table.select_dtypes("number").dropna().to_numpy()[:rows, :width]).float()
    return ((x - x.mean(0)) / x.std(0)).contiguous()


def zipf_words(rows, width):
    """Ten draws a row."""
    words = torch.multinomial(1 / torch.arange(1, width + 1), 10 * rows, replacement=True)
    places = torch.stack([torch.arange(10 * rows) // 10, words])
    return torch.sparse_coo_tensor(
        places, torch.ones(10 * rows), (rows, width), check_invariants=True
    ).coalesce()


DISTRIBUTIONS = {
    "flights": flights,
    "Zipf words": zipf_words,
    "200 clusters": lambda n, d: (
        3 * torch.randn(200, d)[torch.randint(200, [n])] + torch.randn(n, d)
    ),
    "Gaussian": torch.randn,
    "far clusters": lambda n, d: (
        1000 * torch.randn(10, d)[torch.randint(10, [n])] + torch.randn(n, d)
    ),
    "heavy tails": lambda n, d: torch.randn(n, d) * (2 * torch.randn(n, 1)).exp(),
    "low rank": lambda n, d: torch.randn(n, 3) @ torch.randn(3, d),
    "duplicates": lambda n, d: torch.randn(50, d)[torch.randint(50, [n])],
    "bits": lambda n, d: torch.randint(2, [n, d]).float(),
    "words": lambda n, d: (torch.rand(n, d) < 0.02).float(),
    "DBLP": lambda n, d: read_tables(real_graph("dblp"))["paper"].x,
    "surface": lambda n, d: (2 * torch.rand(n, 3) @ torch.randn(3, d) + torch.randn(d)).sin(),
}


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    peers: tuple[str, ...] = DENSE
    distribution: str = "Gaussian"
    points: int = 6000
    width: int = 64
    queries: int | None = None  # None for `knn_graph`.
    graphs: tuple[int, int, int] | None = None  # How many, and their least and most points.
    k: int = 16
    cosine: bool = False
    strided: bool = False
    transform: bool = False


LARGE = Case(points=20_000, width=128, peers=(*DENSE, SKLEARN))
RAGGED = Case(graphs=(512, 20, 400), peers=(FAISS, PADDED))
PAPERS = Case(distribution="DBLP", peers=(TOP_N,), cosine=True)
CLOUD = Case(points=100_000, width=3, peers=(NANOFLANN, PYKDTREE))
TINY = Case(points=30, width=8, k=4, peers=(PRODUCT, FAISS, TREE))
CASES = {
    "20,000 × 128": replace(LARGE, headline=True),
    "20,000 × 128, as many other queries": replace(LARGE, queries=20_000, headline=True),
    "512 graphs of 20 to 400 × 64": replace(RAGGED, headline=True),
    "DBLP's papers, 14,328 × 4,231 words": replace(PAPERS, headline=True),
    "100,000 × 3": replace(CLOUD, headline=True),
    "262,000 flights × 10": replace(
        CLOUD, distribution="flights", points=262_000, width=10, headline=True
    ),
    "200,000 × 64 in 200 clusters": Case(
        distribution="200 clusters", points=200_000, peers=(IVF,), headline=True
    ),
    "100,000 rows of 10 Zipf words": replace(
        PAPERS, distribution="Zipf words", points=100_000, width=30_000, headline=True
    ),
    "200,000 on a 3-D surface × 16": replace(
        CLOUD, distribution="surface", points=200_000, width=16, headline=True
    ),
    "base: 6,000 × 64, k = 16": Case(peers=LARGE.peers),
    "tiny: 30 × 8, k = 4": TINY,
    "tiny: 5 queries in 100 × 8": replace(TINY, points=100, queries=5),
    "tiny: 8 graphs of 10 to 40 × 8": replace(TINY, graphs=(8, 10, 40), peers=(FAISS, PADDED)),
    "tiny: 1 query in 50 × 8": replace(TINY, points=50, queries=1),
    "tiny: 1 query in 50 × 64": replace(TINY, points=50, width=64, queries=1),
    "300 × 64": Case(points=300),
    "200 × 768": Case(points=200, width=768),
    "1 query in 1,000 × 128": Case(points=1000, width=128, queries=1),
    "1 query in 1,000 × 128, bfloat16": Case(
        points=1000, width=128, queries=1, dtype=torch.bfloat16
    ),
    "4 queries in 1,000 × 128": Case(points=1000, width=128, queries=4),
    "4,000 graphs of 10 to 40 × 3, k = 6": replace(RAGGED, graphs=(4000, 10, 40), width=3, k=6),
    "1 query in 200,000 × 128": replace(LARGE, points=200_000, queries=1),
    "1 query in 200,000 × 128, bfloat16": Case(
        points=200_000, width=128, queries=1, dtype=torch.bfloat16
    ),
    "30 queries in 200,000 × 128": replace(LARGE, points=200_000, queries=30),
    "30 queries in 200,000 × 3": Case(points=200_000, width=3, queries=30, peers=(*DENSE, TREE)),
    "50,000 queries in 100 × 64, k = 1": Case(points=100, queries=50_000, k=1),
    **{f"width {width}": Case(width=width, peers=(TREE, PRODUCT)) for width in (1, 7)},
    **{f"width {width}": Case(width=width) for width in (16, 48, 100, 256)},
    "3,000 × 1,000": Case(points=3000, width=1000),
    **{f"k = {k:,}": Case(k=k, peers=LARGE.peers) for k in (1, 100, 1000)},
    "cosine": Case(cosine=True),
    **{name: Case(distribution=name) for name in ("far clusters", "heavy tails", "duplicates")},
    "low rank": Case(distribution="low rank", peers=(*DENSE, TREE)),
    "ties: random bits": Case(distribution="bits"),
    "2 % of 500 words": Case(distribution="words", width=500, peers=(PRODUCT, SKLEARN_CSR)),
    **{name: Case(dtype=dtype) for name, dtype in HALF_TYPES.items()},
    "float64": Case(dtype=torch.float64),
    "strided": Case(strided=True),
    "one thread": Case(threads=1),
    "AddKNNGraph, base": Case(transform=True),
}
# Fewer points should never take markedly longer, wherever the route changes.
CASES |= {
    f"sizes: {name}, {points:,} × {width}": Case(
        distribution=name, points=points, width=width, peers=(), slow=True
    )
    for name, width in [("flights", 10), ("surface", 16), ("surface", 48), ("200 clusters", 64)]
    + [("Gaussian", width) for width in (3, 5, 8, 12)]
    for points in (1000, 2000, 4000, 8000, 8200, 16_000, 17_000, 32_000, 65_000, 66_000)
}
ON_A_GPU = {
    "20,000 × 128": replace(LARGE, peers=(PRODUCT, "flashlib")),
    "20,000 × 128, other queries": replace(LARGE, queries=20_000, peers=(PRODUCT, "flashlib")),
    "512 graphs": replace(RAGGED, peers=(PADDED,)),
    "DBLP's papers": replace(PAPERS, peers=(PRODUCT,), cosine=False),
    "100,000 × 3": replace(CLOUD, peers=(PRODUCT, "flashlib")),
    "a million × 3": replace(CLOUD, points=10**6, peers=("flashlib",)),
    "30 queries in 200,000 × 128": replace(LARGE, points=200_000, queries=30, peers=(PRODUCT,)),
}
CASES |= {
    f"GPU, {name}, {type_name}": replace(case, device="cuda", dtype=dtype)
    for name, case in ON_A_GPU.items()
    for type_name, dtype in GPU_TYPES.items()
}


class Search(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor  # `x` itself for `knn_graph`.
    sizes: list[int]  # Of the graphs of a batch.
    k: int  # In a self-search the peers find each point itself too.


@lru_cache(1)
def problem(case):
    count, least, most = case.graphs or (0, 0, 0)
    sizes = torch.randint(least, most + 1, [count]).tolist()
    draw = DISTRIBUTIONS[case.distribution]
    x = draw(sum(sizes) or case.points, case.width).to(case.device, case.dtype)
    x = x.T.contiguous().T if case.strided else x
    y = x if case.queries is None else draw(case.queries, case.width).to(x)
    return Search(x, y, sizes, case.k + (y is x))


# A contender returns the function to time. That gives each query's neighbours, nearest first.


def with_hopgt(case, search):
    x, y, sizes, _ = search
    batch = torch.repeat_interleave(torch.tensor(sizes, device=x.device)) if sizes else None
    if case.transform:
        transform, data = hopgt.transforms.AddKNNGraph(case.k), Data(x=x)
        return lambda: transform(data).knn_edge_index
    if y is x:
        return lambda: hopgt.knn_graph(x, case.k, batch, cosine=case.cosine)
    return lambda: hopgt.knn(x, y, case.k, cosine=case.cosine)


def with_product(x, y, sizes, k):
    rows = 8192 if x.is_cuda else 256  # On a CPU, a block of distances should stay in the cache.
    rows = max(rows, 2**20 // len(x))

    def run():
        norms = torch.linalg.vector_norm(x, dim=1).square_()
        blocks = (torch.addmm(norms, block, x.T, alpha=-2) for block in y.split(rows))
        return torch.cat([block.topk(k, largest=False).indices for block in blocks])

    return run


def with_padded_product(x, y, sizes, k):
    is_real = (torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]).to(x.device)

    def run():
        padded = x.new_zeros(*is_real.shape, x.shape[1])
        padded[is_real] = x
        norms = padded.square().sum(2).masked_fill_(~is_real, torch.inf)
        distances = torch.baddbmm(norms[:, None], padded, padded.mT, alpha=-2)
        return distances.topk(k, largest=False).indices[is_real]

    return run


def with_faiss(x, y, sizes, k):
    faiss = pytest.importorskip("faiss")
    faiss.omp_set_num_threads(torch.get_num_threads())
    if not sizes:
        x, y = x.numpy(), y.numpy()
        return lambda: faiss.knn(y, x, k)[1]
    graphs = [graph.numpy() for graph in x.split(sizes)]
    return lambda: np.concatenate([faiss.knn(graph, graph, k)[1] for graph in graphs])


def with_scikit_learn(x, y, sizes, k, layout=np.asarray):
    x, y = layout(x.numpy()), layout(y.numpy())
    model = NearestNeighbors(n_neighbors=k, n_jobs=torch.get_num_threads())
    return lambda: model.fit(x).kneighbors(y, return_distance=False)


def with_scipy(x, y, sizes, k):
    x, y, workers = x.numpy(), y.numpy(), torch.get_num_threads() if len(y) > 1000 else 1
    return lambda: cKDTree(x, balanced_tree=False).query(y, k, workers=workers)[1]


def with_pykdtree(x, y, sizes, k):
    tree, x = pytest.importorskip("pykdtree.kdtree").KDTree, x.numpy()
    # Rows in the order of a tree's leaves share cache lines. It gets them for free.
    order = cKDTree(x).indices
    x, first = x[order], order.argsort()[:CHECKED_QUERIES]
    return lambda: order[tree(x).query(x, k)[1][first]]


def with_nanoflann(x, y, sizes, k):
    tree = pytest.importorskip("pynanoflann").KDTree(n_neighbors=k, leaf_size=16)
    x, y, threads = x.numpy(), y.numpy(), torch.get_num_threads()
    return lambda: tree.fit(x) or tree.kneighbors(y, n_jobs=threads)[1].astype(np.int64)


def with_ivf(x, y, sizes, k):
    """Approximate. These settings are its fastest that find 99.8 % on the clusters."""
    faiss = pytest.importorskip("faiss")
    faiss.omp_set_num_threads(torch.get_num_threads())

    def run():
        index = faiss.index_factory(x.shape[1], "IVF200,Flat")
        index.nprobe = 3
        index.train(x.numpy()), index.add(x.numpy())
        return index.search(y.numpy(), k)[1]

    return run


def with_top_n(x, y, sizes, k):
    product = pytest.importorskip("sparse_dot_topn").sp_matmul_topn
    x = x.to_sparse_csr()
    x = scipy.sparse.csr_matrix((x.values(), x.col_indices(), x.crow_indices()), x.shape)

    def run():
        best = product(x, x.T.tocsr(), k, sort=True, n_threads=torch.get_num_threads())
        return np.stack(
            [best.indices[start : start + k] for start in best.indptr[:CHECKED_QUERIES]]
        )

    return run


def with_flashlib(x, y, sizes, k):
    flash_knn = pytest.importorskip("flashlib").flash_knn
    return lambda: flash_knn(y, x, k)[1]


PEERS = {
    PRODUCT: with_product,
    PADDED: with_padded_product,
    FAISS: with_faiss,
    SKLEARN: with_scikit_learn,
    SKLEARN_CSR: lambda *search: with_scikit_learn(*search, scipy.sparse.csr_matrix),
    TREE: with_scipy,
    PYKDTREE: with_pykdtree,
    NANOFLANN: with_nanoflann,
    IVF: with_ivf,
    TOP_N: with_top_n,
    "flashlib": with_flashlib,
}


def for_a_peer(case, rows):
    """A peer is given float32 on the CPU, and unit vectors for the cosine, at no cost."""
    rows = rows.float() if case.device == "cpu" else rows
    if rows.is_sparse:
        return rows * (rows * rows).sum(1).to_dense().rsqrt()[:, None]
    return F.normalize(rows) if case.cosine else rows


@lru_cache(1)
def expected(case):
    """For the first queries of the first graph: its points, those queries, and their neighbours."""
    x, y, sizes, k = problem(case)
    x = x[: sizes[0]] if sizes else x
    x, y = x.cpu(), rows_of(y, torch.arange(min(CHECKED_QUERIES, len(x), len(y)))).cpu()
    if x.is_sparse:  # Too large for the reference. Sums of counts are exact in any order.
        used = y.any(0).nonzero()[:, 0]
        dots = y[:, used].double() @ x.index_select(1, used).to_dense().double().T
        norms = (
            y.double().square().sum(1).sqrt()[:, None] * (x * x).sum(1).to_dense().double().sqrt()
        )
        return x, y, (1 - dots / norms).argsort(stable=True)[:, :k]
    return x, y, hopgt.reference.knn(x, y, k, cosine=case.cosine)[1].view(len(y), k)


def rows_of(x, ids):
    return x.index_select(0, ids.flatten().to(x.device)).to_dense().view(*ids.shape, -1)


def work(case):
    """One product for each pair that needs one, and a pass over the inputs and the edges."""
    x, y, sizes, _ = problem(case)
    if x.is_sparse:
        return Work(x.values().nbytes + x.indices().nbytes + 16 * case.k * len(y))
    nbytes = x.nbytes + (0 if y is x else y.nbytes) + 16 * case.k * len(y)
    if case.width <= 3 or case.distribution in INDEXED:
        return Work(nbytes)
    pairs = sum(size**2 for size in sizes) or len(x) * len(y)
    return Work(nbytes, tensor_flops=pairs * x.shape[1] * (1 if y is x else 2))


@sweep("KNN", CASES)
def test_knn(case, contender, measure):
    search = problem(case)
    x, y, nearest = expected(case)
    if contender == "hopgt":
        edges = measure(with_hopgt(case, search), work(case)).cpu()
        found = edges[int(case.queries is not None)].view(-1, case.k)
        for query, row in enumerate(nearest):
            assert torch.equal(found[query], row if case.queries else row[row != query][: case.k])
        return
    rows = (for_a_peer(case, rows) for rows in search[:2])
    found = torch.as_tensor(measure(PEERS[contender](*rows, *search[2:]))[: len(y)]).cpu().long()
    if case.device == "cpu" or case.dtype == torch.float32:  # In bfloat16 they miss neighbours.
        x, y = for_a_peer(case, x), for_a_peer(case, y)
        distances = ((rows_of(x, ids) - y[:, None]).norm(dim=2) for ids in (found, nearest))
        torch.testing.assert_close(*distances, rtol=0, atol=2e-3 * y.norm(dim=1).max())
