"""Pictures of a run: its learning curves, its errors and a map of its embeddings."""

from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps, rc_context
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.manifold import TSNE
from torch import Tensor

from hopgt.train import storage
from hopgt.train.kinds import Regression
from hopgt.train.results import SeedResult, best_of
from hopgt.train.run import Run

MOST_POINTS = 1500  # t-SNE takes a few seconds for these.
MOST_CLASSES, MOST_COLOURS, LONGEST_NAME = 20, 9, 24
OTHER = "(other)"
_GREY = colormaps["tab10"](7)
_COLOURS = [colormaps["tab10"](number) for number in range(10) if number != 7]
_STYLE: Any = {
    "text.parse_math": False,  # A class may be called "$5 to $10".
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.edgecolor": "none",
    "legend.framealpha": 0.9,
}


def draw(folder: Path, run: Run, split: str, logits: Tensor, embeddings: Tensor, y: Tensor) -> None:
    """The saved seed's `logits` and `embeddings` are those of the nodes of `split`."""
    names = [n if len(n) <= LONGEST_NAME else n[: LONGEST_NAME - 1] + "…" for n in run.classes]
    y, decided = y.cpu(), run.task.decide(logits.cpu(), run.blend.threshold)
    nodes = f"{len(y):,} {split} nodes"
    with rc_context(_STYLE):
        figures = {storage.CURVES: curves(run.results, run.task.metrics[0])}
        if isinstance(run.task, Regression):
            values = run.task.values(y)
            figures[storage.ERRORS] = errors(run.task.values(decided), values, nodes)
            y, names = _quarters(values)
        else:
            matrix = outcomes if y.dim() == 2 else confusion
            figures[storage.CONFUSION] = matrix(decided, y, names, nodes)
        figures[storage.MAP] = embedding_map(embeddings.cpu(), y, names, nodes)
        for name, figure in figures.items():
            with storage.replacing(folder / name) as partial:
                figure.savefig(partial, format="png", dpi=130)


def curves(results: list[SeedResult], metric: str) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    saved = best_of(results)
    for result in results:
        epochs = np.arange(1, len(result.history) + 1)
        train_loss, val_loss, score, *_ = zip(*result.history, strict=True)
        for axes, values, name, colour in (
            (losses, train_loss, "train, with dropout and smoothing", _COLOURS[0]),
            (losses, val_loss, "validation, calibrated", _COLOURS[1]),
            (scores, score, f"the {result.networks[0].name} network", _COLOURS[1]),
        ):
            style = {"label": name, "marker": "."} if result is saved else {"alpha": 0.25}
            axes.plot(epochs, values, color=colour, markersize=3, **style)
    point = saved.best_epoch + 1, saved.blend.val_score
    scores.plot(*point, "D", color=_COLOURS[2], label="the whole model")
    for axes, title in (losses, "Loss"), (scores, f"Validation {metric}"):
        label = f"saved: seed {saved.seed}, epoch {saved.best_epoch + 1}"
        axes.axvline(saved.best_epoch + 1, color=_GREY, linestyle=":", label=label)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()
    if metric == "accuracy":
        scores.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def confusion(decided: Tensor, y: Tensor, names: list[str], nodes: str) -> Figure:
    group, groups = _commonest(y.bincount(minlength=len(names)), names, MOST_CLASSES)
    size = len(groups)
    counts = (group[y] * size + group[decided]).bincount(minlength=size**2).view(size, size)
    labels = {"title": f"Confusion on {nodes}", "xlabel": "predicted", "ylabel": "true"}
    rows, columns = counts.any(1), counts.any(0) | counts.any(1)
    true, given = ([*compress(groups, kept)] for kept in (rows, columns))
    return _heat_map(counts[rows][:, columns], true, given, **labels)


