"""Pictures of a run: its learning curves, its confusion matrix and a map of its embeddings."""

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
from hopgt.train.metrics import decide
from hopgt.train.run import Run, SeedResult, best_of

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
    y, decided = y.cpu(), decide(logits.cpu(), run.multi_label)
    nodes = f"{len(y):,} {split} nodes"
    matrix = outcomes if run.multi_label else confusion
    with rc_context(_STYLE):
        figures = [curves(run.results), matrix(decided, y, names, nodes)]
        figures.append(embedding_map(embeddings.cpu(), y, names, nodes))
        for name, figure in zip(storage.PLOTS, figures, strict=True):
            with storage.replacing(folder / name) as partial:
                figure.savefig(partial, format="png", dpi=130)


def curves(results: list[SeedResult]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    losses, accuracies = figure.subplots(1, 2)
    saved = best_of(results)
    for result in results:
        epochs = np.arange(1, len(result.history) + 1)
        train_loss, val_loss, accuracy, *_ = zip(*result.history, strict=True)
        for axes, values, name, colour in (
            (losses, train_loss, "train, with dropout and smoothing", _COLOURS[0]),
            (losses, val_loss, "validation, calibrated", _COLOURS[1]),
            (accuracies, accuracy, "the network", _COLOURS[1]),
        ):
            style = {"label": name, "marker": "."} if result is saved else {"alpha": 0.25}
            axes.plot(epochs, values, color=colour, markersize=3, **style)
    if saved.blend.walks:
        point = saved.best_epoch + 1, saved.blend.val_accuracy
        accuracies.plot(*point, "D", color=_COLOURS[2], label="with label walks")
    for axes, title in (losses, "Loss"), (accuracies, "Validation accuracy"):
        label = f"saved: seed {saved.seed}, epoch {saved.best_epoch + 1}"
        axes.axvline(saved.best_epoch + 1, color=_GREY, linestyle=":", label=label)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()
    accuracies.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def confusion(decided: Tensor, y: Tensor, names: list[str], nodes: str) -> Figure:
    group, groups = _commonest(y.bincount(minlength=len(names)), names, MOST_CLASSES)
    size = len(groups)
    counts = (group[y] * size + group[decided]).bincount(minlength=size**2).view(size, size)
    labels = {"title": f"Confusion on {nodes}", "xlabel": "predicted", "ylabel": "true"}
    return _heat_map(counts, groups, groups, **labels)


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
    legend = figure.legend(dots, ["-"] * len(dots), loc="outside right center", title="true class")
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
    return TSNE(perplexity=perplexity, init=start, max_iter=500, random_state=0).fit_transform(
        points
    )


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
