import copy
import json
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader

import hopgt
from hopgt.cli import main
from hopgt.data import generate_graph
from hopgt.models import KAGMN, penalties
from hopgt.models.long_range import distant_sets
from hopgt.nn import SelectiveKNNConv, knn_pairs
from hopgt.train import predict, train
from tests.graphs import random_edges, undirected
from tests.support import assert_close
from tests.test_kagmn_layers import dense, halve_selection, scrambled
from tests.test_runs import interrupt_after, shuffled

SMALL = {"width": 8, "dropout": 0.0, "input_dropout": 0.0}
PARTS = "knn selection type_weights state_update masks long_range gate mamba ordering alignment"
LOSSES = ["knn_loss", "structure_loss", "type_loss", "weight_loss"]


@pytest.fixture
def data():
    return generate_graph(200, 800)


def objective(model, batch):
    torch.manual_seed(1)
    output = model.run(batch)
    return output.logits.float().square().mean() + output.penalty


def gradients(model, loss):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, model.parameters())])


def ring(count, first=0):
    nodes = first + torch.arange(count)
    return undirected(torch.stack([nodes, nodes.roll(1)]))


@pytest.mark.parametrize(
    "switch",
    [
        {},
        *({part: False} for part in PARTS.split()),
        {"weighting": "mlp"},
        {"weighting": "uniform"},
        {"cosine": False},
        {"hops": 2},
        {"level": "graph"},
    ],
    ids=str,
)
def test_every_parameter_learns_from_the_task_and_each_switch_acts(data, switch):
    outputs = []
    for settings in {}, switch:
        torch.manual_seed(0)
        model = scrambled(KAGMN(data, 4, **SMALL, **settings))
        outputs.append(model(data))
    outputs[1].square().sum().backward()
    assert not [name for name, p in model.named_parameters() if not p.grad.abs().max() > 0]
    assert torch.equal(*outputs) == (not switch)


@pytest.mark.parametrize("weighting", ["similarity", "mlp"])
def test_native_equals_reference(data, weighting):
    model = scrambled(KAGMN(data, 4, **SMALL, weighting=weighting).double())
    results = []
    for backend in "native", "reference":
        with hopgt.use_backend(backend):
            batch = model.prepare(data, "author")
            results.append((model(batch), gradients(model, objective(model, batch))))
    for native, reference in zip(*results, strict=True):
        assert_close(native, reference, 1e-9)


@pytest.mark.parametrize("level", ["node", "graph"])
def test_a_graph_in_a_batch_gives_what_it_gives_alone(level):
    graphs = [generate_graph(100 + 30 * seed, 500, seed=seed) for seed in range(3)]
    model = KAGMN(graphs[0], 4, **SMALL, level=level, featureless="degree", max_per_hop=3)
    model, targets = scrambled(model.double().eval()), "author" if level == "node" else None
    for graph in graphs:
        for store in graph.node_stores:
            del store.ids, store.feature_names
    together = model(Batch.from_data_list(graphs), targets)
    assert_close(together, torch.cat([model(graph, targets) for graph in graphs]))


def test_symmetric_nodes_keep_their_order_in_a_batch():
    graphs = [Data(edge_index=ring(count), num_nodes=count) for count in (5, 37, 11)]
    model = scrambled(KAGMN(graphs[0], 2, **SMALL, featureless="degree").eval())
    assert_close(model(Batch.from_data_list(graphs)), torch.cat([model(g) for g in graphs]))


def test_targets_select_rows(data):
    model, rows = KAGMN(data, 4, **SMALL), torch.tensor([7, 150, 3, 7])
    assert_close(model(data, rows), model(data)[rows])
    assert model(data, rows[:0]).shape == (0, 4)
    graphs = Batch.from_data_list([Data(torch.randn(n, 3), ring(n)) for n in (4, 6, 5, 0)])
    model, rows = KAGMN(graphs, 2, **SMALL, level="graph"), torch.tensor([2, 3, 0, 2])
    assert_close(model(graphs, rows), model(graphs)[rows])
    with pytest.raises(IndexError, match="targets"):
        model(graphs, rows + 1)


def test_distant_sets_are_hops_two_and_further():
    edge_index = random_edges(80, 300)
    found = distant_sets(edge_index, 80, None, 4, max_per_hop=80)
    exact = hopgt.hop_partition(edge_index, 4, num_nodes=80)
    for column in range(3):
        assert torch.equal(found.edge_index(column), exact.edge_index(column + 2))


def test_the_losses_follow_the_equations():
    h, kind = torch.randn(70, 4).double().requires_grad_(), torch.randint(2, [70])
    batch, conv = (torch.arange(70) >= 30).long(), SelectiveKNNConv(4).double()
    pairs = knn_pairs(h, torch.cat([ring(30), ring(40, 30)], 1), batch)
    halve_selection(conv, h, pairs)
    found = conv.states(h.detach(), pairs)[1]
    A, normalised = dense(pairs, found.kept).detach(), dense(pairs, found.adjacency).detach()
    similar = (h @ h.T / 2).masked_fill(batch[:, None] != batch, -torch.inf).softmax(1)
    centres = torch.stack([h[kind == number].mean(0) for number in range(2)])
    for actual, expected in [
        (penalties.knn_loss(h, found), (A * (h[:, None] - h).square().mean(2)).sum() / A.sum()),
        (penalties.structure_loss(h, found, batch, 70), (normalised - similar).square().sum() / 70),
        (penalties.type_loss(h, kind, 3), (h - centres[kind]).square().mean()),
        (penalties.weight_loss([h[:9], h[9:]]), h.square().mean()),
    ]:
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(loss, h)[0] for loss in (actual, expected)))


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_has_its_weight(data, name):
    def penalty(weight):
        torch.manual_seed(0)
        model = KAGMN(data, 4, **SMALL, **{**dict.fromkeys(LOSSES, 0.0), name: weight})
        return model.run(model.prepare(data)).penalty

    assert penalty(0.0) == 0 < penalty(1.0)
    assert_close(penalty(3.0), 3 * penalty(1.0))


