"""The kinds of task. Each owns its loss, its scores and how a network's outputs become labels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import compress
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from hopgt.data.labels import INTEGER, LABEL_SEPARATOR
from hopgt.models.encoding import positions
from hopgt.train.metrics import METRICS, class_scores, scores

TEMPERATURES = [2 ** (step / 8) for step in range(-8, 25)]
THRESHOLDS = [step / 4 for step in range(-28, 29)]  # Of a logit.


class TaskKind(ABC):
    """`logits` are [T, outputs]. A `threshold` is the logit above which a class is given."""

    name: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]] = METRICS  # The first is followed on validation.
    temperatures: ClassVar[list[float]] = TEMPERATURES
    classes: list[str]

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @abstractmethod
    def summed_loss(self, logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor: ...

    @abstractmethod
    def columns(self, y: Tensor) -> Tensor:
        """The labels as float [T, outputs]."""

    @abstractmethod
    def constant(self, y: Tensor) -> Tensor:
        """The best logits [outputs] for a node of which nothing is known."""

    @abstractmethod
    def decide(self, logits: Tensor, threshold: float = 0.0) -> Tensor:
        """In the form of `y`."""

    @abstractmethod
    def decode(self, logits: Tensor, threshold: float) -> tuple[list[Any], Tensor]:
        """Labels as users wrote them, and the probabilities [T, classes]."""

    def calibrate(self, logits: Tensor, y: Tensor) -> tuple[float, float]:
        """The lowest mean loss of logits / temperature, and that temperature.

        The plain loss rises with overconfidence while the ranking of the classes still improves,
        and so stops training too early.
        """
        losses = torch.stack([self.summed_loss(logits / t, y) for t in self.temperatures]) / len(y)
        return float(losses.min()), self.temperatures[int(losses.argmin())]

    def fit_scale(self, logits: Tensor, y: Tensor) -> float:
        """The factor that calibrates `logits`."""
        return 1 / self.calibrate(logits, y)[1]

    def fit_threshold(self, logits: Tensor, y: Tensor) -> float:
        return 0.0

    def val_score(self, logits: Tensor, y: Tensor, threshold: float = 0.0) -> float:
        return self.compare(self.decide(logits, threshold), y)[self.metrics[0]]

    def compare(self, decided: Tensor, y: Tensor) -> dict[str, float]:
        return scores(decided, y)

    def score(self, logits: Tensor, y: Tensor, threshold: float = 0.0) -> dict[str, float]:
        """Nothing for an empty split."""
        return self.compare(self.decide(logits, threshold), y) if len(y) else {}

    def by_class(self, logits: Tensor, y: Tensor, threshold: float) -> dict[str, dict[str, float]]:
        logits, y = logits.cpu(), y.cpu()
        given, has = (self.columns(v) > 0.5 for v in (self.decide(logits, threshold), y))
        ranking = self.ranking(logits)
        return {
            name: class_scores(ranking[:, c], given[:, c], has[:, c])
            for c, name in enumerate(self.classes if len(y) else ())
        }

    def ranking(self, logits: Tensor) -> Tensor:
        return logits

    def score_later(
        self, logits: Tensor, y: Tensor, classes: list[str] | None, threshold: float
    ) -> dict[str, float]:
        """Against another table's labels. A class that is new there can only be missed."""
        if classes is None:
            y, classes = as_classes(y)
        own = {_whole(name): name for name in self.classes}
        classes = [
            name if name in self.classes else own.get(_whole(name), name) for name in classes
        ]
        known = list(dict.fromkeys(self.classes + classes))
        number = positions(classes, known)
        if y.dim() == 1 and isinstance(self, Classification):
            return self.score(logits, number[y], threshold)
        has = F.one_hot(y, len(classes)) if y.dim() == 1 else y
        has = torch.zeros(len(y), len(known)).index_copy_(1, number, has.float())
        given = F.pad(self.columns(self.decide(logits, threshold)), (0, len(known) - self.outputs))
        return scores(given > 0.5, has)


def _whole(name: str) -> str:
    return match[1] if (match := INTEGER.fullmatch(name)) else name


def _best_threshold(margins: Tensor, has: Tensor) -> float:
    """The one of highest macro F1. Decisions are blurred, or a few nodes would choose it."""

    def f1(threshold: float) -> float:
        given = ((margins - threshold) * 4).sigmoid()
        if has.size(1) == 1:  # Both classes count.
            given = torch.cat([given, 1 - given], 1)
        wanted = has if has.size(1) > 1 else torch.cat([has, 1 - has], 1)
        return float((2 * (given * wanted).sum(0) / (given + wanted).sum(0).clamp(min=1)).mean())

    best = max(THRESHOLDS, key=f1)
    return best if f1(best) > f1(0.0) + 0.005 else 0.0


