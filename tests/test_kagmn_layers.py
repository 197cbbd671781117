import copy
import pickle
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hopgt
from hopgt.nn import GraphMamba, SelectiveKNNConv, knn_pairs
from hopgt.nn.pairs import adaptive_k
from hopgt.ops.sets.pair_distance import pair_distance
from hopgt.ops.sets.segments import segment_softmax
from hopgt.ops.sets.sparse_rows import SparseRows
from tests.graphs import random_edges, undirected
from tests.support import assert_close

LAYERS = [SelectiveKNNConv, GraphMamba]
NO_EDGES = torch.empty(2, 0, dtype=torch.int64)


def scrambled(layer):
    """Far from its start, where some branches are nearly silent."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return layer


def dense(pairs, values):
    size = len(pairs.node_type)
    return values.new_zeros(size, size).index_put((pairs.target, pairs.source), values)


def halve_selection(conv, x, pairs):
    """Moves the threshold so that half of the candidates are refused."""
    margin = conv.select.margin
    with torch.no_grad():
        values = margin(torch.layer_norm(x, x.shape[1:]), pairs, pairs.proposed[0])
        margin.offset -= values.median() + 1e-3


def test_sparse_product_has_both_gradients():
    matrix = SparseRows(torch.tensor([2, 0, 3]), torch.tensor([0, 3, 1, 1, 2]), torch.ones(5), 5)
    inputs = [torch.randn(*shape).double().requires_grad_() for shape in ([5, 3], [5])]
    assert torch.autograd.gradcheck(matrix.times, inputs)


def test_pair_distances_and_their_gradient():
    p = torch.randn(20, 3).double()[torch.arange(25) % 20].requires_grad_()  # Some coincide.
    pairs = knn_pairs(p, random_edges(25, 60))
    actual, expected = (
        pair_distance(p, pairs.nodes),
        (p[pairs.source] - p[pairs.target]).norm(dim=1),
    )
    assert_close(actual, expected)
    grad = torch.randn_like(actual)
    assert_close(*(torch.autograd.grad(d, p, grad)[0] for d in (actual, expected)))


def test_adaptive_k():
    target = torch.repeat_interleave(torch.tensor([0, 1, 7, 8, 21, 500]))
    assert adaptive_k(torch.stack([target, target]), 6, 1, 5).tolist() == [1, 1, 2, 3, 4, 5]


def test_candidates_stay_within_type_and_graph():
    x, node_type, batch = torch.randn(60, 3), torch.randint(2, [60]), torch.randint(3, [60])
    pairs = knn_pairs(x, NO_EDGES, batch, node_type=node_type, k_min=2)
    apart = (node_type[:, None] != node_type) | (batch[:, None] != batch) | torch.eye(60).bool()
    nearest = torch.cdist(x, x).masked_fill(apart, torch.inf).topk(2, largest=False).indices
    expected = torch.zeros(60, 60).scatter(1, nearest, 1.0)
    assert torch.equal(dense(pairs, pairs.nodes.values), expected.maximum(expected.T))


def test_pairs_take_relations_and_features_from_their_edges():
    pairs = knn_pairs(
        torch.tensor([[0.0], [1.0], [9.0], [9.5]]),
        torch.tensor([[0, 0, 1, 2], [1, 1, 0, 1]]),
        edge_type=torch.tensor([3, 2, 0, 1]),
        edge_attr=torch.tensor([[1.0], [3.0], [5.0], [7.0]]),
        k_min=1,
    )
    assert pairs.nodes.indices().tolist() == [[0, 1, 1, 2, 2, 3], [1, 0, 2, 1, 3, 2]]
    assert pairs.relation.tolist() == [1, 3, 2, 2, 0, 0]
    assert pairs.edge_attr.flatten().tolist() == [5, 2, 7, 7, 0, 0]


@pytest.mark.parametrize("weighting", ["similarity", "mlp", "uniform"])
def test_selection_and_message_follow_the_equations(weighting):
    x, edge_index, kind = torch.randn(40, 8).double(), random_edges(40, 30), torch.randint(2, [40])
    pairs = knn_pairs(x, edge_index, node_type=kind)
    conv = SelectiveKNNConv(8, num_node_types=2, weighting=weighting, state_update=False)
    conv = scrambled(conv.double())
    halve_selection(conv, x, pairs)
    (out,), found = conv.states(x, pairs)

    h, chosen = torch.layer_norm(x, [8]), pairs.proposed[0]
    passed = chosen[conv.select.margin(h, pairs, chosen) > 0]
    A = torch.zeros(40, 40).double()
    A[pairs.target[passed], pairs.source[passed]] = A[edge_index[1], edge_index[0]] = 1
    A = A.maximum(A.T)
    assert 0 < A.sum() < len(pairs.source)
    assert torch.equal(dense(pairs, found.kept), A)
    scale = A.sum(1).clamp(min=1).rsqrt()
    assert_close(dense(pairs, found.adjacency), normalised := scale[:, None] * A * scale)
    score = 0 * A if weighting == "uniform" else dense(pairs, conv.select.score(h, pairs))
    W = score.masked_fill(A == 0, -torch.inf).softmax(1).nan_to_num()
    assert_close(dense(pairs, found.weight), W)
    mixing = W * normalised * (8 * conv.layers[0].log_w).exp()[kind[:, None], kind]
    assert_close(out, x + (mixing / mixing.sum(1, keepdim=True)).nan_to_num() @ x)


def test_the_message_gets_through_the_scan_from_the_start():
    x, edge_index = torch.randn(200, 16), random_edges(200, 600)
    plain = SelectiveKNNConv(16, weighting="uniform", state_update=False)(x, edge_index) - x
    scanned = SelectiveKNNConv(16, weighting="uniform")(x, edge_index) - x
    assert 0.4 < (scanned * plain).sum() / plain.square().sum() < 1


def test_a_selection_that_drops_everything_can_recover():
    x, conv = torch.randn(30, 8), SelectiveKNNConv(8)
    assert conv.states(x, knn_pairs(x, NO_EDGES))[1].kept.all()
    torch.nn.init.constant_(conv.select.margin.offset, -2)
    (out,), found = conv.states(x, knn_pairs(x, undirected(random_edges(30, 10))))
    assert not found.kept[found.pairs.proposed].any()
    out.square().sum().backward()
    assert all(p.grad.isfinite().all() for p in conv.parameters())
    assert conv.select.margin.offset.grad != 0


def test_a_dropped_pair_does_not_spoil_the_softmax():
    score, kept = torch.tensor([1.0, -1.0, 1e4, 3.0]), torch.tensor([1.0, 1.0, 0.0, 0.0])
    weight = segment_softmax(score, torch.tensor([0, 0, 0, 1]), 3, kept)
    assert weight.tolist() == pytest.approx([0.881, 0.119, 0, 0], abs=1e-3)


@pytest.mark.parametrize("gap", [6, 12, 100])
def test_a_node_whose_neighbours_are_all_of_a_shunned_type(gap):
    x, edge_index = torch.randn(3, 4), torch.tensor([[1, 2], [0, 0]])
    layer, types = SelectiveKNNConv(4, num_node_types=2), torch.tensor([0, 1, 1])
    expected = layer(x, edge_index, node_type=types)
    layer.layers[0].log_w.data[0, 1] = -gap
    out = layer(x, edge_index, node_type=types)
    assert_close(out, expected)  # Its one w cancels.
    out.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_mamba_scans_in_priority_order_both_ways():
    x, edge_index = torch.randn(12, 8).double(), random_edges(12, 30)
    layer = scrambled(GraphMamba(8).double())
    tokens = torch.layer_norm(x, [8])
    A = torch.zeros(12, 12).double().index_put_((*edge_index.flip(0),), x.new_ones(()), True)
    own, sent = layer.priority(tokens).T
    priority = (own + A @ sent / A.sum(1).clamp(min=1)).sigmoid()
    order = priority.argsort(descending=True)
    sequence = (tokens * priority[:, None])[None, order]
    y = layer.block(sequence) + layer.block(sequence.flip(1)).flip(1)
    assert_close(layer(x, edge_index), x + y[0, order.argsort()])


def test_without_ordering_adjacent_rows_do_not_meet():
    """Or a table that is sorted by class would give its labels away."""
    x = torch.randn(2000, 8, requires_grad=True)
    GraphMamba(8, ordering=False)(x, NO_EDGES)[1000].square().sum().backward()
    strongest = x.grad.norm(dim=1).topk(5).indices
    assert ((strongest - 1000).abs() < 10).sum() == 1


@pytest.mark.parametrize("kind", [*LAYERS, partial(GraphMamba, ordering=False)])
def test_an_unsorted_batch_with_gaps_gives_each_graph_its_own_result(kind):
    layer = scrambled(kind(8).double())
    batch = torch.tensor([0] * 9 + [4] + [10**12] * 20)[torch.randperm(30)]
    x, edge_index = torch.randn(30, 8).double(), random_edges(30, 150)
    edge_index = edge_index[:, batch[edge_index[0]] == batch[edge_index[1]]]
    together = layer(x, edge_index.int(), batch)
    for graph in batch.unique():
        own = batch == graph
        edges = (own.cumsum(0) - 1)[edge_index[:, own[edge_index[0]]]]
        assert_close(together[own], layer(x[own], edges))


@pytest.mark.parametrize("kind", LAYERS)
def test_gradients_are_those_of_the_output(kind):
    layer = scrambled(kind(4, **{"selection": False} if kind is SelectiveKNNConv else {}).double())
    x, edge_index = torch.randn(7, 4).double().requires_grad_(), random_edges(7, 12)
    assert torch.autograd.gradcheck(lambda x: layer(x, edge_index), x, fast_mode=True)


@pytest.mark.parametrize("kind", LAYERS)
def test_modes_copies_and_checkpointing(kind):
    layer, x = scrambled(kind(8)), torch.randn(50, 8, requires_grad=True)
    edge_index = random_edges(50, 150)
    graph = knn_pairs(x, edge_index) if kind is SelectiveKNNConv else edge_index
    with torch.inference_mode():  # First, so that whatever is cached comes from here.
        inferred = layer(x, graph)
    out = layer(x, graph)
    assert_close(inferred, out)
    with torch.no_grad():
        for twin in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
            assert_close(twin(x, graph), out)
    (expected,) = torch.autograd.grad(out.square().sum(), x)
    for reentrant in True, False:
        x.grad = None
        checkpoint(layer, x, graph, use_reentrant=reentrant).square().sum().backward()
        assert_close(x.grad, expected)
    with hopgt.use_backend("reference"):
        assert_close(layer(x, edge_index), out)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_half_weights(kind, dtype):
    layer, x, edge_index = kind(16), torch.randn(50, 16).to(dtype), random_edges(50, 150)
    expected = layer(x.float(), edge_index)
    with torch.autocast("cpu", dtype):
        outputs = [layer(x, edge_index), layer(x.float(), edge_index)]
    half = copy.deepcopy(layer).to(dtype)
    for out in *outputs, half(x, edge_index):
        assert_close(out, expected, 0.02)
        out.float().square().mean().backward()
    assert all(p.grad.isfinite().all() for p in [*layer.parameters(), *half.parameters()])


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("count", [0, 1, 3])
def test_tiny_graphs_without_edges(kind, count):
    x = torch.randn(count, 8, requires_grad=True)
    for batch in None, torch.arange(count):
        out = kind(8)(x, NO_EDGES, batch)
        out.sum().backward()
        assert out.shape == x.shape
        assert out.isfinite().all()
        assert x.grad.isfinite().all()


@pytest.mark.parametrize("kind", LAYERS)
def test_bad_graphs(kind):
    layer, x, edge = kind(8), torch.randn(3, 8), torch.tensor([[0], [2]])
    with pytest.raises(ValueError, match="expected x to have shape"):
        layer(x[:, :4], edge)
    with pytest.raises(IndexError, match="edge_index"):
        layer(x, edge + 1)
    with pytest.raises(ValueError, match=r"within each graph of batch, got \[0, 2\]"):
        layer(x, edge, torch.tensor([0, 0, 1]))


@pytest.mark.parametrize(
    ("options", "error", "name"),
    [
        ({"node_type": torch.tensor([0, 1, 0])}, IndexError, "node_type"),
        ({"edge_type": torch.tensor([1])}, IndexError, "edge_type"),
        ({"edge_attr": torch.ones(1, 2)}, ValueError, "edge_dim"),
        ({"k_min": 3, "k_max": 2}, ValueError, "k_max"),
    ],
)
def test_bad_options(options, error, name):
    with pytest.raises(error, match=name):
        SelectiveKNNConv(8)(torch.randn(3, 8), torch.tensor([[0], [2]]), **options)
