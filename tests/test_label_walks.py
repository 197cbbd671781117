import pytest
import torch
from sklearn.linear_model import Ridge
from torch.nn.functional import one_hot
from torch_geometric.data import Data

from hopgt.models import Graph, Schema
from hopgt.train import Run, Split, predict, profiles, train
from hopgt.train.blend import Blend
from hopgt.train.kinds import Classification
from hopgt.train.label_propagation import Evidence, Propagation, Walks
from hopgt.train.walks import Walker
from tests.support import assert_close
from tests.test_training import QUICK, same_weights

CLASSES = 3
KIND = Classification([*"abc"])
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


def evidence_of(data, voters=1000):
    known, nodes = data.train_mask.nonzero()[:, 0], torch.arange(data.num_nodes)
    walks = Walks(flat(data), 4, lambda: nodes)
    fit = Propagation.fit(walks, Split(known, data.y[known]), KIND, voters)
    return fit and fit.evidence(walks, known, nodes)


def test_walks_are_powers_of_the_transition_matrices():
    data = communities(30, 40)
    data.edge_type = torch.randint(2, (80,))
    counts = torch.zeros(2, 30, 30).index_put_(
        (data.edge_type, *data.edge_index.flip(0)), torch.ones(80), accumulate=True
    )

    def rows_sum_to_one(matrix):
        return matrix / matrix.sum(-1, keepdim=True).clamp(min=1e-9)

    transitions = rows_sum_to_one(counts.sum(0)), rows_sum_to_one(rows_sum_to_one(counts).sum(0))
    labels = torch.cat([torch.randn(10, CLASSES), torch.zeros(20, CLASSES)])
    expected = [matrix.matrix_power(k) @ labels for matrix in transitions for k in (1, 2, 3)]
    walks = Walker(flat(data), 3).walks(torch.arange(10), labels[:10], torch.arange(30))
    assert_close(torch.stack(list(walks)), torch.stack(expected))


@pytest.mark.parametrize("directed", [False, True])
def test_profiles_vote_by_ridge_regression_on_their_cosines(directed):
    data = communities(150, 200)
    data.edge_index = data.edge_index[:, : 200 if directed else None]
    edges = torch.zeros(150, 150).double()
    edges.index_put_(tuple(data.edge_index.flip(0)), edges.new_ones(1), accumulate=True)
    degrees, known = edges.sum(1).clamp(min=1), torch.randperm(150)[:70]
    y = one_hot(data.y[known]).float()

    nodes = torch.arange(150)
    alike = profiles.Profiles(Walker(flat(data), 4), nodes)
    votes = alike.votes(known, profiles.ridge(alike.cosines(known), y).float(), nodes)
    for length, scales, vote in zip((1, 2, 4), alike.scales, votes, strict=True):
        unit = (edges / degrees[:, None]).matrix_power(length) / degrees.sqrt() * scales
        norms = unit.norm(dim=1)[unit.any(1)]  # They come from 64 random directions.
        assert ((norms - 1).abs() < 0.5).all()
        ridge = Ridge(profiles.RIDGE, fit_intercept=False).fit(unit[known], y - y.mean(0))
        assert_close(vote, torch.tensor(ridge.predict(unit)).float())


def test_nodes_of_a_type_without_labels_get_the_walks_votes():
    data = communities()
    data.node_type = (~data.train_mask).long()
    assert train(data, **OPTIONS).results[0].test["accuracy"] > 0.9


@pytest.mark.parametrize("voters", [0, 32, 1000])
def test_any_number_of_voters_gives_sound_evidence(voters):
    data = communities()
    is_right = evidence_of(data, voters).logits.argmax(1) == data.y
    assert is_right[data.test_mask].float().mean() > 0.95


def test_labels_that_do_not_predict_each_other_give_no_evidence():
    assert evidence_of(communities(inside=0)) is None


def test_a_node_that_reaches_no_label_gets_no_evidence():
    data = communities()
    data.edge_index = data.edge_index[:, (data.edge_index != 7).all(0)]
    logits, reached = evidence_of(data)
    assert logits.any(1).tolist() == reached[:, 0].tolist() == [node != 7 for node in range(300)]


def test_misleading_evidence_gets_no_weight():
    y = torch.arange(300) % CLASSES
    logits = one_hot(y) + torch.randn(300, CLASSES)
    reached = torch.ones(300, 1, dtype=torch.bool)
    assert Blend.fit(KIND, logits, Evidence(-3.0 * one_hot(y), reached), y).walks == 0
    assert Blend.fit(KIND, logits, Evidence(3.0 * one_hot(y), reached), y).val_score == 1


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
    with pytest.warns(UserWarning, match="knows 0 of the 300 nodes"):
        assert_close(predict(run, other).probabilities, alone)


def test_labels_are_not_stored_without_walks(tmp_path):
    train(communities(), **OPTIONS, label_walks=0, out=tmp_path)
    assert Run.load(tmp_path).known == ([], [])
    assert predict(tmp_path, communities()).probabilities.isfinite().all()
