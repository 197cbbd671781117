"""The scores of decisions and of rankings."""

import torch
from torch import Tensor

METRICS = ("accuracy", "recall", "macro_f1", "micro_f1")


def scores(predicted: Tensor, y: Tensor) -> dict[str, float]:
    """`METRICS`, as scikit-learn defines them, for y of [T] or [T, classes].

    Recall is macro, and accuracy needs the whole set.
    """
    predicted, y = predicted.cpu(), y.cpu()
    if y.dim() == 1:
        right = predicted == y
        size = int(max(predicted.max(), y.max())) + 1
        counts = torch.stack([v.bincount(minlength=size) for v in (y[right], predicted, y)])
        counts = counts[:, counts.any(0)]
    else:
        y = y > 0.5
        right = (predicted == y).all(1)
        counts = torch.stack([v.sum(0) for v in (predicted & y, predicted, y)])
    hits, claimed, actual = counts.double()
    values = (
        right.double().mean(),
        (hits / actual.clamp(min=1)).mean(),
        (2 * hits / (claimed + actual).clamp(min=1)).mean(),
        2 * hits.sum() / (claimed + actual).sum().clamp(min=1),
    )
    return {name: float(value) for name, value in zip(METRICS, values, strict=True)}


def class_scores(ranking: Tensor, given: Tensor, has: Tensor) -> dict[str, float]:
    """Of one class, from each node's score and whether it was given the class, or has it."""
    from sklearn.metrics import average_precision_score, roc_auc_score  # It takes a while to load.

    found: dict[str, float] = {"nodes": int(has.sum()), "predicted": int(given.sum())}
    if has.any():
        found["recall"] = float(given[has].double().mean())
    if has.any() and not has.all():
        found["auc"] = float(roc_auc_score(has, ranking))
        found["average_precision"] = float(average_precision_score(has, ranking))
    return found
