import re

import pytest
import torch

from experiments import accuracy
from experiments.baselines import Sage, boost
from experiments.validation import cross_validate
from hopgt.data import generate_graph
from hopgt.models import MODELS
from tests.graphs import TASKS, labelled_by

optuna = pytest.importorskip("optuna")
search = pytest.importorskip("experiments.search")

SMALL = {"width": 8, "epochs": 1}


def test_cross_validation_reads_no_test_label():
    data = generate_graph(200, 800)
    first = [result.blend for result in cross_validate(data, **SMALL)]
    authors = data["author"]
    assert authors.test_mask.any()
    authors.y = authors.y.where(~authors.test_mask, torch.randint(4, (60,)))
    assert [result.blend for result in cross_validate(data, **SMALL)] == first


def test_the_search_returns_its_best_trial(monkeypatch):
    monkeypatch.setattr(search, "cross_validate", lambda *a, **k: cross_validate(*a, **k, epochs=1))
    data, study = (
        generate_graph(100, 400),
        optuna.create_study(sampler=optuna.samplers.RandomSampler(0)),
    )
    best = search.search(data, study, trials=3, preset={"width": 32})
    assert [trial.params["width"] for trial in study.trials[:2]] == [64, 32]
    losses = [
        result.blend.val_loss for result in search.cross_validate(data, model="h2gormer", **best)
    ]
    assert sum(losses) / 5 == pytest.approx(min(trial.value for trial in study.trials))


@pytest.mark.parametrize("task", TASKS)
def test_boosting_reads_the_neighbours(task):
    data = labelled_by(task, generate_graph(2000, 30_000))
    alone, both = (boost(data, "author", neighbors=each) for each in (False, True))
    assert both["mae"] < alone["mae"] if "mae" in both else both["accuracy"] > alone["accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize("title", accuracy.TABLES)
def test_each_table_is_filled(title, tmp_path, monkeypatch):
    monkeypatch.setattr(accuracy, "load_graph", lambda folder: generate_graph(100, 400))
    monkeypatch.setattr(accuracy, "SEEDS", 2)
    monkeypatch.setitem(MODELS, "sage", Sage)
    graph = tmp_path / ("acm" if title == "hops" else "dblp")
    header, _, row = accuracy.table(title, [graph], tmp_path, **SMALL).splitlines()
    assert row.count("|") == header.count("|") == 3 + len(accuracy.TABLES[title].columns)
    assert re.fullmatch(rf"\| {graph.name} \| accuracy \|[\d. ±|]+", row)
