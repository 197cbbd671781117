import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import Compose, ToSparseTensor

import hopgt
from hopgt.transforms import AddHops, AddKNNGraph, hops_of
from tests.graphs import random_edges


def plain_graph(nodes):
    return Data(
        torch.randn(nodes, 3),
        random_edges(nodes, 2 * nodes),
        node_type=torch.randint(3, [nodes]),
        edge_type=torch.randint(4, [2 * nodes]),
    )


def hetero_graph(nodes):
    data = HeteroData()
    data["user"].x = torch.randn(nodes, 3)
    data["item"].pos = torch.randn(2 * nodes, 2)
    data["user", "buys", "item"].edge_index = random_edges(nodes, nodes) * torch.tensor([[1], [2]])
    data["item", "suits", "user"].edge_index = random_edges(nodes, 2 * nodes)
    data["user", "knows", "user"].edge_index = random_edges(nodes, nodes)
    return data


def assert_partition_of(hops, data, target_type=None):
    graph = data.to_homogeneous() if isinstance(data, HeteroData) else data
    targets = None if target_type is None else (graph.node_type == 1).nonzero()[:, 0]
    expected = hopgt.reference.hop_partition(
        graph.edge_index, 3, targets=targets, node_type=graph.node_type, edge_type=graph.edge_type
    )
    for name in ("targets", "counts", "node_type", "edge_type"):
        assert torch.equal(getattr(hops, name), getattr(expected, name))
    for hop in range(4):
        assert torch.equal(hops.edge_index(hop), expected.edge_index(hop))


@pytest.mark.parametrize(
    ("make", "target_type"), [(plain_graph, None), (hetero_graph, None), (hetero_graph, "item")]
)
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_have_the_partition_of_their_union(make, target_type, workers):
    transform = AddHops(3, target_type=target_type)
    originals = [make(nodes) for nodes in (5, 1, 40, 12, 7)]
    graphs = [transform(graph) for graph in originals]
    assert "hops" not in originals[0]
    assert_partition_of(hops_of(graphs[2]), graphs[2], target_type)
    for batch in DataLoader(graphs, batch_size=4, num_workers=workers):
        assert_partition_of(hops_of(batch), batch, target_type)
        assert_partition_of(hops_of(transform(batch)), batch, target_type)
        assert hops_of(batch[0]).num_nodes == batch[0].num_nodes
        assert batch.to("meta").hops[0].device.type == "meta"


def test_hops_survive_a_saved_dataset(tmp_path):
    graphs = [AddHops(3)(plain_graph(nodes)) for nodes in (5, 9)]
    InMemoryDataset.save(graphs, str(tmp_path / "graphs.pt"))
    dataset = InMemoryDataset()
    dataset.load(str(tmp_path / "graphs.pt"))
    assert_partition_of(hops_of(dataset[1]), graphs[1])


@pytest.mark.parametrize("make", [lambda n: Data(torch.ones(n), random_edges(n, 50)), hetero_graph])
def test_adjacency_matrices(make):
    data = make(20)
    sparse = Compose([ToSparseTensor(layout=torch.sparse_csr), AddHops(2)])(data)
    assert torch.equal(sparse.hops.edge_index(2), AddHops(2)(data).hops.edge_index(2))


def test_sampling_and_a_graph_without_relations():
    assert AddHops(3, max_per_hop=2)(plain_graph(50)).hops.counts.max() == 2
    data = HeteroData(user={"num_nodes": 2}, item={"num_nodes": 0})
    assert AddHops(1)(data).hops.counts.tolist() == [[1, 0], [1, 0]]


def test_knn_graph_stays_inside_each_graph():
    graphs = [Data(torch.tensor([[0.0], [1.0], [3.0]]), random_edges(3, 4)) for _ in range(2)]
    before = Batch.from_data_list([AddKNNGraph(1)(graph) for graph in graphs])
    after = AddKNNGraph(1)(Batch.from_data_list(graphs))
    for batch in (before, after):
        assert batch.knn_edge_index.tolist() == [[1, 0, 1, 4, 3, 4], [0, 1, 2, 3, 4, 5]]
        assert batch.edge_index.size(1) == 8


def test_knn_relation_for_each_type_with_features():
    data = hetero_graph(9)
    result = AddKNNGraph(2, cosine=True, loop=True)(data)
    assert result.edge_types == [*data.edge_types, ("user", "knn", "user")]
    expected = hopgt.knn_graph(data["user"].x, 2, loop=True, cosine=True)
    assert torch.equal(result["knn"].edge_index, expected)


def test_repr_tells_settings_apart():
    assert repr(AddHops(2)) == "AddHops(num_hops=2, target_type=None, max_per_hop=None)"
    assert repr(AddKNNGraph(2)) != repr(AddKNNGraph(3))


def test_bad_input():
    data = hetero_graph(3)
    with pytest.raises(ValueError, match="target_type to be one of"):
        AddHops(2, target_type="shop")(data)
    with pytest.raises(ValueError, match="to have edge_index or adj_t"):
        AddHops(2)(Data(num_nodes=2))
    with pytest.raises(ValueError, match="'item' to have 'x'"):
        AddKNNGraph(2, node_types=["item"])(data)
    with pytest.raises(ValueError, match="went through AddHops"):
        hops_of(data)
    reordered = HeteroData(
        {key: dict(store) for key, store in data.node_items() + data.edge_items()[::-1]}
    )
    with pytest.raises(ValueError, match="the same types in the same order"):
        hops_of(Batch.from_data_list([AddHops(2)(data), AddHops(2)(reordered)]))
    data["knows"].edge_index = torch.tensor([[3], [0]])
    with pytest.raises(IndexError, match=r"edge_index of user__knows__user to lie in \[0, 3\)"):
        AddHops(2)(data)
