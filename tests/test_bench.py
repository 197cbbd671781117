"""The benchmark harness, on a tiny case."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

WRONG_PEER = """
import torch
torch.Tensor.topk = lambda self, k, largest: torch.topk(self, k, largest=not largest)
"""


def test_the_sweep_reports_right_results_only(tmp_path, monkeypatch):
    """The peer with a broken top-k is in one of the two cases."""
    pytest.importorskip("pytest_benchmark")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # Or the child would time nothing.
    (tmp_path / "wrong_peer.py").write_text(WRONG_PEER)
    chosen = "tiny_30_nodes or tiny_30_8"
    files = ["bench/test_hop_partition.py", "bench/test_knn.py"]
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", str(ROOT))])
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "wrong_peer", "-k", chosen, *files],
        cwd=ROOT,
        env=os.environ | {"OUT": str(tmp_path), "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert "1 failed" in finished.stdout, finished.stdout
    row, other = json.loads((tmp_path / "results.json").read_text())["cases"]
    (wrong,) = other["failed_peers"]
    assert wrong not in other["contenders"]
    assert other["speed_up"]
    assert (row["subject"], row["case"]) == ("hop partition", "tiny: 30 nodes")
    seconds = {name: figures["seconds"] for name, figures in row["contenders"].items()}
    assert row["speed_up"] == min(seconds["SciPy"], seconds["dense product"]) / seconds["hopgt"]
    assert 0 < row["floor_seconds"] < seconds["hopgt"]
    assert "| tiny: 30 nodes |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "speedup.png").read_bytes().startswith(b"\x89PNG")
