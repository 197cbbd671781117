"""Times one contender of one case in each test, and reports those whose results are right."""

import os
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest
import torch
from threadpoolctl import threadpool_limits

from bench import CORES, report
from bench.cases import OURS
from bench.floor import floor
from bench.timing import time_function, time_process
from hopgt import _native
from tests.support import ROOT

# Torch's workers stay bound. Other libraries' threads, and child processes, would all inherit this
# thread's one core, and the peers would run at half their speed.
os.environ.pop("OMP_PROC_BIND", None)
os.sched_setaffinity(0, CORES)

if torch.backends.cpu.get_cpu_capability() == "AVX2":  # As under `./dev bench-avx2`.
    _native.cpu = import_module("hopgt._native.avx2")


def pytest_configure(config):
    config.option.benchmark_quiet = True  # The report replaces its table for each case.


def pytest_collection_modifyitems(items):
    """Time on a GPU may run out. So hopgt goes first, compiled peers last, and subjects in turn."""
    turns = Counter()

    def place(item):
        entry = item.callspec.params["entry"]
        if entry.case.device == "cpu":
            return 0, 0
        stage = 1 if entry.contender == OURS else 3 if "compiled" in entry.contender else 2
        turns[stage, entry.subject] += 1
        return stage, turns[stage, entry.subject]

    items.sort(key=place)


@pytest.fixture
def record(entry, record_property):
    """This test's line in the report."""
    case = entry.case
    line = {"subject": entry.subject, "case": entry.name, "contender": entry.contender}
    record_property("record", line := line | {"device": case.device, "headline": case.headline})
    return line


@pytest.fixture
def case(entry, record):
    """The test's `Case`, with its threads set and torch seeded."""
    case, threads = entry.case, torch.get_num_threads()
    if case.device != "cpu" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    torch.manual_seed(0)
    if case.threads is None:
        yield case
    else:
        with threadpool_limits(case.threads):
            torch.set_num_threads(case.threads)
            yield case
        torch.set_num_threads(threads)
    torch.cuda.empty_cache()


@pytest.fixture
def contender(entry):
    return entry.contender


@pytest.fixture
def measure(benchmark, entry, case, contender, record):
    """`measure(function, work)` times `function()` and returns its result, which the test checks.

    `work` gives the floor; see bench/floor.py. In place of a function, a list is a command, which
    runs once and gives its standard output.
    """

    def run(function, work=None):
        benchmark.group, benchmark.name = f"{entry.subject}, {entry.name}", entry.contender
        if isinstance(function, list):
            result, peak = time_process(benchmark, function)
        else:
            warms_up = contender == OURS or "compiled" in contender
            result, peak = time_function(benchmark, function, case.device, warms_up)
        if benchmark.stats:
            stats = benchmark.stats.stats
            record.update(seconds=stats.median, iqr=stats.iqr, rounds=stats.rounds, peak_bytes=peak)
            if work is not None and entry.contender == OURS:
                record["floor_seconds"], record["floor_resource"] = floor(work, case.device)
        return result

    return run


def pytest_terminal_summary(terminalreporter):
    records = [
        record | {"outcome": outcome}
        for outcome in ("passed", "skipped", "failed", "error")
        for test in terminalreporter.stats.get(outcome, [])
        for name, record in getattr(test, "user_properties", [])
        if name == "record"
    ]
    if rows := report.rows_of(records):
        folder = Path(os.environ.get("OUT", ROOT / "build" / "benchmarks"))
        terminalreporter.section("speed-up over the fastest peer")
        terminalreporter.line(report.write(rows, folder))
        terminalreporter.line(f"The table, its JSON and a plot are in {folder}")
