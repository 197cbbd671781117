"""An epoch of each model, with its validation, beside the same model on the reference back end."""

from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch

import hopgt
from bench import cases
from bench.cases import sweep
from hopgt.data import generate_graph, read_tables
from hopgt.models import MODELS
from hopgt.train import Loader, Task, Trainer, TrainSettings
from tests.support import real_graph


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    """On DBLP the reference needs many gigabytes, or a Python step for each node."""

    peers: tuple[str, ...] = ("reference back end",)
    model: str = "h2gormer"
    nodes: int | None = 2000  # Of a generated graph. None is DBLP.
    settings: tuple[tuple[str, object], ...] = ()


CASES = {
    "H²Gormer, 2,000 nodes": Case(),
    "H²Gormer, 200 nodes": Case(nodes=200),
    "H²Gormer, DBLP, 4 hops": Case(nodes=None, settings=(("hops", 4),), peers=()),
    "H²Gormer, DBLP, encoder only": Case(nodes=None, settings=(("encoder_only", True),)),
    "KA-GMN, 2,000 nodes": Case(model="kagmn"),
    "KA-GMN, 200 nodes": Case(model="kagmn", nodes=200),
    "KA-GMN, DBLP": Case(model="kagmn", nodes=None, peers=()),
    "smooth, 2,000 nodes": Case(model="smooth"),
    "deep, 2,000 nodes": Case(model="deep"),
    "GPU, deep, 20,000 nodes": Case(device="cuda", model="deep", nodes=20_000, peers=()),
    "GPU, H²Gormer, 20,000 nodes": Case(device="cuda", nodes=20_000, peers=()),
    "GPU, KA-GMN, 20,000 nodes": Case(device="cuda", model="kagmn", nodes=20_000, peers=()),
}


def trainer_for(data, name, device="cpu", **settings):
    torch.manual_seed(0)
    model = MODELS[name](data, 4, **settings).to(device)
    training = TrainSettings(**model.training_defaults)
    loader = Loader(model, Task.of(data, model.flatten(data)), training.batch_size)
    return Trainer(model, loader, training, seed=0)


@sweep("models, an epoch", CASES)
def test_epoch(case, contender, measure):
    nodes, settings = case.nodes, dict(case.settings)
    data = generate_graph(nodes, 10 * nodes) if nodes else read_tables(real_graph("dblp"))
    trainer = trainer_for(data, case.model, case.device, **settings)
    with nullcontext() if contender == "hopgt" else hopgt.use_backend("reference"):
        first = measure(trainer.epoch)
    if contender == "hopgt":
        assert min(epoch.train_loss for epoch in trainer.history[1:]) < first.train_loss
    else:
        ours = trainer_for(data, case.model, **settings).epoch()
        assert first.train_loss == pytest.approx(ours.train_loss, rel=1e-3)
