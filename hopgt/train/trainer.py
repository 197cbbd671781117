"""The training loop of one seed, for any `GraphModel`."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hopgt.models import Graph, GraphModel
from hopgt.settings import Settings, setting
from hopgt.train import ranks
from hopgt.train.ensemble import members_of, outputs_of_members
from hopgt.train.kinds import TaskKind
from hopgt.train.loader import Loader, Step

LARGE_GRAPH = 1_200_000


@dataclass(frozen=True)
class TrainSettings(Settings):
    epochs: int = setting(200, "most passes over the training targets", lowest=1)
    patience: int = setting(30, "stop after this many epochs without a better val loss", lowest=1)
    min_gain: float = setting(0.0, "by how much it must be better")
    batch_size: int | None = setting(
        None, "most targets in a step, over all ranks; unset, up to 16,384", lowest=1
    )
    lr: float = setting(5e-3, "Adam's learning rate")
    input_l2: float = setting(0.02, "L2 penalty on the feature weights, at 1,000 targets or fewer")
    weight_decay: float = setting(0.0, "decoupled decay of the other weights, as in AdamW")
    label_smoothing: float = setting(0.1, "label smoothing of the training loss", highest=1)
    averaging: float = setting(0.9, "decay per step of the weights' running mean", highest=1)
    label_walks: int = setting(8, "edges of the longest walk to the training labels", highest=64)
    walk_profiles: bool = setting(True, "nodes whose label walks end alike also vote")
    members: int = setting(1, "networks whose logits are averaged", lowest=1, highest=64)
    seeds: int = setting(1, "independent trainings; the best on validation is kept", lowest=1)
    seed: int = setting(0, "the first seed")


class Epoch(NamedTuple):
    train_loss: float
    val_loss: float  # At the temperature that minimises it.
    val_score: float  # The first of the task's metrics.
    temperature: float
    seconds: float


def best_epoch(history: list[Epoch]) -> int:
    return min(range(len(history)), key=lambda epoch: history[epoch].val_loss)


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    """Randomness that depends on `key` alone, and leaves the caller's as it was."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield


