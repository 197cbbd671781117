"""Regenerates the tables of docs/accuracy.md: python -m experiments.accuracy DATA...

A folder's name picks its preset. Each finished cell is kept in --out, and is not run again.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

from experiments import parse
from experiments.baselines import Sage, boost
from hopgt.data import load_graph
from hopgt.models import MODELS
from hopgt.train import train
from hopgt.train.task import labelled_type

SEEDS = 5
OWN_PRESET = "the graph's own"
BOOSTING = "boosting"
PAPERS_GRAPHS = "dblp", "acm", "acm-hgb", "freebase", "mutag"
Cell = dict[str, Any]


class Column(NamedTuple):
    settings: dict[str, Any]
    shows: str = "test"  # A key of the cell.


class Table(NamedTuple):
    columns: dict[str, Column]
    graphs: tuple[str, ...] = ()  # Empty for all.


def paper(**settings: Any) -> Column:
    return Column({"preset": "paper", **settings})


def two_blocks(hops: int) -> Column:
    return Column({"model": "deep", "blocks": 2, "block_hops": hops, "label_walks": 0, "seeds": 3})


TABLES = {
    "defaults": Table(
        {
            "hopgt": Column({}),
            "without walks": Column({}, "network_test"),
            "own columns": Column({}, "columns_test"),
            "boosting": Column({"model": BOOSTING}),
            "GraphSAGE": Column({"model": "sage", "seeds": 1}),
            "seconds": Column({}, "seconds"),
        }
    ),
    "presets": Table(
        {
            "H²Gormer": Column({"preset": OWN_PRESET, "seeds": 3}),
            "KA-GMN": Column({"model": "kagmn", "preset": OWN_PRESET, "seeds": 3}),
        },
        PAPERS_GRAPHS,
    ),
    "hops": Table(
        {f"{hops} hops": two_blocks(hops) for hops in (1, 2, 3)},
        ("minesweeper", "wisconsin", "acm"),
    ),
    "ablation": Table(
        {
            "whole": paper(),
            "without HI": paper(heterogeneous=False),
            "without SI": paper(transformer=False),
            "without LI": paper(position=False),
            "encoder alone": paper(encoder_only=True),
        },
        ("dblp", "acm", "freebase", "mutag"),
    ),
}


def run(data: Any, settings: dict[str, Any]) -> Cell:
    if settings.get("model") == BOOSTING:
        return {"test": [boost(data, str(labelled_type(data, None)))]}
    start, settings = time.process_time(), {"seeds": SEEDS, **settings}
    results = train(data, device="cpu", **settings).results
    return {
        "seconds": (time.process_time() - start) / len(results),
        "test": [result.test for result in results],
        "network_test": [result.network_test for result in results],
        "columns_test": [n.test for r in results for n in r.networks if n.name == "columns"],
    }


def measure(folder: Path, settings: dict[str, Any], out: Path) -> Cell:
    if settings.get("preset") == OWN_PRESET:
        settings = {**settings, "preset": folder.name}
    path = out / f"{','.join([folder.name, *(f'{k}={v}' for k, v in settings.items())])}.json"
    if not path.exists():
        path.write_text(json.dumps(run(load_graph(folder), settings)))
    return json.loads(path.read_text())


def metrics_of(graph: str) -> tuple[str, ...]:
    """Those that the graph's published results use."""
    if graph in ("minesweeper", "tolokers", "flights"):
        return ("auc",)
    return {"delays": ("mae",), "imdb": ("macro_f1", "micro_f1")}.get(graph, ("accuracy",))


def describe(cell: Cell, shows: str, graph: str) -> str:
    if shows == "seconds":
        return f"{cell[shows]:.0f}"
    parts = []
    for metric in metrics_of(graph):
        factor, form = (1, ".3f") if metric == "mae" else (100, ".1f")
        values = [factor * seed[metric] for seed in cell[shows]]
        spread = f" ± {stdev(values):{form}}" if values[1:] else ""
        parts.append(f"{mean(values):{form}}{spread}")
    return " / ".join(parts)


def table(title: str, graphs: list[Path], out: Path, **shared: Any) -> str:
    columns, only = TABLES[title]
    lines = [["graph", "score", *columns], ["---"] * (2 + len(columns))]
    for graph in (graph for graph in graphs if graph.name in only or not only):
        cells = [
            describe(measure(graph, settings | shared, out), shows, graph.name)
            for settings, shows in columns.values()
        ]
        lines.append([graph.name, " / ".join(metrics_of(graph.name)), *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/accuracy"))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    options = parse(parser)
    options.out.mkdir(parents=True, exist_ok=True)
    MODELS["sage"] = Sage
    for title in options.tables:
        print(table(title, options.graphs, options.out), flush=True)


if __name__ == "__main__":
    main()
