"""Each command as a whole process, beside the same command on the reference back end."""

import json
import sys

import pytest

from bench.cases import Case, sweep
from hopgt.train import train

BESIDE_REFERENCE = Case(peers=("reference back end",))
ON_REFERENCE = """
import sys, hopgt, hopgt.cli
with hopgt.use_backend("reference"):
    sys.exit(hopgt.cli.main())"""
EPOCHS = 20


def command(contender, *arguments):
    program = ["-m", "hopgt"] if contender == "hopgt" else ["-c", ON_REFERENCE]
    return [sys.executable, *program, *arguments]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run's folder, and its accuracy."""
    folder = tmp_path_factory.mktemp("bench") / "run"
    trained = train(None, preset="paper", out=folder, epochs=EPOCHS, device="cpu")
    return folder, trained.metrics["test_accuracy"]


@sweep("commands", {f"hopgt train, {EPOCHS} epochs on 2,000 nodes": BESIDE_REFERENCE})
def test_train(contender, measure, run):
    options = "--preset", "paper", "--no-plots", "--epochs", EPOCHS, "--device", "cpu", "--json"
    output = measure(command(contender, "train", *options))
    assert json.loads(output)["test_accuracy"] == pytest.approx(run[1], abs=0.03)


@sweep("commands", {"hopgt predict, 2,000 nodes": BESIDE_REFERENCE})
def test_predict(contender, measure, run, tmp_path):
    options = "--out", tmp_path / "labels.csv", "--device", "cpu", "--json"
    output = measure(command(contender, "predict", run[0], *options))
    assert json.loads(output)["test_accuracy"] == pytest.approx(run[1], abs=0.01)


@sweep("commands", {"hopgt check": Case()})
def test_check(contender, measure):
    assert "hop_attention" in measure(command(contender, "check"))  # It fails on a wrong result.