def errors(predicted: Tensor, actual: Tensor, nodes: str) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    pairs, sizes = figure.subplots(1, 2)
    step = -(-len(actual) // 10_000)
    pairs.scatter(actual[::step], predicted[::step], 8, color=_COLOURS[0], alpha=0.4, linewidths=0)
    pairs.axline((float(actual[0]),) * 2, slope=1, color=_GREY, linestyle=":")
    pairs.set(title=f"Predictions for {nodes}", xlabel="true", ylabel="predicted")
    sizes.hist((predicted - actual).numpy(), 50, color=_COLOURS[0])
    sizes.set(title="Errors", xlabel="predicted − true", ylabel="nodes")
    return figure


def _quarters(values: Tensor) -> tuple[Tensor, list[str]]:
    bounds = np.unique(np.quantile(values.numpy(), [0.25, 0.5, 0.75, 1]))
    quarter = torch.from_numpy(np.searchsorted(bounds, values.numpy()))
    return quarter, [f"up to {bound:.4g}" for bound in bounds]


def outcomes(decided: Tensor, y: Tensor, names: list[str], nodes: str) -> Figure:
    """Where a node has several labels, no one class is taken for another."""
    has = y > 0.5
    counts = torch.stack([has & decided, has & ~decided, ~has & decided]).sum(1).T
    shown = has.sum(0).argsort(descending=True, stable=True)[:MOST_CLASSES].tolist()
    rows, columns = [names[c] for c in shown], ["found", "missed", "wrongly given"]
    return _heat_map(counts[shown], rows, columns, title=f"Labels of {nodes}")


def embedding_map(embeddings: Tensor, y: Tensor, names: list[str], nodes: str) -> Figure:
    shown = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))[:MOST_POINTS]
    points, y = _to_plane(embeddings[shown].double().numpy()), y[shown]
    if y.dim() == 2:
        has = y > 0.5
        rarest = (has / has.sum(0).clamp(min=1)).argmax(1)
        y, names = rarest.where(has.any(1), len(names)), [*names, "(none)"]
        nodes += ", by rarest label"
    group, groups = _commonest(y.bincount(minlength=len(names)), names, MOST_COLOURS)
    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    axes, area = figure.subplots(), min(40, 12_000 / len(y))
    dots = []
    for number, colour in enumerate([*_COLOURS, _GREY][: len(groups)]):
        across, up = points[(group[y] == number).numpy()].T
        dots.append(axes.scatter(across, up, area, color=colour, linewidths=0))
    # Names are set afterwards, since a legend drops those that start with an underscore.
    legend = figure.legend(dots, ["-"] * len(dots), loc="outside right center", title="true label")
    for dot in legend.findobj(PathCollection):
        dot.set_sizes([40])
    for text, name in zip(legend.get_texts(), groups, strict=True):
        text.set_text(name)
    sample = f"{len(y):,} of " * (len(y) < len(embeddings))
    axes.set_title(f"t-SNE of the embeddings of {sample}{nodes}")
    axes.set_axis_off()
    return figure


def _to_plane(points: np.ndarray) -> np.ndarray:
    if len(points) < 3 or not np.ptp(points, axis=0).any():
        return np.zeros((len(points), 2))
    start = "pca" if points.shape[1] > 1 else "random"
    perplexity = min(30, (len(points) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, init=start, max_iter=500, random_state=0)
    return tsne.fit_transform(points)


def _commonest(counts: Tensor, names: list[str], most: int) -> tuple[Tensor, list[str]]:
    """Each class's group, and the groups' names. Classes past the `most` commonest share one."""
    kept = counts.argsort(descending=True, stable=True)[:most].sort().values
    group = torch.full_like(counts, len(kept)).index_copy_(0, kept, torch.arange(len(kept)))
    return group, [names[number] for number in kept.tolist()] + [OTHER] * (len(names) > most)


def _heat_map(counts: Tensor, rows: list[str], columns: list[str], **labels: str) -> Figure:
    """Writes each count, and shades it by its share of the row."""
    size = 3.5 + 0.45 * len(columns), 2.5 + 0.4 * len(rows)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(subplot_kw=labels)
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for row, column in counts.nonzero().tolist():
        ink = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, f"{counts[row, column]:,}", ha="center", va="center", color=ink)
    tilt: Any = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(columns)), columns, **(tilt if max(map(len, columns)) > 4 else {}))
    axes.set_yticks(range(len(rows)), rows)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure
