"""What `train` learns with no options, on graphs whose answer is known."""

from copy import copy

import pytest
import torch
from torch_geometric.data import Data, HeteroData

from hopgt.data import generate_graph
from hopgt.models import MODELS, Graph, Schema
from hopgt.models.relation_means import RelationMeans
from hopgt.train import Run, predict, train
from hopgt.train.recipe import AUTO_NETWORKS
from tests.graphs import TASKS, labelled_by
from tests.support import assert_close
from tests.test_label_walks import communities
from tests.test_runs import interrupt_after, shuffled
from tests.test_training import same_weights

SHORT = {"epochs": 40, "blocks": 2, "device": "cpu"}


def split(store):
    part = torch.arange(len(store.y)) % 5
    store.train_mask, store.val_mask, store.test_mask = part < 3, part == 3, part == 4


def with_random_edges(x, y):
    data = Data(x, torch.randint(len(x), (2, 3 * len(x))), y=y)
    split(data)
    return data


def shops(count, y):
    """Shop i has `count[i]` sales, and no columns."""
    data, shop = HeteroData(), torch.repeat_interleave(count)
    data["shop"].num_nodes, data["shop"].y = len(count), y
    data["sale"].x = torch.randn(len(shop), 1)
    data["sale", "at", "shop"].edge_index = torch.stack([torch.arange(len(shop)), shop])
    split(data["shop"])
    return data


def test_random_edges_do_not_hide_the_nodes_own_columns():
    x = torch.randn(1000, 3)
    metrics = train(with_random_edges(x, x.argmax(1)), **SHORT).metrics
    assert metrics["test_accuracy"][0] > 0.93
    assert metrics["test_accuracy"][0] > metrics["columns_accuracy"][0] - 0.02


def test_labels_that_follow_the_edges_beat_the_columns_and_the_majority():
    metrics = train(communities(), **SHORT).metrics
    assert max(metrics["columns_accuracy"] + metrics["constant_accuracy"]) < 0.5
    assert metrics["test_accuracy"][0] > 0.9


def test_neighbours_are_counted():
    count = torch.randint(1, 9, (500,))
    assert train(shops(count, (count > 3).long()), **SHORT).metrics["test_accuracy"][0] > 0.97


def test_a_label_that_only_an_edge_knows_is_learned():
    rating = torch.randn(500, 1)
    data = shops(torch.ones(500).long(), (rating[:, 0] > 0).long())
    data["sale", "at", "shop"].update({"edge_attr": rating, "feature_names": ["rating"]})
    assert train(data, **SHORT).metrics["test_accuracy"][0] > 0.9


@pytest.mark.parametrize("model", ["smooth", "h2gormer", "kagmn"])
def test_edge_features_steer_the_attention(model):
    data = shops(torch.full([20], 3), torch.arange(20) % 2)
    edges = data["sale", "at", "shop"]
    edges.edge_attr, edges.feature_names = torch.randn(60, 1), ["rating"]
    network = MODELS[model](data, 2).eval()
    before = network(data, "shop")
    edges.edge_attr = -edges.edge_attr
    assert not torch.equal(network(data, "shop"), before)


def test_a_rare_class_is_ranked_given_and_reported():
    y = (torch.arange(3000) % 31 == 0).long()
    data = with_random_edges(torch.randn(3000, 1) + 3 * y[:, None], y)
    metrics = train(data, **SHORT | {"epochs": 15}).metrics
    assert metrics["test_auc"][0] > 0.93
    assert metrics["test_average_precision"][0] > 0.5
    assert metrics["classes"]["1"]["recall"] > 0.4


def test_a_quantity_is_predicted_in_its_own_units():
    x = torch.rand(600, 1)
    data = with_random_edges(x, 1e9 + 500 * x[:, 0].double())
    run = train(data, **SHORT)
    errors = (torch.tensor(predict(run, data).labels, dtype=torch.float64) - data.y).abs()
    assert run.metrics["test_mae"][0] == pytest.approx(
        errors[data.test_mask].mean().item(), rel=1e-3
    )
    assert run.metrics["test_mae"][0] < 10 < 100 < run.metrics["constant_mae"][0]


def test_a_model_that_learns_nothing_says_so():
    y = (torch.arange(300) % 7 == 0).long() + 2 * (torch.arange(300) % 7 == 1)
    data = Data(torch.ones(300, 1), torch.empty(2, 0).long(), y=y)
    split(data)
    with pytest.warns(UserWarning, match="never predicted: 1, 2|no better than the") as caught:
        train(data, **SHORT)
    assert len(caught) == 2


@pytest.mark.parametrize("task", TASKS)
def test_a_saved_run_reproduces_its_scores(task, tmp_path):
    data = labelled_by(task, generate_graph(300, 2000))
    run = train(data, **SHORT | {"epochs": 5}, out=tmp_path)
    loaded = Run.load(tmp_path, "cpu")
    assert (loaded.task, loaded.blend, loaded.metrics) == (run.task, run.blend, run.metrics)
    assert predict(loaded, data).test_metrics == pytest.approx(run.results[0].test, rel=1e-5)


