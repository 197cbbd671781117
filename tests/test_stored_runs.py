"""Runs that earlier releases saved. Each was trained on `generate_graph(100, 400)`."""

import json
import shutil

import pytest
import torch

from hopgt.data import generate_graph
from hopgt.train import Run, predict, storage, train
from tests.support import ROOT, assert_close
from tests.test_runs import interrupt_after

STORED = ROOT / "tests" / "stored"
FIRST_NODES_PROBABILITIES = {
    "h2gormer-1": [0.255171, 0.266038, 0.241966, 0.236825],
    "kagmn-1": [0.310979, 0.335494, 0.240266, 0.113261],
}


@pytest.mark.parametrize("name", FIRST_NODES_PROBABILITIES)
def test_a_stored_run_predicts_as_it_did(name, tmp_path):
    run = Run.load(STORED / name)
    assert run.metrics == json.loads((STORED / name / "run.json").read_text())["metrics"]
    run.save(tmp_path)
    for each in (run, tmp_path):
        probabilities = predict(each, generate_graph(100, 400)).probabilities[0]
        assert_close(probabilities, torch.tensor(FIRST_NODES_PROBABILITIES[name]))


def test_an_unfinished_run_resumes_with_the_defaults_that_it_began_with(tmp_path, monkeypatch):
    shutil.copytree(STORED / "unfinished-1", tmp_path, dirs_exist_ok=True)
    history = storage.read_tensors(tmp_path / storage.CHECKPOINT)[1]["history"]
    options = {"width": 4, "layers": 1, "encoder_layers": 1, "epochs": 3, "device": "cpu"}
    finished = interrupt_after(2, monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(generate_graph(100, 400), out=tmp_path, **options)
    run = train(generate_graph(100, 400), out=tmp_path, **options)
    assert len(finished) == 1
    assert run.results[0].history == [*map(tuple, history), *finished]
    assert (run.model.settings.bias_gain, run.training.label_walks) == (1, 0)
