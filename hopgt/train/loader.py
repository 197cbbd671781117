"""Cuts a task into batches. Each rank owns, and searches for, every n-th target of a split."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt.models import GraphModel, Output
from hopgt.train import ranks
from hopgt.train.ensemble import members_of
from hopgt.train.task import Task

# Test targets come first: a sampled set depends on its row, and prediction plans them alone.
_PLAN_ORDER = ("test", "val", "train")

LARGEST_BATCH = 16384


class Step(NamedTuple):
    batch: Any
    positions: Tensor  # Of this rank's targets, in the split.
    size: int  # Targets on all ranks together.


class Loader:
    """Serves every model that has the settings of `model`, whatever its weights."""

    def __init__(self, model: GraphModel, task: Task, batch_size: int | None = None) -> None:
        network = members_of(model)[0]
        share = -(-len(task.train.targets) // network.steps_per_epoch)
        self.batch_size = batch_size or min(max(share, network.smallest_batch), LARGEST_BATCH)
        self.model, self.task = model, task
        self.rank, self.ranks = ranks.rank(), ranks.count()
        owned = [getattr(task, split).targets[self.rank :: self.ranks] for split in _PLAN_ORDER]
        self.first_row = {
            split: sum(map(len, owned[:index])) for index, split in enumerate(_PLAN_ORDER)
        }
        self.plan = model.plan(task.graph, torch.cat(owned))
        self.whole: dict[str, Step] = {}

    def steps(self, split: str, shuffle: torch.Generator | None = None) -> Iterator[Step]:
        """Ranks that shuffle alike share each batch that one process would have had."""
        count = len(getattr(self.task, split).targets)
        if count <= self.batch_size:
            if split not in self.whole:
                self.whole[split] = self._step(split, torch.arange(count))
            yield self.whole[split]
            return
        order = torch.arange(count) if shuffle is None else torch.randperm(count, generator=shuffle)
        for positions in order.tensor_split(self.num_steps(split)):
            yield self._step(split, positions)

    @torch.no_grad()
    def outputs(self, model: GraphModel, split: str) -> Output:
        """Of the whole split, on every rank."""
        targets = getattr(self.task, split).targets
        widths = [model.num_classes, model.settings.width]
        joined = torch.zeros(len(targets), sum(widths), dtype=torch.float32, device=targets.device)
        for step in self.steps(split):
            joined[step.positions] = torch.cat(model.run(step.batch)[:2], 1).float()
        return Output(*ranks.summed(joined).split(widths, 1))

    def num_steps(self, split: str) -> int:
        return -(-len(getattr(self.task, split).targets) // self.batch_size)

    def _step(self, split: str, positions: Tensor) -> Step:
        own = positions[positions % self.ranks == self.rank].to(self.task.graph.device)
        batch = self.model.batch(self.plan, self.first_row[split] + own // self.ranks)
        return Step(batch, own, len(positions))