@dataclass(frozen=True)
class Classification(TaskKind):
    """y is int64 [T]. Of two classes, the rarer one is `positive`, and has the threshold."""

    name = "classification"
    classes: list[str]
    positive: int = 1

    def summed_loss(self, logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
        return F.cross_entropy(logits, y, reduction="sum", label_smoothing=smoothing)

    def columns(self, y: Tensor) -> Tensor:
        return F.one_hot(y, self.outputs).float()

    def constant(self, y: Tensor) -> Tensor:
        return y.bincount(minlength=self.outputs).log1p()

    def decide(self, logits: Tensor, threshold: float = 0.0) -> Tensor:
        is_positive = torch.arange(self.outputs, device=logits.device) == self.positive
        return (logits - threshold * is_positive).argmax(1)

    def decode(self, logits: Tensor, threshold: float) -> tuple[list[Any], Tensor]:
        return [self.classes[c] for c in self.decide(logits, threshold).tolist()], logits.softmax(1)

    def ranking(self, logits: Tensor) -> Tensor:
        return logits.double().log_softmax(1)

    def fit_threshold(self, logits: Tensor, y: Tensor) -> float:
        if self.outputs != 2:
            return 0.0
        margins = logits[:, self.positive] - logits[:, 1 - self.positive]
        return _best_threshold(margins[:, None], (y == self.positive).float()[:, None])

    def score(self, logits: Tensor, y: Tensor, threshold: float = 0.0) -> dict[str, float]:
        found = super().score(logits, y, threshold)
        if self.outputs == 2 and len(y):
            has = y.cpu() == self.positive
            ranked = class_scores(self.ranking(logits.cpu())[:, self.positive], has, has)
            found |= {name: ranked[name] for name in ("auc", "average_precision") if name in ranked}
        return found


@dataclass(frozen=True)
class MultiLabel(TaskKind):
    """y is float [T, classes]. All classes share one threshold."""

    name = "multilabel"
    classes: list[str]

    def summed_loss(self, logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
        y = y.to(logits.dtype) * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, y, reduction="sum") / y.size(1)

    def columns(self, y: Tensor) -> Tensor:
        return y.float()

    def constant(self, y: Tensor) -> Tensor:
        return y.mean(0).logit(1e-6)

    def decide(self, logits: Tensor, threshold: float = 0.0) -> Tensor:
        return logits > threshold

    def decode(self, logits: Tensor, threshold: float) -> tuple[list[Any], Tensor]:
        given = self.decide(logits, threshold).tolist()
        labels = [LABEL_SEPARATOR.join(compress(self.classes, row)) for row in given]
        return labels, logits.sigmoid()

    def fit_threshold(self, logits: Tensor, y: Tensor) -> float:
        return _best_threshold(logits, (y > 0.5).float())


@dataclass(frozen=True)
class Regression(TaskKind):
    """y is float [T]: (label − shift) / scale. The loss is nearly the absolute error."""

    name = "regression"
    metrics = ("mae", "rmse")
    temperatures: ClassVar[list[float]] = [2 ** (step / 48) for step in range(-12, 13)]
    classes: list[str]  # Empty.
    shift: float
    scale: float

    @property
    def outputs(self) -> int:
        return 1

    def summed_loss(self, logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
        return F.smooth_l1_loss(logits[:, 0], y.to(logits.dtype), reduction="sum", beta=0.05)

    def columns(self, y: Tensor) -> Tensor:
        return y.float()[:, None]

    def constant(self, y: Tensor) -> Tensor:
        return y.median()[None]

    def decide(self, logits: Tensor, threshold: float = 0.0) -> Tensor:
        return logits[:, 0]

    def encode(self, values: Tensor) -> Tensor:
        return ((values.double() - self.shift) / self.scale).float()

    def values(self, y: Tensor) -> Tensor:
        return y.cpu().double() * self.scale + self.shift

    def decode(self, logits: Tensor, threshold: float) -> tuple[list[Any], Tensor]:
        return self.values(logits[:, 0]).tolist(), logits[:, :0]

    def compare(self, decided: Tensor, y: Tensor) -> dict[str, float]:
        errors = self.values(decided) - self.values(y)
        return {"mae": float(errors.abs().mean()), "rmse": float(errors.square().mean().sqrt())}

    def score_later(
        self, logits: Tensor, y: Tensor, classes: list[str] | None, threshold: float
    ) -> dict[str, float]:
        return self.score(logits, self.encode(as_values(y, classes)))


KINDS: dict[str, Any] = {kind.name: kind for kind in (Classification, MultiLabel, Regression)}


def as_classes(values: Tensor) -> tuple[Tensor, list[str]]:
    """Each distinct number is a class, and NaN is none."""
    distinct = values[~values.isnan()].unique()
    y = torch.searchsorted(distinct, values.contiguous()).where(~values.isnan(), -1)
    return y, [str(value).removesuffix(".0") for value in distinct.numpy()]


def as_values(y: Tensor, classes: list[str] | None) -> Tensor:
    """float64 [T], with NaN where there is no label."""
    if classes is None:
        return y.double()
    if y.dim() == 2:
        raise ValueError(
            "a regression needs one number for each node, but some have several labels"
        )
    try:
        return torch.tensor([*map(float, classes), torch.nan], dtype=torch.float64)[y.clamp(min=-1)]
    except ValueError as error:
        raise ValueError(f"a regression needs labels that are numbers: {error}") from None
