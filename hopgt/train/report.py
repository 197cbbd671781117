"""What the commands say about a task and about a run, as lines of text."""

from collections.abc import Iterator
from statistics import mean, stdev
from typing import Any

from hopgt.data.fields import SPLITS
from hopgt.train.kinds import Regression
from hopgt.train.results import best_of
from hopgt.train.run import Run
from hopgt.train.task import Task

MOST_CLASSES = 12


def shown(text: str) -> str:
    """A name from a table, which must not steer the terminal."""
    return text[:60] if text.isprintable() else repr(text[:60])


def listed(names: list[str]) -> str:
    rest = len(names) - MOST_CLASSES
    return ", ".join(names[:MOST_CLASSES]) + f" and {rest:,} more" * (rest > 0)


def describe_task(task: Task, target: str | None) -> Iterator[str]:
    graph, kind = task.graph, task.kind
    types = [f"{t.num_nodes:,} {shown(t.name)}" for t in graph.schema.node_types]
    edges = f"{graph.edge_index.size(1):,} edges in {len(graph.schema.relations)} relations"
    yield f"graph: {listed(types)}; {edges}"
    if isinstance(kind, Regression):
        low, high = kind.values(task.train.y).aminmax()
        labels = f"from {low:.6g} to {high:.6g}, with the median {kind.shift:.6g}"
    else:
        y = task.train.y
        counts = y.bincount(minlength=kind.outputs) if y.dim() == 1 else (y > 0.5).sum(0)
        order = counts.argsort(descending=True, stable=True).tolist()
        names = [f"{shown(kind.classes[c])} ({counts[c]:,})" for c in order]
        labels = f"into {len(names):,} classes: {listed(names)}"
    yield f"task: {kind.name} of {shown(target or 'nodes')}, {labels}"
    yield "split: " + ", ".join(f"{len(getattr(task, name).y):,} {name}" for name in SPLITS)


def shortcomings(run: Run) -> Iterator[str]:
    result = best_of(run.results)
    unused = [
        shown(name) for name, s in result.class_test.items() if s["nodes"] and not s["predicted"]
    ]
    if unused:
        yield f"on the test split, these classes are never predicted: {listed(unused)}"
    if result.constant_test:
        name = "mae" if isinstance(run.task, Regression) else "macro_f1"
        gain = result.test[name] - result.constant_test[name]
        if (-gain if name == "mae" else gain) <= 0:
            yield f"the model is no better than the {_constant(run.metrics)} on the test split"


def _constant(metrics: dict[str, Any]) -> str:
    return "median" if "test_mae" in metrics else "majority"


def summary(metrics: dict[str, Any]) -> Iterator[str]:
    """`Run.metrics`, or the part of them that a prediction has."""

    def figure(name: str, values: list[float]) -> str:
        factor, form, unit = (
            (1, ".4g", "") if name.endswith(("mae", "rmse")) else (100, ".2f", " %")
        )
        spread = f" ± {factor * stdev(values):{form}}" if len(values) > 1 else ""
        return f"{factor * mean(values):{form}}{spread}{unit}"

    for key, values in metrics.items():
        part, _, name = key.partition("_")
        if part in ("test", "val") and values and name != "loss":
            others = (_constant(metrics), f"constant_{name}"), ("own columns", f"columns_{name}")
            beside = [
                f"{title} {figure(name, metrics[other])}"
                for title, other in others
                if other in metrics
            ]
            note = f"  ({', '.join(beside)})" if beside and part == "test" else ""
            yield f"{key.replace('_', ' '):24}{figure(name, values)}{note}"
    rarest = sorted(metrics.get("classes", {}).items(), key=lambda item: item[1]["nodes"])
    for name, scores in [item for item in rarest if "auc" in item[1]][:MOST_CLASSES]:
        parts = [
            f"{key.replace('_', ' ')} {scores[key]:.1%}"
            for key in ("recall", "auc", "average_precision")
        ]
        yield f"{'class ' + shown(name):23} {scores['nodes']:,} test nodes, {', '.join(parts)}"
    if "seconds_per_epoch" in metrics:
        yield f"{'seconds per epoch':24}{metrics['seconds_per_epoch']:.3f}"


def describe_blend(run: Run) -> str:
    networks = [n for n in best_of(run.results).networks if n.weight]
    parts = [f"{n.name} × {n.weight * run.blend.network:.2f}" for n in networks]
    return "model: " + " + ".join(
        parts + [f"label walks × {run.blend.walks:.2f}"] * bool(run.blend.walks)
    )
