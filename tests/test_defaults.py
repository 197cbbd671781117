import json
from dataclasses import asdict

import pytest
import torch
from torch_geometric.data import Data

from hopgt.data import generate_graph
from hopgt.models import KAGMN, Graph, H2Gormer, Schema
from hopgt.train import Task, TrainSettings, train
from hopgt.train.defaults import PRESETS, graph_defaults, preset_settings, ruled_settings
from tests.support import real_graph


def defaults_of(data, given=(), model=H2Gormer):
    task = Task.of(data, Graph.of(data, Schema.of(data), torch.device("cpu")))
    chosen = graph_defaults(model, task, given, walks=True)
    assert {*chosen} <= {*ruled_settings(model)}
    return chosen


def featureless(edge_index, nodes, **more):
    data = Data(edge_index=edge_index, num_nodes=nodes, y=torch.arange(nodes) % 2, **more)
    data.train_mask = torch.arange(nodes) % 4 > 0
    data.val_mask = ~data.train_mask
    return data


def test_a_featureless_type_with_more_nodes_than_labels_is_muted():
    data = generate_graph(300, 2000)
    assert defaults_of(data)["mute"] == []
    del data["paper"].x, data["paper"].feature_names
    assert defaults_of(data)["mute"] == ["paper"]
    assert "mute" not in defaults_of(data, {"featureless"})


def test_a_type_is_not_muted_where_no_walks_take_its_place():
    data = generate_graph(600, 8000)
    del data["paper"].x, data["paper"].feature_names
    assert train(data, epochs=1).model.settings.mute == ("paper",)
    without = [train(data, epochs=1, label_walks=0)]
    data["author"].y = torch.randint_like(data["author"].y, 4)
    without.append(train(data, epochs=1))
    for run in without:
        assert (run.model.settings.mute, run.model.settings.penalize_vectors) == ((), True)


def test_featureless_targets_are_read_by_their_neighbours():
    data = generate_graph(300, 2000)
    del data["author"].x, data["author"].feature_names
    assert defaults_of(data)["mute"] == ["author"]
    assert defaults_of(featureless(torch.randint(100, (2, 400)), 100))["mute"] == []


def test_a_graph_without_features_is_read_by_its_relations_if_it_has_many():
    edges = torch.randint(100, (2, 400))
    assert defaults_of(featureless(edges, 100), model=KAGMN)["penalize_vectors"]
    rich = featureless(edges, 100, edge_type=torch.arange(400) % 12)
    assert defaults_of(rich)["featureless"] == "degree"


def test_hops_stop_before_the_sets_get_large():
    nodes = torch.arange(1000)
    assert defaults_of(featureless(torch.stack([nodes, nodes.roll(1)]), 1000))["hops"] == 3
    spokes = torch.stack([nodes, torch.zeros_like(nodes)])
    star = featureless(torch.cat([spokes, spokes.flip(0)], 1), 1000)
    assert defaults_of(star)["hops"] == 1
    assert "hops" not in defaults_of(star, {"max_per_hop"})


def test_the_papers_preset_is_the_model_as_its_class_builds_it():
    run = train(generate_graph(100, 400), preset="paper", epochs=1, device="cpu")
    assert run.model.settings == H2Gormer.settings_type()
    assert run.training == TrainSettings(epochs=1, batch_size=1024)


def test_the_callers_settings_win():
    run = train(generate_graph(100, 400), preset="dblp", epochs=1, hops=0, mute=["term"])
    assert (run.model.settings.hops, run.model.settings.mute) == (0, ("term",))
    run = train(generate_graph(100, 400), epochs=1, bias_gain=0.5, label_walks=0)
    assert (run.model.settings.bias_gain, run.training.label_walks) == (0.5, 0)


def test_a_muted_type_has_no_say():
    data = generate_graph(100, 400)
    model = H2Gormer(data, 4, mute=["paper"]).eval()
    before = model(data, "author")
    data["paper"].x = torch.randn_like(data["paper"].x)
    assert torch.equal(model(data, "author"), before)


@pytest.mark.slow
@pytest.mark.parametrize("name", json.loads(PRESETS.read_text())["h2gormer"])
def test_a_preset_fits_its_graph(name):
    run = train(real_graph(name), preset=name, epochs=1)
    used = json.loads(json.dumps(asdict(run.model.settings) | asdict(run.training)))
    assert preset_settings("h2gormer", name).items() <= used.items()
