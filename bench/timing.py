"""The time and the peak memory of a function or a process."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import torch

from tests.support import ROOT

WARM_UP, TIMED, SHORTEST_ROUND = 0.03, 0.15, 5e-4  # Seconds for each contender.
LARGE = 50e6  # Bytes that a call adds.
SLOW = 0.2  # A peer that takes longer gets one call to warm up, and one that is timed.

# A child's own high-water mark starts at its parent's size, so a small parent must read it.
_PEAK_OF_CHILD = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def time_function(benchmark, function, device, warms_up):
    """Returns the result and the bytes that a call adds. `warms_up`: a first call tells nothing."""

    def finished():
        result = function()
        if device != "cpu":
            torch.cuda.synchronize()
        return result

    def discarded():
        finished()

    result, peak, seconds = _probe(finished, device)
    if warms_up or seconds < SLOW:
        _, peak, seconds = _probe(discarded, device)
    # A probe gives the freed memory back, and the heap takes a few calls to regain its size.
    for _ in range(3 if peak > LARGE else 0):
        before, start = seconds, perf_counter()
        discarded()
        if (seconds := perf_counter() - start) > 0.9 * before:
            break
    calls, start = 0, perf_counter()
    while seconds < SLOW and perf_counter() < start + WARM_UP:
        discarded()
        calls += 1
    seconds = (perf_counter() - start) / calls if calls else seconds
    iterations = max(1, int(SHORTEST_ROUND / seconds))
    fewest = 7 if seconds < SLOW / 4 else 3 if seconds < SLOW or warms_up else 1
    rounds = max(fewest, int(TIMED / seconds / iterations))
    benchmark.pedantic(discarded, rounds=rounds, iterations=iterations)
    return result, peak


def time_process(benchmark, command):
    """Returns the standard output and the peak bytes of the whole process."""
    wrapped = [sys.executable, "-S", "-c", _PEAK_OF_CHILD, *map(str, command)]
    output = benchmark.pedantic(subprocess.check_output, [wrapped], {"cwd": ROOT, "text": True})
    *lines, peak = output.splitlines()
    return "\n".join(lines), int(peak)


def _probe(function, device):
    if device == "cpu":
        ctypes.CDLL(None).malloc_trim(0)  # Or the call could hide in memory that was freed.
        Path("/proc/self/clear_refs").write_text("5")
        before = _process_bytes("VmRSS")
    else:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    start = perf_counter()
    result = function()
    seconds = perf_counter() - start
    peak = _process_bytes("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated()
    return result, max(0, peak - before), seconds


def _process_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])
