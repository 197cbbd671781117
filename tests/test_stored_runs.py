"""Runs that earlier releases saved."""

import json
import shutil

import pytest
import torch

from hopgt.data import generate_graph
from hopgt.train import Run, predict, storage, train
from tests.support import ROOT, assert_close
from tests.test_runs import edit, interrupt_after

STORED = ROOT / "tests" / "stored"
FIRST_NODES_PROBABILITIES = {
    "h2gormer-1": [0.255171, 0.266038, 0.241966, 0.236825],
    "kagmn-1": [0.310979, 0.335494, 0.240266, 0.113261],
    "h2gormer-2": [0.999591, 0.000002, 0.000405, 0.000001],
    "h2gormer-3": [0.999836, 0.000001, 0.000164, 0.000000],
    "auto-4": [0.999203, 0.000097, 0.000627, 0.000073],
}
OPTIONS = {"width": 4, "layers": 1, "encoder_layers": 1, "epochs": 3, "device": "cpu"}


def graph_of(name):
    return generate_graph(100, 400) if name.endswith("-1") else generate_graph(400, 3000)


@pytest.mark.parametrize("name", FIRST_NODES_PROBABILITIES)
def test_a_stored_run_predicts_as_it_did(name, tmp_path):
    run = Run.load(STORED / name)
    stored = json.loads((STORED / name / "run.json").read_text())["metrics"]
    assert run.metrics == stored
    run.save(tmp_path)
    for each in (run, tmp_path):
        probabilities = predict(each, graph_of(name)).probabilities[0]
        assert_close(probabilities, torch.tensor(FIRST_NODES_PROBABILITIES[name]))


@pytest.mark.parametrize(
    ("name", "began"),
    [
        ("unfinished-1", (1, 0, False)),
        ("unfinished-2", (0.1, 8, False)),
        ("unfinished-3", (0.1, 8, True)),
    ],
)
def test_an_unfinished_run_resumes_with_its_own_defaults(name, began, tmp_path, monkeypatch):
    shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
    history = storage.read_tensors(tmp_path / storage.CHECKPOINT)[1]["history"]
    with pytest.raises(FileExistsError, match="width 4, not 8"):
        train(graph_of(name), out=tmp_path, **{**OPTIONS, "width": 8})
    finished = interrupt_after(2, monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(graph_of(name), out=tmp_path, **OPTIONS)
    run = train(graph_of(name), out=tmp_path, **OPTIONS)
    assert len(finished) == 1
    assert run.results[0].history == [*map(tuple, history), *finished]
    training = run.training
    assert (run.model.settings.bias_gain, training.label_walks, training.walk_profiles) == began


@pytest.mark.parametrize(("name", "value"), [("members", 2), ("node_dropout", 0.5)])
def test_an_unfinished_run_does_not_take_up_a_newer_setting(name, value, tmp_path):
    shutil.copytree(STORED / "unfinished-2", tmp_path, dirs_exist_ok=True)
    data, options = graph_of("unfinished-2"), {**OPTIONS, name: value}
    with pytest.raises(FileExistsError, match=f"{name} .*, not {value}"):
        train(data, out=tmp_path, **options)
    again, fresh = train(data, out=tmp_path, overwrite=True, **options), train(data, **options)
    assert again.metrics["val_loss"] == fresh.metrics["val_loss"]


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("run.json", lambda run: run["results"][0].update(best_epoch=99)),
        ("ids.json", lambda ids: ids["known"]["ids"].pop()),
    ],
)
def test_a_damaged_run_without_checksums_is_refused(file, change, tmp_path):
    shutil.copytree(STORED / "h2gormer-3", tmp_path, dirs_exist_ok=True)
    edit(tmp_path / file, change)
    with pytest.raises(ValueError, match="is damaged"):
        Run.load(tmp_path)
