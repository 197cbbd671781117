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
from experiments.baselines import BASELINES
from hopgt.data import load_graph
from hopgt.models import MODELS
from hopgt.train import train

OWN_PRESET = "the graph's own"
SAMPLE = 32
Cell = dict[str, Any]


class Row(NamedTuple):
    settings: dict[str, Any]
    scores: str = "test"  # Or "network_test", which leaves the label walks out.


class Table(NamedTuple):
    rows: dict[str, Row]
    metrics: tuple[str, ...] = ()  # Without any, the seconds of a training.
    left_out: tuple[str, ...] = ()  # Names of graphs.


def paper(**settings: Any) -> Row:
    return Row({"preset": "paper", **settings})


def with_and_without_walks(name: str, **settings: Any) -> dict[str, Row]:
    return {name: Row(settings), f"{name}, no walks": Row(settings, scores="network_test")}


MODEL_ROWS = {
    "H²Gormer, paper's model": paper(),
    **with_and_without_walks("H²Gormer, preset", preset=OWN_PRESET),
    **with_and_without_walks("H²Gormer, defaults"),
    **with_and_without_walks("KA-GMN, defaults", model="kagmn"),
    **with_and_without_walks("GCN", model="gcn"),
    **with_and_without_walks("R-GCN", model="rgcn"),
}
ABLATIONS = {
    "whole": paper(),
    "without HI": paper(heterogeneous=False),
    "without SI": paper(transformer=False),
    "without LI": paper(position=False),
    "encoder alone": paper(encoder_only=True),
}
HOP_STUDY = {
    f"{hops} {kind}": paper(**settings, **({} if hops == 3 else {"hops": hops}))
    for hops in (1, 2, 3, 4)
    for kind, settings in (("exact", {}), ("sampled", {"max_per_hop": SAMPLE}))
    if hops > 2 or not settings
}
NO_HOP_STUDY = "acm-hgb", "freebase", "mutag"  # The paper has none for them either.
TABLES = {
    "accuracy": Table(MODEL_ROWS, ("accuracy",)),
    "recall / F1": Table(MODEL_ROWS, ("recall", "macro_f1")),
    "seconds": Table({name: row for name, row in MODEL_ROWS.items() if row.scores == "test"}),
    "ablation": Table(ABLATIONS, ("accuracy", "recall"), left_out=("acm-hgb",)),
    "hops": Table(HOP_STUDY, ("accuracy",), NO_HOP_STUDY),
    "hops, seconds": Table(HOP_STUDY, (), NO_HOP_STUDY),
}


def measure(folder: Path, settings: dict[str, Any], out: Path) -> Cell:
    if settings.get("preset") == OWN_PRESET:
        settings = {**settings, "preset": folder.name}
    path = out / f"{','.join([folder.name, *(f'{k}={v}' for k, v in settings.items())])}.json"
    if not path.exists():
        data = load_graph(folder)
        start = time.process_time()
        results = train(data, device="cpu", **settings).results
        cell = {
            "seconds": (time.process_time() - start) / len(results),
            "test": [result.test for result in results],
            "network_test": [result.network_test for result in results],
        }
        path.write_text(json.dumps(cell))
    return json.loads(path.read_text())


def describe(cell: Cell, scores: str, metrics: tuple[str, ...]) -> str:
    columns = ([100 * seed[metric] for seed in cell[scores]] for metric in metrics)
    spreads = [f"{mean(values):.1f} ± {stdev(values):.1f}" for values in columns]
    return " / ".join(spreads) or f"{cell['seconds']:.1f}"


def table(title: str, graphs: list[Path], out: Path, **shared: Any) -> str:
    rows, metrics, left_out = TABLES[title]
    graphs = [graph for graph in graphs if graph.name not in left_out]
    lines = [[title, *(graph.name for graph in graphs)], ["---"] * (1 + len(graphs))]
    for name, row in rows.items():
        cells = (measure(graph, {**row.settings, **shared}, out) for graph in graphs)
        lines.append([name, *(describe(cell, row.scores, metrics) for cell in cells)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/accuracy"))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    options = parse(parser)
    options.out.mkdir(parents=True, exist_ok=True)
    MODELS.update(BASELINES)
    for title in options.tables:
        print(table(title, options.graphs, options.out, seeds=5), flush=True)


if __name__ == "__main__":
    main()
