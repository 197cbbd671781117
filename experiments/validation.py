"""Scores settings without the test labels."""

from collections.abc import Iterator
from copy import copy
from typing import Any

import torch

from hopgt.train import train
from hopgt.train.results import SeedResult
from hopgt.train.task import labelled_type, node_store

FOLDS = 5


def cross_validate(data: Any, **settings: Any) -> Iterator[SeedResult]:
    """Trains with each fifth of the train and val nodes as the val split, and no test split.

    One val split of 200 nodes cannot tell settings apart that differ by a point.
    """
    data = copy(data)
    store = node_store(data, labelled_type(data, None))
    known = store.train_mask | store.val_mask
    store.y, store.test_mask = store.y.where(known, -1), torch.zeros_like(known)
    rank = torch.randperm(int(known.sum()), generator=torch.Generator().manual_seed(0))
    fold = torch.full_like(store.y, -1).masked_scatter(known, rank % FOLDS)
    for number in range(FOLDS):
        store.train_mask, store.val_mask = known & (fold != number), fold == number
        yield train(data, seed=number, device="cpu", **settings).results[0]
