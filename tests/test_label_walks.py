import pytest
import torch
from sklearn.linear_model import Ridge
from torch.nn.functional import one_hot
from torch_geometric.data import Data

from hopgt.models import Graph, Schema
from hopgt.train import Run, Split, TrainSettings, predict, profiles, train
from hopgt.train.label_propagation import Blend, propagate_labels
from hopgt.train.walks import Walker
from tests.support import assert_close
from tests.test_training import QUICK, same_weights

CLASSES = 3
OPTIONS = {**QUICK, "epochs": 2}


def communities(nodes=300, edges=1500, inside=0.9):
    """Edges mostly stay within a class, and the features are noise."""
    y, source = torch.arange(nodes) % CLASSES, torch.randint(nodes, (edges,))
    destination = torch.randint(nodes // CLASSES, (edges,)) * CLASSES
    destination += y[source].where(torch.rand(edges) < inside, torch.randint(CLASSES, (edges,)))
    pairs = torch.stack([source, destination])
    data = Data(torch.randn(nodes, 4), torch.cat([pairs, pairs.flip(0)], 1), y=y)
    part = torch.randperm(nodes) % 4
    data.train_mask, data.val_mask, data.test_mask = part < 2, part == 2, part == 3
    return data


def flat(data):
    return Graph.of(data, Schema.of(data), torch.device("cpu"))


def evidence_of(data, walk_profiles=True):
    known = Split(data.train_mask.nonzero()[:, 0], data.y[data.train_mask])
    settings = TrainSettings(label_walks=4, walk_profiles=walk_profiles)
    return propagate_labels(flat(data), known, CLASSES, settings, torch.arange(data.num_nodes))


def test_walks_are_powers_of_the_transition_matrices():
    data = communities(30, 40)
    data.edge_type = torch.randint(2, (80,))
    counts = torch.zeros(2, 30, 30).index_put_(
        (data.edge_type, *data.edge_index.flip(0)), torch.ones(80), accumulate=True
    )

    def rows_sum_to_one(matrix):
        return matrix / matrix.sum(-1, keepdim=True).clamp(min=1e-9)

    transitions = rows_sum_to_one(counts.sum(0)), rows_sum_to_one(rows_sum_to_one(counts).sum(0))
    labels, y = torch.zeros(30, CLASSES + 1), one_hot(data.y[:10]).float()
    labels[:10] = torch.cat([y - y.mean(0), torch.ones(10, 1)], 1) * 3
    expected = [matrix.matrix_power(k) @ labels for matrix in transitions for k in (1, 2, 3)]
    walks = Walker(flat(data), 3).walks(torch.arange(10), y, torch.arange(30))
    assert_close(torch.stack(list(walks)), torch.stack(expected))


@pytest.mark.parametrize("directed", [False, True])
def test_profiles_vote_by_ridge_regression_on_their_cosines(directed):
    data = communities(150, 200)
    data.edge_index = data.edge_index[:, : 200 if directed else None]
    edges = torch.zeros(150, 150).double()
    edges.index_put_(tuple(data.edge_index.flip(0)), edges.new_ones(1), accumulate=True)
    degrees, known = edges.sum(1).clamp(min=1), torch.randperm(150)[:70]
    y = one_hot(data.y[known]).float()

    def expected(sources, nodes):
        for length in (1, 2, 4):
            ends = (edges / degrees[:, None]).matrix_power(length) / degrees.sqrt()
            unit = torch.nn.functional.normalize(ends)
            ridge = Ridge(profiles.RIDGE, fit_intercept=False)
            ridge.fit(unit[known[sources]], y[sources] - y[sources].mean(0))
            yield torch.tensor(ridge.predict(unit[nodes])).float()

    alike, nodes = profiles.Profiles(Walker(flat(data), 4), known), torch.arange(150)
    assert_close(torch.stack([*alike.votes(y, nodes)]), torch.stack([*expected(nodes[:70], nodes)]))
    shown, hidden = torch.arange(70).split([60, 10])
    assert_close(
        alike.hidden_votes(shown, y, hidden), torch.stack([*expected(shown, known[hidden])])
    )


@pytest.mark.parametrize("limit", ["MOST_KNOWN", "MOST_PRODUCTS"])
def test_a_large_graph_gets_the_walks_without_profiles(limit, monkeypatch):
    data = communities()
    plain = evidence_of(data, walk_profiles=False)
    assert not torch.equal(evidence_of(data), plain)
    monkeypatch.setattr(profiles, limit, 100)
    assert torch.equal(evidence_of(data), plain)


def test_nodes_of_a_type_without_labels_get_the_walks_votes():
    data = communities()
    data.node_type = (~data.train_mask).long()
    assert train(data, **OPTIONS).results[0].test["accuracy"] > 0.9


def test_labels_that_do_not_predict_each_other_give_no_evidence():
    assert not evidence_of(communities(inside=0)).any()


def test_a_node_that_reaches_no_label_gets_no_evidence():
    data = communities()
    data.edge_index = data.edge_index[:, (data.edge_index != 7).all(0)]
    assert evidence_of(data).any(1).tolist() == [node != 7 for node in range(300)]


def test_misleading_evidence_gets_no_weight():
    y = torch.arange(300) % CLASSES
    logits = one_hot(y) + torch.randn(300, CLASSES)
    assert Blend.fit(logits, -3.0 * one_hot(y), y).walks == 0
    assert Blend.fit(logits, 3.0 * one_hot(y), y).val_accuracy == 1


@pytest.mark.parametrize("multi_label", [False, True])
def test_walks_classify_what_the_network_cannot(multi_label, tmp_path):
    data = communities()
    if multi_label:
        data.y = 1 - one_hot(data.y).float()
    (result,) = train(data, **OPTIONS, out=tmp_path).results
    assert result.network_test["accuracy"] < 0.7 < 0.9 < result.test["accuracy"]
    assert predict(tmp_path, data).test_metrics == result.test


@pytest.mark.parametrize("model", ["h2gormer", "kagmn"])
@pytest.mark.parametrize("extras", [{}, {"members": 2, "node_dropout": 0.3}], ids=str)
def test_no_val_or_test_label_reaches_the_input(model, extras):
    """Val labels choose the epoch and the blend, so one epoch and one blend are compared."""
    data, options = communities(), {"width": 8, "epochs": 1, "device": "cpu", **extras}
    first, scrambled = train(data, model, **options), data.clone()
    scrambled.y = data.y.where(data.train_mask, torch.randint(CLASSES, (300,)))
    second = train(scrambled, model, **options)
    assert same_weights(first, second)
    assert first.blend.walks > 0
    assert first.known.ids == [str(node) for node in data.train_mask.nonzero()[:, 0].tolist()]
    assert second.results[0].test["accuracy"] < 0.55

    expected = predict(first, data).probabilities
    assert torch.equal(predict(first, scrambled).probabilities, expected)
    scrambled.y = data.y.where(~data.test_mask, scrambled.y)
    assert torch.equal(predict(train(scrambled, model, **options), data).probabilities, expected)
    del scrambled.y
    assert torch.equal(predict(first, scrambled).probabilities, expected)


def test_another_graph_with_the_same_row_numbers_gets_the_network_alone():
    run, other = train(communities(), **OPTIONS), communities(inside=0)
    with torch.no_grad():
        alone = (run.model(other) / run.temperature).softmax(1)
    assert_close(predict(run, other).probabilities, alone)


def test_labels_are_not_stored_without_walks(tmp_path):
    train(communities(), **OPTIONS, label_walks=0, out=tmp_path)
    assert Run.load(tmp_path).known == ([], [])
    assert predict(tmp_path, communities()).probabilities.isfinite().all()
