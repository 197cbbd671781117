"""The loss and the scores, for one label a target (y [T]) or several (y [T, classes])."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

METRICS = ("accuracy", "recall", "macro_f1", "micro_f1")
TEMPERATURES = [2 ** (step / 8) for step in range(-8, 25)]


def summed_loss(logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
    if y.dim() == 1:
        return cross_entropy(logits, y, reduction="sum", label_smoothing=smoothing)
    y = y.to(logits.dtype) * (1 - smoothing) + smoothing / 2
    return binary_cross_entropy_with_logits(logits, y, reduction="sum") / y.size(1)


def calibrate(logits: Tensor, y: Tensor) -> tuple[float, float]:
    """The lowest mean loss of logits / temperature, and that temperature.

    The plain loss rises with overconfidence while the ranking of the classes still improves, and
    so stops training too early.
    """
    losses = torch.stack([summed_loss(logits / t, y) for t in TEMPERATURES]) / len(y)
    return float(losses.min()), TEMPERATURES[int(losses.argmin())]


def decide(logits: Tensor, multi_label: bool) -> Tensor:
    return logits > 0 if multi_label else logits.argmax(1)


def score_logits(logits: Tensor, y: Tensor) -> dict[str, float]:
    """`METRICS`; nothing for an empty split."""
    return scores(decide(logits, y.dim() == 2), y) if len(y) else {}


def scores(predicted: Tensor, y: Tensor) -> dict[str, float]:
    """`METRICS`, as scikit-learn defines them. Recall is macro; accuracy needs the whole set."""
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