class Trainer:
    """Optimises `model`. What is evaluated and kept is a running mean of its weights.

    It gives up once it gains too slowly to reach the val loss `rival` in the epochs that are left.
    On a large graph, where epochs are dear, a network that is behind gets only some of them.
    """

    def __init__(
        self,
        model: GraphModel,
        loader: Loader,
        settings: TrainSettings,
        seed: int,
        rival: float = math.inf,
    ) -> None:
        self.model, self.loader, self.settings, self.seed = model, loader, settings, seed
        self.task, self.rival = loader.task, rival
        self.average = deepcopy(model, {id(model.schema): model.schema}).eval()
        self.history: list[Epoch] = []
        self.best_weights: dict[str, Tensor] = {}
        self.optimizer = _optimizer(model, settings, len(self.task.train.y))
        self.objective: nn.Module = _Objective(model, self.task.kind, settings.label_smoothing)
        if ranks.is_distributed():
            self.objective = nn.parallel.DistributedDataParallel(
                self.objective, find_unused_parameters=True
            )

    @property
    def best_epoch(self) -> int:
        return best_epoch(self.history)

    @property
    def done(self) -> bool:
        s, losses = self.settings, [epoch.val_loss for epoch in self.history]
        earlier, recent = losses[: -s.patience], losses[-s.patience :]
        if len(losses) >= s.epochs or not earlier:
            return len(losses) >= s.epochs
        left = _epochs_to_catch_up(self.task.graph, s.epochs) - len(losses)
        if left <= 0 and min(losses) > self.rival:
            return True
        needed = (min(recent) - self.rival) * s.patience / left if left > 0 else 0.0
        return min(earlier) - min(recent) <= max(s.min_gain, needed)

    def fit(
        self,
        after_epoch: Callable[[], Any] = lambda: None,
        after_step: Callable[[], Any] = lambda: None,
    ) -> None:
        """Trains until `done`, and leaves the model with its best weights."""
        while not self.done:
            self.epoch(after_step)
            after_epoch()
        self.model.load_state_dict(self.best_weights)
        self.average.load_state_dict(self.best_weights)
        self.model.zero_grad()
        self.model.eval()
        self.average.eval()

    def epoch(self, after_step: Callable[[], Any] = lambda: None) -> Epoch:
        start, device, number = time.perf_counter(), self.task.graph.device, len(self.history)
        # Seeding each epoch afresh lets a resumed run continue exactly.
        shuffle = torch.Generator().manual_seed(self.seed + number * 0x9E3779B1)
        total = torch.zeros((), device=device)
        self.model.train()
        with seeded(device, self.seed, number + 1, ranks.rank()):
            steps = self.loader.steps("train", shuffle)
            for steps_before, step in enumerate(steps, number * self.loader.num_steps("train")):
                total += self.backward(step)
                self.optimizer.step()
                self._update_average(steps_before)
                after_step()
        train_loss = float(ranks.summed(total)) / len(self.task.train.y)
        logits, y = self.logits("val"), self.task.val.y
        val_loss, temperature = self.task.kind.calibrate(logits, y)
        if not math.isfinite(train_loss + val_loss):
            raise FloatingPointError(f"the loss is not finite in epoch {number + 1}: lower --lr")
        score = self.task.kind.val_score(logits, y)
        seconds = time.perf_counter() - start
        self.history.append(Epoch(train_loss, val_loss, score, temperature, seconds))
        if self.best_epoch == number:
            self.best_weights = {name: w.clone() for name, w in self.average.state_dict().items()}
        return self.history[-1]

    def backward(self, step: Step) -> Tensor:
        """Sets the gradients of the step's mean loss, and returns this rank's summed loss."""
        self.optimizer.zero_grad()
        loss = self.objective(step.batch, self.task.train.y[step.positions])
        (loss * (ranks.count() / step.size)).backward()  # DDP averages over the ranks.
        return loss.detach() / len(members_of(self.model))

    @torch.no_grad()
    def _update_average(self, steps_before: int) -> None:
        # The mean starts short, so that the first weights are soon forgotten.
        decay = min(self.settings.averaging, steps_before / (steps_before + 4))
        for mean, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mean.lerp_(weight, 1 - decay)
        for kept, buffer in zip(self.average.buffers(), self.model.buffers(), strict=True):
            kept.copy_(buffer)

    def logits(self, split: str) -> Tensor:
        # A batch norm measures its statistics here, on the averaged weights and without dropout.
        for module in self.average.modules():
            module.training = isinstance(module, nn.BatchNorm1d)
        return self.loader.outputs(self.average, split).logits

    def state(self) -> dict[str, dict[str, Tensor]]:
        """With `history`, all that is needed to continue."""
        state = {"model": self.model.state_dict(), "average": self.average.state_dict()}
        state["best"] = self.best_weights
        for index, moments in self.optimizer.state_dict()["state"].items():
            state[f"adam{index}"] = moments
        return state

    def restore(self, state: dict[str, dict[str, Tensor]], history: list[Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.average.load_state_dict(state["average"])
        self.best_weights, self.history = state["best"], [Epoch(*epoch) for epoch in history]
        moments = {int(name[4:]): part for name, part in state.items() if name.startswith("adam")}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})


def _epochs_to_catch_up(graph: Graph, epochs: int) -> int:
    size = 10 * graph.num_nodes + graph.edge_index.size(1)  # A node costs as much as ten edges.
    return min(epochs, max(epochs * LARGE_GRAPH // size, epochs // 6))


def _optimizer(model: GraphModel, settings: TrainSettings, targets: int) -> torch.optim.Adam:
    # Adam moves a rare feature's weights as fast as a common one's, and so memorises it. A penalty
    # in the gradient holds back just those. Like any prior, it counts for less with more labels.
    penalised = model.input_weights()
    others = [p for p in model.parameters() if not any(p is weight for weight in penalised)]
    groups: list[dict[str, Any]] = [
        {"params": penalised, "weight_decay": settings.input_l2 * min(1, 1000 / targets)},
        {"params": others, "weight_decay": settings.weight_decay, "decoupled_weight_decay": True},
    ]
    return torch.optim.Adam(groups, settings.lr, fused=True)


class _Objective(nn.Module):
    """The summed loss as a module's `forward`, which is what DDP watches."""

    def __init__(self, model: GraphModel, kind: TaskKind, smoothing: float) -> None:
        super().__init__()
        self.model, self.kind, self.smoothing = model, kind, smoothing

    def forward(self, batch: Any, y: Tensor) -> Tensor:
        # Each member has its own loss: on that of their mean they would cover for one another.
        outputs = outputs_of_members(self.model, batch)
        loss = torch.stack(
            [self.kind.summed_loss(out.logits, y, self.smoothing) for out in outputs]
        ).sum()
        return loss + sum(out.penalty for out in outputs) * len(y) if len(y) else loss
