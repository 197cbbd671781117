import json
import socket
import subprocess
import sys

import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, recall_score
from torch_geometric.data import Data

from hopgt.data import generate_graph
from hopgt.models import H2Gormer
from hopgt.train import Loader, Task, Trainer, TrainSettings, predict, train
from hopgt.train.metrics import scores
from hopgt.train.trainer import Epoch
from tests.support import ROOT, assert_close, real_graph

QUICK = {"width": 16, "layers": 1, "encoder_layers": 2, "hops": 2, "device": "cpu"}
WIDE = {**QUICK, "width": 64}


def same_weights(first, second):
    pairs = zip(first.model.state_dict().values(), second.model.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


@pytest.mark.parametrize("multi_label", [False, True])
def test_scores_equal_scikit_learns(multi_label):
    if multi_label:
        predicted, y = torch.rand(2, 60, 4) < torch.tensor([0.5, 0.1, 0.8, 0.0])
    else:
        predicted, y = torch.tensor([0, 1, 5])[torch.randint(3, (60,))], torch.randint(3, (60,))
    expected = {
        "accuracy": accuracy_score(y, predicted),
        "recall": recall_score(y, predicted, average="macro", zero_division=0),
        "macro_f1": f1_score(y, predicted, average="macro", zero_division=0),
        "micro_f1": f1_score(y, predicted, average="micro"),
    }
    assert scores(predicted, y.float() if multi_label else y) == pytest.approx(expected)


@pytest.mark.parametrize("settings", [{}, {"batch_size": 32, "max_per_hop": 8}], ids=str)
def test_learns_from_features_on_wild_scales(settings):
    data = generate_graph(600, 8000)
    for store in data.node_stores[:3]:
        store.x = (store.x + 100) * torch.logspace(-6, 9, 16)
    run = train(data, **WIDE, **settings, epochs=12 if settings else 30)
    assert run.metrics["test_accuracy"][0] > 0.8


def test_learns_several_labels():
    data = generate_graph(600, 8000)
    field = data["author"].y
    data["author"].y = torch.stack([field < 2, field % 2 == 0], 1).float()
    data["author"].y[:5], data["author"].classes = torch.nan, ["low", "even"]
    assert train(data, **WIDE, epochs=50).metrics["test_micro_f1"][0] > 0.8


def test_test_labels_change_nothing_but_the_score():
    data = generate_graph(300, 2000)
    state = torch.get_rng_state()
    first = train(data, **QUICK, epochs=4, seeds=2)
    assert torch.equal(torch.get_rng_state(), state)
    authors = data["author"]
    authors.y = authors.y.where(~authors.test_mask, (authors.y + 1) % 4)
    second = train(data, **QUICK, epochs=4, seeds=2)
    assert same_weights(first, second)
    assert first.results[0].test != second.results[0].test
    assert first.results[0].blend.val_loss != first.results[1].blend.val_loss


def test_stops_early_and_keeps_the_best_epoch():
    data = generate_graph(300, 0)
    data["author"].y = torch.randint(4, (90,))
    run = train(data, **QUICK, patience=3)
    (result,) = run.results
    assert len(result.history) == result.best_epoch + 4
    mask = data["author"].val_mask
    probabilities = predict(run, data).probabilities[mask]
    loss = torch.nn.functional.nll_loss(probabilities.log(), data["author"].y[mask]).item()
    assert loss == pytest.approx(min(epoch.val_loss for epoch in result.history), rel=1e-5)


@pytest.mark.parametrize(
    ("large_from", "rival", "epochs"), [(10**6, 0.0, 60), (1000, 0.0, 24), (1000, 0.9, 60)]
)
def test_only_a_network_that_is_behind_on_a_large_graph_is_cut_short(
    large_from, rival, epochs, monkeypatch
):
    monkeypatch.setattr("hopgt.train.trainer.LARGE_GRAPH", large_from)
    data = generate_graph(200, 500)
    model = H2Gormer(data, 4)
    loader = Loader(model, Task.of(data, model.flatten(data)))
    trainer = Trainer(model, loader, TrainSettings(epochs=60, patience=23), 0, rival)
    while not trainer.done:  # The loss falls steadily, and passes 0 only in the last epoch.
        trainer.history.append(Epoch(0, 1 - len(trainer.history) / 58.5, 0, 1, 0))
    assert len(trainer.history) == epochs


def test_a_models_penalty_is_trained():
    class Penalised(H2Gormer):
        def run(self, batch):
            return super().run(batch)._replace(penalty=5 * self.extra)

    data = generate_graph(200, 500)
    model = Penalised(data, 4)
    model.extra = torch.nn.Parameter(torch.zeros(()))
    loader = Loader(model, Task.of(data, model.flatten(data)), batch_size=10)
    Trainer(model, loader, TrainSettings(), seed=0).backward(next(loader.steps("train")))
    assert model.extra.grad.item() == pytest.approx(5)


def test_an_epoch_visits_each_target_once():
    data = generate_graph(200, 500)
    model = H2Gormer(data, 4)
    task = Task.of(data, model.flatten(data))
    steps = list(Loader(model, task, batch_size=10).steps("train", torch.Generator()))
    assert max(step.size for step in steps) <= 10
    visited = torch.cat([step.positions for step in steps]).tolist()
    assert visited != sorted(visited) == list(range(len(task.train.y)))


def test_bad_tasks_are_refused():
    data = generate_graph(200, 500)
    with pytest.raises(FloatingPointError, match="--lr"):
        train(data, **QUICK, lr=1e9)
    data["author"].val_mask = data["author"].train_mask
    with pytest.raises(ValueError, match="both the train and the val split"):
        train(data)
    data["paper"].y = torch.zeros(100, dtype=torch.int64)
    with pytest.raises(ValueError, match="--target"):
        train(data)
    with pytest.raises(ValueError, match="no labelled node is in the train split"):
        train(data, target="paper")
    with pytest.raises(ValueError, match="needs labels"):
        train(Data(edge_index=torch.tensor([[0], [1]]), num_nodes=2))


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


@pytest.mark.slow
@pytest.mark.usefixtures("loopback")
def test_two_ranks_give_one_processs_gradients_and_predictions(tmp_path):
    from tests.two_ranks import measure

    torchrun("-m", "tests.two_ranks", tmp_path)
    alone, first, second = measure(), torch.load(tmp_path / "0"), torch.load(tmp_path / "1")
    assert sorted(first["planned"] + second["planned"]) == sorted(alone["planned"])
    assert 0 in first["shares"] + second["shares"]
    for rank in (first, second):
        assert_close(rank["gradients"], alone["gradients"], 1e-6)
        assert rank["val"] == pytest.approx(alone["val"])
        for task, expected in alone["defaults"].items():
            assert_close(rank["defaults"][task], expected, 1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("loopback")
def test_torchrun_prints_and_saves_once(tmp_path):
    options = "--epochs 2 --width 16 --max-per-hop 2 --batch-size 100 --device cpu --json"
    done = torchrun("-m", "hopgt", "train", "--out", tmp_path, *options.split())
    metrics = json.loads(done.stdout)
    assert done.stderr.count("generated graph") == 1
    again = predict(tmp_path, None).test_metrics
    assert {name: [value] for name, value in again.items()} == {
        name: metrics[f"test_{name}"] for name in again
    }


@pytest.mark.slow
def test_dblp_accuracy():
    assert train(real_graph("dblp"), hops=4).metrics["test_accuracy"][0] >= 0.93
