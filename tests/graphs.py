"""Graphs for the tests and the benchmarks."""

from functools import cache
from typing import NamedTuple

import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from tests.support import real_graph


class Graph(NamedTuple):
    edge_index: torch.Tensor
    num_nodes: int
    labelled: torch.Tensor
    node_type: torch.Tensor
    edge_type: torch.Tensor


def random_edges(num_nodes, num_edges, skew=1.0):
    """Directed, with self-loops and repeats. A `skew` above 1 makes hubs."""
    return (torch.rand(2, num_edges) ** skew * num_nodes).long()


def undirected(edge_index):
    return torch.cat([edge_index, edge_index.flip(0)], dim=1)


def grid(side):
    ids = torch.arange(side * side).view(side, side)
    right = torch.stack([ids[:, :-1].flatten(), ids[:, 1:].flatten()])
    down = torch.stack([ids[:-1].flatten(), ids[1:].flatten()])
    return undirected(torch.cat([right, down], dim=1))


def molecules(count):
    """A batch of random trees of 10 to 40 nodes."""
    sizes = torch.randint(10, 41, [count])
    node = torch.arange(int(sizes.sum()))
    position = node - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
    parent = node - torch.randint(1, 4, node.shape).minimum(position)
    return undirected(torch.stack([node, parent])[:, position > 0])


def bibliography():
    """Like DBLP: 4,057 authors first, then papers, terms of skewed frequency, and venues."""
    papers = 4057 + torch.arange(14_328)
    authors = (torch.rand(19_645) ** 2 * 4057).long()
    terms = 18_385 + (1 / (8 + torch.arange(7723))).multinomial(6 * len(papers), True)
    venues = 26_108 + torch.randint(20, papers.shape)
    others = torch.cat([terms, venues, authors])
    return undirected(torch.stack([papers.repeat(9)[: len(others)], others]))


@cache
def real(name):
    """A real graph's structure, with reverse edges, read without hopgt.data."""
    folder = real_graph(name)
    ids, first, types, labelled = {}, {}, [], []
    for number, path in enumerate(sorted((folder / "nodes").iterdir())):
        table = pq.read_table(path, columns=list({"id", "label"} & {*pq.read_schema(path).names}))
        ids[path.stem], first[path.stem] = table["id"], len(types)
        if "label" in table.column_names:
            labelled += [
                len(types) + i for i in pc.indices_nonzero(table["label"].is_valid()).to_pylist()
            ]
        types += [number] * len(table)
    relations = []
    for path in sorted((folder / "edges").iterdir()):
        table = pq.read_table(path)
        ends = zip(["src", "dst"], path.stem.split("__")[::2], strict=True)
        edges = [torch.tensor(pc.index_in(table[c], ids[t]).to_numpy()) + first[t] for c, t in ends]
        relations += [torch.stack(edges).long(), torch.stack(edges[::-1]).long()]
    edge_type = torch.repeat_interleave(torch.tensor([edges.size(1) for edges in relations]))
    return Graph(
        torch.cat(relations, 1), len(types), torch.tensor(labelled), torch.tensor(types), edge_type
    )


TASKS = "classification", "multilabel", "regression"


def labelled_by(task, data):
    """A generated graph whose authors' field decides a class, two labels or a quantity."""
    authors = data["author"]
    if task == "multilabel":
        authors.y = torch.stack([authors.y < 2, authors.y % 2 == 0], 1).float()
        authors.classes = ["low", "even"]
    elif task == "regression":
        authors.y = 1000 + 12.5 * authors.y
        del authors.classes
    return data