def test_edge_features(data):
    model, store = KAGMN(data, 4, **SMALL, edge_dim=2), data.edge_stores[0]
    with pytest.raises(ValueError, match="no edge_attr"):
        model(data)
    store.edge_attr = torch.randn(store.num_edges, 2, requires_grad=True)
    model(data).square().sum().backward()
    assert store.edge_attr.grad.any()
    assert all(p.grad.any() for p in model.parameters())
    store.edge_attr = torch.randn(store.num_edges, 3)
    with pytest.raises(ValueError, match="edge_attr to have shape"):
        model(data)


def test_types_without_nodes_or_incoming_edges():
    data = generate_graph(200, 800, directed=True)
    data["empty"].x, data["bare"].num_nodes, data["lone"].num_nodes = torch.empty(0, 3), 0, 2
    data["empty", "to", "author"].edge_index = torch.empty(2, 0, dtype=torch.int64)
    history = train(data, "kagmn", width=8, epochs=8).results[0].history
    assert history[-1].train_loss < history[0].train_loss


def test_modes_copies_and_checkpointing(data):
    model = KAGMN(data, 4, width=8)
    batch = model.prepare(data, "author")
    with torch.inference_mode():  # First, so that whatever is cached comes from here.
        inferred = objective(model, batch), objective(model, model.prepare(data, "author"))
    loss = objective(model, batch)
    with torch.no_grad():
        twins = model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        copied = [objective(twin, pickle.loads(pickle.dumps(batch))) for twin in twins]
    for other in *inferred, *copied:
        assert_close(other, loss)
    again = checkpoint(objective, model, batch, use_reentrant=False)
    assert_close(gradients(model, again), gradients(model, loss))


@pytest.mark.parametrize("level", ["node", "graph"])
def test_autocast_and_half_weights(data, level):
    model = KAGMN(data, 4, **{**SMALL, "width": 32}, level=level)
    batch = model.prepare(data)
    expected = objective(model, batch)
    with torch.autocast("cpu", torch.bfloat16):
        loss = objective(model, batch)
    assert_close(loss, expected, 0.02)
    assert_close(gradients(model, loss), wanted := gradients(model, expected), 0.1)
    assert_close(gradients(model.bfloat16(), objective(model, batch)), wanted, 0.1)


def test_no_tensor_grows_faster_than_the_graph():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes = (x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
            self.elements = max([self.elements, *sizes])
            return result

    data = generate_graph(2000, 8000)
    model = KAGMN(data, 4, **SMALL, structure_rows=200)
    with Largest() as largest:
        objective(model, model.prepare(data)).backward()
    assert 2000 < largest.elements < 100 * 2000


def test_graph_classification_learns_structure():
    """One ring or two. All degrees are 2, so message passing alone cannot tell them apart."""

    def graph(label):
        count, split = int(torch.randint(12, 20, ())), int(torch.randint(3, 6, ()))
        edges = torch.cat([ring(split), ring(count - split, split)], 1) if label else ring(count)
        return Data(edge_index=torch.randperm(count)[edges], y=label, num_nodes=count)

    graphs = [graph(number % 2) for number in range(160)]
    model = KAGMN(graphs[0], 2, level="graph", width=16, dropout=0.0, input_dropout=0.0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    batches = [(model.prepare(batch), batch.y) for batch in DataLoader(graphs[:96], 32)]
    for batch, y in batches * 25:
        output = model.run(batch)
        optimizer.zero_grad()
        (torch.nn.functional.cross_entropy(output.logits, y) + output.penalty).backward()
        optimizer.step()
    unseen = Batch.from_data_list(graphs[96:])
    assert (model.eval()(unseen).argmax(1) == unseen.y).float().mean() > 0.95


def test_the_command_trains_saves_and_predicts(tmp_path, capsys):
    run, out = str(tmp_path / "run"), str(tmp_path / "labels.csv")
    options = ["--epochs", "30", "--weighting", "mlp", "--no-gate", "--out", run, "--json"]
    assert main(["train", "--model", "kagmn", *options]) == 0
    trained = json.loads(capsys.readouterr().out)["test_accuracy"]
    assert main(["predict", run, "--out", out, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["test_accuracy"] == trained
    assert trained[0] > 0.8


def test_a_resumed_run_is_the_same_and_row_order_does_not_matter(data, tmp_path, monkeypatch):
    options = {"model": "kagmn", "width": 8, "epochs": 4}
    whole = train(data, **options)
    finished = interrupt_after(2, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(data, out=tmp_path, **options)
    train(data, out=tmp_path, **options)
    assert len(finished) == 5
    expected, actual = predict(whole, data), predict(tmp_path, shuffled(data))
    rows = [actual.ids.index(name) for name in expected.ids]
    assert_close(actual.probabilities[rows], expected.probabilities)