@pytest.mark.parametrize("model", AUTO_NETWORKS)
def test_neither_order_nor_unrelated_nodes_change_a_prediction(model):
    data = generate_graph(600, 6000)
    run = train(data, model, epochs=2, device="cpu")
    assert run.blend.walks
    expected, grown = predict(run, data), copy(data)
    authors = grown["author"]
    authors.x = torch.cat([authors.x, 2 * torch.randn(5000, authors.x.size(1))])
    authors.ids = authors.ids + [f"new {number}" for number in range(5000)]
    authors.num_nodes = len(authors.ids)
    del authors.y
    for found in predict(run, grown), predict(run, shuffled(data), batch_size=50):
        rows = [found.ids.index(name) for name in expected.ids]
        assert_close(found.probabilities[rows], expected.probabilities, 1e-4)


@pytest.mark.parametrize("epochs_before", [1, 3, 5, 7])
def test_it_resumes_within_any_network(epochs_before, tmp_path, monkeypatch):
    data, options = generate_graph(200, 1000), SHORT | {"epochs": 2, "seeds": 2}
    expected = train(data, **options)
    finished = interrupt_after(epochs_before, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(data, **options, out=tmp_path)
    assert same_weights(train(data, **options, out=tmp_path), expected)
    assert len(finished) == 12 + 1


def test_further_hops_reach_what_one_block_cannot():
    nodes, x = torch.arange(1500), torch.randn(1500, 1)
    data = Data(x, torch.stack([nodes.roll(1), nodes]), y=(x[:, 0] > 0).long().roll(2))
    split(data)
    near, far = (
        train(data, "deep", blocks=1, block_hops=hops, epochs=40, label_walks=0) for hops in (1, 2)
    )
    assert near.metrics["test_accuracy"][0] < 0.65 < 0.9 < far.metrics["test_accuracy"][0]


@pytest.mark.parametrize("model", AUTO_NETWORKS)
def test_a_type_without_nodes_or_incoming_edges_trains(model):
    data = shops(torch.randint(3, (50,)), torch.arange(50) % 2)
    data["empty"].x = torch.empty(0, 2)
    data["empty", "near", "shop"].edge_index = torch.empty(2, 0).long()
    logits = MODELS[model](data, 2)(data, "shop")
    logits.sum().backward()
    assert logits.shape == (50, 2)
    assert logits.isfinite().all()


def test_relation_means_equal_dense_products_at_either_end():
    few, many = torch.randint(5, (200,)), torch.randint(60, (200,))
    edges = torch.stack([torch.cat([few, many]), torch.cat([many, few])])
    data = Data(torch.randn(60, 4), edges, edge_type=2 * (torch.arange(400) // 200))
    means = RelationMeans.of(Graph.of(data, Schema.of(data)), 3)
    assert means.sizes == [5, 0, 5]
    counts = torch.zeros(3, 60, 60).index_put_(
        (data.edge_type, *edges.flip(0)), torch.ones(400), True
    )
    leaves = z, x, weights = [
        torch.randn(size, requires_grad=True) for size in [(60, 2), (60, 4), (3, 4, 2)]
    ]
    expected = z + (counts / counts.sum(2, keepdim=True).clamp(min=1) @ x @ weights).sum(0)
    found = means.add_to(z, x, weights)
    assert_close(found, expected)
    gradients = (torch.autograd.grad(y.square().sum(), leaves) for y in (found, expected))
    for pair in zip(*gradients, strict=True):
        assert_close(*pair)


def test_one_huge_cell_does_not_erase_its_column():
    x = torch.rand(400, 1)
    data = with_random_edges(x.index_fill(0, torch.tensor(0), 1e30), (x[:, 0] > 0.5).long())
    assert train(data, **SHORT).metrics["test_accuracy"][0] > 0.93


def test_a_missing_val_split_is_drawn_from_the_train_split():
    data = communities()
    del data.val_mask
    splits = train(data, **SHORT | {"epochs": 1}).splits
    assert not {*splits["train"]} & {*splits["val"]}
    assert len(splits["train"]) + len(splits["val"]) == 150
    assert 25 < len(splits["val"]) < 35


def test_rows_without_ids_are_known_by_their_contents():
    def table(order, city):
        data = shops(torch.ones(200).long(), torch.arange(200) % 2)
        x, names = torch.arange(400.0).view(2, 200).T[:, order], ["ab"[i] for i in order]
        data["shop"].update({"x": x, "feature_names": names, "kinds": {"city": "category"}})
        data["shop"].update({"codes": torch.zeros(200, 1).long(), "categories": {"city": [city]}})
        return data

    run = train(table([0, 1], "oslo"), **SHORT | {"epochs": 1})
    assert predict(run, table([1, 0], "oslo")).splits.count("train") == 120
    with pytest.warns(
        UserWarning, match="'city' of shop has no value|knows 0 of the 200"
    ) as caught:
        assert not any(predict(run, table([0, 1], "rome")).splits)
    assert len(caught) == 2
