"""Run under torchrun by test_training.py: each rank saves what `measure` gives it."""

import sys
from pathlib import Path

import torch

from hopgt.data import generate_graph
from hopgt.models import H2Gormer
from hopgt.train import Loader, Task, Trainer, TrainSettings, predict, ranks, train
from tests.graphs import TASKS, labelled_by


def measure():
    torch.manual_seed(0)
    data = generate_graph(200, 800)
    model = H2Gormer(data, 4, width=8, dropout=0.0, input_dropout=0.0).double()
    # Batches of three are shared unevenly, and some leave a rank with nothing.
    loader = Loader(model, Task.of(data, model.flatten(data)), batch_size=3)
    trainer, gradients, shares = Trainer(model, loader, TrainSettings(), seed=0), [], []
    for step in loader.steps("train", torch.Generator().manual_seed(0)):
        trainer.backward(step)
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
        shares.append(len(step.positions))
    return {
        "gradients": torch.stack(gradients),
        "shares": shares,
        "planned": loader.plan.hops.targets.tolist(),
        "val": loader.task.kind.score(trainer.logits("val"), loader.task.val.y),
        "defaults": {task: default_prediction(task) for task in TASKS},
    }


def default_prediction(task):
    """Each rank draws its own dropout, so there is none."""
    data = labelled_by(task, generate_graph(300, 2000))
    run = train(data, epochs=3, blocks=2, dropout=0.0, input_dropout=0.0, device="cpu")
    prediction = predict(run, data)
    return prediction.probabilities if prediction.classes else torch.tensor(prediction.labels)


if __name__ == "__main__":
    with ranks.process_group(torch.device("cpu")):
        torch.save(measure(), Path(sys.argv[1]) / str(ranks.rank()))
