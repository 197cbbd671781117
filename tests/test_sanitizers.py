"""Under .ci/sanitizers: each sanitizer reports a kernel that is handed a wrong output."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import torch
from hopgt import _native
edges, memory = torch.zeros(2, 99_999).long(), torch.empty(8 * 99_999, dtype=torch.uint8)
sources, edge_ids = {}
grouped = torch.empty(2).long(), sources, edge_ids
_native.cpu.edge_sets(edges, 1, torch.empty(1).long(), grouped, 2)"""


@pytest.mark.parametrize(
    ("kind", "outputs", "report"),
    [
        ("address", "torch.empty(99_998).int(), None", "heap-buffer-overflow"),
        ("address", "memory[1:], None", "misaligned address"),
        ("thread", "memory, memory", "data race"),
    ],
    ids=["too short", "misaligned", "overlapping"],
)
def test_a_fault_is_reported(kind, outputs, report):
    if os.environ.get("HOPGT_SANITIZER") != kind:
        pytest.skip(f"needs `.ci/sanitizers {kind}`")
    program = PROGRAM.format(outputs)
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert report in result.stderr
    assert "group_edges.cpp" in result.stderr
