"""Times hopgt beside its peers. The summary gives the speed-up of each case."""

from collections import defaultdict

import pytest
import torch

_medians = defaultdict(dict)


def _finished(function):
    def run():
        result = function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return result

    return run


@pytest.fixture
def measure(benchmark):
    """`measure(case, contender, function)` times `function` after a warm-up; returns its result.

    The contender "hopgt" is compared with the fastest other one of the same case.
    """

    def time(case, contender, function):
        function = _finished(function)
        function()
        benchmark.group, benchmark.name = case, contender
        result = benchmark(function)
        if benchmark.stats:
            _medians[case][contender] = benchmark.stats.stats.median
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
