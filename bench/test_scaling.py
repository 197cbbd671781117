"""Whole jobs with default options: on ever larger graphs, and three at once."""

import json
import sys
from dataclasses import dataclass

import pytest

from bench import cases
from bench.cases import sweep
from hopgt.data import generate_graph, write_tables

AT_ONCE = """
import subprocess, sys
jobs = [subprocess.Popen(sys.argv[2:]) for _ in range(int(sys.argv[1]))]
sys.exit(any([job.wait() for job in jobs]))"""
HOPGT = [sys.executable, "-m", "hopgt"]


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    slow: bool = True
    nodes: int = 20_000  # With ten edges each.
    jobs: int = 1


SIZES = {f"{nodes:,} nodes": Case(nodes=nodes) for nodes in (20_000, 200_000, 1_000_000)}


@pytest.fixture
def folder(case, tmp_path_factory):
    """Holds the case's graph, and its run once that is trained."""
    folder = tmp_path_factory.getbasetemp() / str(case.nodes)
    if not folder.exists():
        write_tables(generate_graph(case.nodes, 10 * case.nodes), folder / "graph")
    return folder


@sweep("hopgt train", SIZES)
def test_train(folder, measure):
    output = measure([*HOPGT, "train", folder / "graph", "--out", folder / "run", "--json"])
    assert json.loads(output)["test_accuracy"][0] > 0.9


@sweep("hopgt predict", SIZES)
def test_predict(folder, measure):
    if not (folder / "run").exists():
        pytest.skip("needs the run that test_train saves")
    paths = folder / "run", folder / "graph", "--out", folder / "labels.csv"
    assert json.loads(measure([*HOPGT, "predict", *paths, "--json"]))["test_accuracy"][0] > 0.9


@sweep(
    "trainings at once", {f"{jobs} on 5,000 nodes": Case(nodes=5000, jobs=jobs) for jobs in (1, 3)}
)
def test_at_once(case, folder, measure):
    command = [*HOPGT, "train", folder / "graph", "--json"]
    results = measure([sys.executable, "-c", AT_ONCE, case.jobs, *command]).splitlines()
    assert len(results) == case.jobs
    assert len({json.loads(line)["val_loss"][0] for line in results}) == 1
