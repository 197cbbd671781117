"""Where settings come from: the class, a preset or the caller."""

import json
from dataclasses import asdict

import pytest
import torch

from hopgt.data import generate_graph
from hopgt.models import H2Gormer
from hopgt.train import TrainSettings, train
from hopgt.train.recipe import PRESETS, implied_model, preset_settings, recipes
from tests.support import real_graph


@pytest.mark.parametrize(
    ("preset", "settings", "model"),
    [
        (None, {}, "auto"),
        (None, {"width": 8, "lr": 0.1, "block_hops": 2}, "auto"),
        (None, {"hops": 2}, "h2gormer"),
        ("paper", {}, "h2gormer"),
    ],
)
def test_a_preset_or_a_setting_of_its_own_asks_for_h2gormer(preset, settings, model):
    assert implied_model(preset, settings) == model


def test_a_setting_goes_to_each_network_that_has_it():
    columns, smooth, deep = recipes("auto", {"blocks": 1, "lr": 0.5})
    assert columns.settings["blocks"] == deep.settings["blocks"] == 1
    assert "blocks" not in smooth.settings
    assert {recipe.training.lr for recipe in (columns, smooth, deep)} == {0.5}
    with pytest.raises(ValueError, match=r"'hops' is a setting of .*h2gormer.*the model is auto"):
        recipes("auto", {"hops": 1})


def test_the_papers_preset_is_the_model_as_its_class_builds_it():
    run = train(generate_graph(100, 400), preset="paper", epochs=1, device="cpu")
    assert run.model.settings == H2Gormer.settings_type()
    assert run.training == TrainSettings(
        epochs=1, batch_size=1024, label_walks=0, walk_profiles=False
    )


def test_the_callers_settings_win():
    run = train(generate_graph(100, 400), preset="dblp", epochs=1, hops=0, mute=["term"])
    assert (run.model.settings.hops, run.model.settings.mute) == (0, ("term",))
    run = train(generate_graph(100, 400), "kagmn", epochs=1, bias_gain=0.5, label_walks=0)
    assert (run.model.settings.bias_gain, run.training.label_walks) == (0.5, 0)


def test_a_muted_type_has_no_say():
    data = generate_graph(100, 400)
    model = H2Gormer(data, 4, mute=["paper"]).eval()
    before = model(data, "author")
    data["paper"].x = torch.randn_like(data["paper"].x)
    assert torch.equal(model(data, "author"), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "name"),
    [
        (m, name)
        for m, own in json.loads(PRESETS.read_text()).items()
        for name in own
        if name != "paper"
    ],
)
def test_a_preset_fits_its_graph(model, name):
    run = train(real_graph(name), model, preset=name, epochs=1, label_walks=0)
    used = json.loads(json.dumps(asdict(run.model.settings) | asdict(run.training)))
    assert preset_settings(model, name).items() <= used.items()
