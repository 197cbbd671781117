"""Times hopgt beside its peers. The summary gives the speed-up of each case."""

from collections import defaultdict
from time import perf_counter

import pytest
import torch

from bench.floor import ceilings, floor

_medians = defaultdict(dict)
_floors = {}


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """The device of a GPU case. Skips the case where there is none."""
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    yield torch.device(request.param)
    torch.cuda.empty_cache()


def _finished(function):
    def run():
        result = function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return result

    return run


def _warm_up(function):
    """Compiles, and gives the scheduler time to spread new threads over the cores."""
    until = perf_counter() + 0.5
    while perf_counter() < until:
        function()


@pytest.fixture
def measure(benchmark):
    """`measure(case, contender, function)` times `function` after a warm-up; returns its result.

    The contender "hopgt" is compared with the fastest other one of the same case. On a GPU it
    also passes `work=Work(...)`, from bench/floor.py, and is compared with that floor.
    """

    def time(case, contender, function, work=None):
        function = _finished(function)
        _warm_up(function)
        benchmark.group, benchmark.name = case, contender
        result = benchmark(function)
        if benchmark.stats:
            _medians[case][contender] = benchmark.stats.stats.median
            if work is not None and contender == "hopgt":
                _floors[case] = floor(work)
        return result

    return time


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section(f"speed-up over the fastest peer, {torch.get_num_threads()} threads")
    for case, medians in _medians.items():
        peers = {name: seconds for name, seconds in medians.items() if name != "hopgt"}
        if peers and "hopgt" in medians:
            peer, ours = min(peers, key=peers.get), medians["hopgt"]
            terminalreporter.line(
                f"{case}: {peers[peer] / ours:.1f}x "
                f"(hopgt {ours * 1e3:.3g} ms, {peer} {peers[peer] * 1e3:.4g} ms)"
            )
    if _floors:
        _report_floors(terminalreporter)


def _report_floors(terminalreporter):
    rate = ceilings()
    terminalreporter.section(f"distance from the floor, {torch.cuda.get_device_name()}")
    terminalreporter.line(
        f"ceilings: {rate.nbytes / 1e12:.2f} TB/s, {rate.flops / 1e12:.0f} TFLOP/s in float32, "
        f"{rate.tensor_flops / 1e12:.0f} TFLOP/s on tensor cores"
    )
    for case, (seconds, resource) in _floors.items():
        ours = _medians[case]["hopgt"]
        terminalreporter.line(
            f"{case}: {ours / seconds:.1f}x the floor "
            f"(hopgt {ours * 1e3:.3g} ms, {resource} {seconds * 1e3:.3g} ms)"
        )
