"""Ensembles and node dropout."""

from copy import deepcopy

import pytest
import torch

from hopgt.data import generate_graph
from hopgt.models import H2Gormer
from hopgt.train import Loader, Task, Trainer, TrainSettings, predict, train
from hopgt.train.ensemble import Ensemble
from tests.support import assert_close
from tests.test_runs import interrupt_after
from tests.test_training import QUICK, same_weights

STEADY = {"width": 8, "dropout": 0.0, "input_dropout": 0.0}
BOTH = {"members": 2, "node_dropout": 0.3}


def gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def test_members_learn_as_they_would_alone_and_their_logits_are_averaged():
    data = generate_graph(200, 800)
    networks = [H2Gormer(data, 4, **STEADY) for _ in range(2)]
    ensemble = Ensemble(deepcopy(networks))
    task, losses = Task.of(data, ensemble.flatten(data)), []
    for model in (ensemble, *networks):
        loader = Loader(model, task)
        losses.append(
            Trainer(model, loader, TrainSettings(), 0).backward(next(loader.steps("train")))
        )
    assert_close(gradients(ensemble), torch.cat([*map(gradients, networks)]))
    assert_close(losses[0], (losses[1] + losses[2]) / 2)
    assert_close(ensemble(data, "author"), sum(each(data, "author") for each in networks) / 2)
    assert len(ensemble.input_weights()) == 2 * len(networks[0].input_weights())


def test_node_dropout_drops_whole_rows_in_training_alone():
    data = generate_graph(200, 800)
    model = H2Gormer(data, 4, **STEADY, node_dropout=0.5)
    inputs = model.flatten(data).inputs()
    whole, dropped = model.projection.eval()(inputs), model.projection.train()(inputs)
    kept = dropped.any(1)
    assert whole.any(1).all()
    assert 60 < kept.sum() < 140
    assert_close(dropped[kept], 2 * whole[kept])


def test_a_run_with_both_resumes_and_predicts(tmp_path, monkeypatch):
    data, options = generate_graph(300, 2000), {**QUICK, **BOTH, "epochs": 4}
    whole = train(data, **options)
    interrupt_after(2, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(data, **options, out=tmp_path)
    assert same_weights(train(data, **options, out=tmp_path), whole)
    assert predict(tmp_path, data).test_metrics == whole.results[0].test
