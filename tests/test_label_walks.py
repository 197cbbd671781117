import pytest
import torch
from torch.nn.functional import one_hot
from torch_geometric.data import Data

from hopgt.models import Graph, Schema
from hopgt.train import Run, Split, predict, train
from hopgt.train.walks import Blend, _Walker, walk_evidence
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


def evidence_of(data, steps=4):
    known = Split(data.train_mask.nonzero()[:, 0], data.y[data.train_mask])
    return walk_evidence(flat(data), known, CLASSES, steps, torch.arange(data.num_nodes))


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
    known = Split(torch.arange(10), data.y[:10])
    walks = _Walker(flat(data), CLASSES, 3).walks(known, torch.arange(30))
    assert_close(torch.stack(list(walks)), torch.stack(expected))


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
def test_no_val_or_test_label_reaches_the_input(model):
    """Val labels choose the epoch and the blend, so one epoch and one blend are compared."""
    data, options = communities(), {"width": 8, "epochs": 1, "device": "cpu"}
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
