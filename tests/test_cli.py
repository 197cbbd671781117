import csv
import json
import os
import subprocess
import sys
from importlib import import_module

import pytest
import torch

from hopgt.cli import main
from hopgt.train import Trainer


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """Customers of two kinds, which only their purchases tell apart."""
    monkeypatch.chdir(tmp_path)
    splits = ["train", "train", "train", "val", "test"]
    tables = {
        "nodes/customer": ["id,label,split"]
        + [f"{i:03},{'ab'[i % 2]},{splits[i % 5]}" for i in range(60)]
        + ["new,,"],
        "nodes/product": ["id,price", "cheap,2", "dear,90000"],
        "edges/customer__buys__product": ["src,dst", "new,dear"]
        + [f"{i:03},{['cheap', 'dear'][i % 2]}" for i in range(60)],
    }
    for name, lines in tables.items():
        (tmp_path / "shop" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "shop" / f"{name}.csv").write_text("\n".join(lines))
    return tmp_path


def hopgt(command):
    return main(command.split())


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_from_tables_to_predictions(shop, capsys):
    assert hopgt("train shop --epochs 20 --seeds 2 --no-position --out run --json") == 0
    trained = json.loads(capsys.readouterr().out)
    assert trained["test_accuracy"] == trained["test_recall"] == trained["test_macro_f1"] == [1, 1]
    assert trained["seconds_per_epoch"] > 0
    assert json.loads((shop / "run/run.json").read_text())["settings"]["position"] is False
    assert len(list(shop.glob("run/*.png"))) == 3

    assert hopgt("predict run shop --out labels.csv --embeddings e.csv --json") == 0
    assert json.loads(capsys.readouterr().out)["test_accuracy"] == [1]
    rows = read(shop / "labels.csv")
    assert [(row["id"], row["label"]) for row in (rows[7], rows[-1])] == [
        ("007", "b"),
        ("new", "b"),
    ]
    assert float(rows[0]["p_a"]) + float(rows[0]["p_b"]) == pytest.approx(1)
    assert len(read(shop / "e.csv")[0]) == 1 + 64


def test_predict_reads_the_graph_as_training_did(shop, capsys):
    assert hopgt("train shop --directed --epochs 1 --out run --no-plots") == 0
    assert not list(shop.glob("run/*.png"))
    capsys.readouterr()
    assert hopgt("predict run shop --out labels.csv") == 0
    assert "warning" not in capsys.readouterr().err


def test_default_run_is_on_a_generated_graph(capsys):
    assert hopgt("train --epochs 15") == 0
    out, err = capsys.readouterr()
    assert "generated graph" in err
    assert float(out.split()[2]) > 80


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "COMMAND"),
        ("train missing", "missing: neither a folder"),
        ("train shop --hops -1", "hops to be at least 0"),
        ("train shop --hops two", "--hops: invalid int"),
        ("train shop --lr nan", "lr to lie in"),
        ("train shop --width 30", "multiple of heads"),
        ("train shop --model gcn", "invalid choice"),
        ("train shop --hops 2 --blocks 2", "but the model is h2gormer"),
        ("train shop --colour", "--colour"),
        ("train shop --preset shop", "preset of h2gormer among ['paper'"),
        ("train shop --mute product,shelf", "cannot mute 'shelf'"),
        ("train shop --device abacus", "device abacus"),
        ("train shop --device cuda:99", "device cuda:99"),
        ("train shop --target product", "among ['customer']"),
        ("train shop --out shop/nodes/product.csv", "product.csv"),
        ("predict shop shop --out a.csv", "is not a run"),
        ("predict run shop --out shop/nodes/customer.csv", "among the inputs"),
        ("predict run shop --out a.csv --embeddings a.csv", "file of its own"),
    ],
)
def test_bad_input_is_one_line_and_status_2(shop, capsys, command, cause):
    assert hopgt(command) == 2
    out, err = capsys.readouterr()
    assert not out
    assert len(err.splitlines()) == 1
    assert cause in err


def test_hop_sets_that_cannot_fit_are_refused_with_the_flag(shop, capsys, monkeypatch):
    partition = import_module("hopgt.ops.searches.hop_partition")
    monkeypatch.setattr(partition, "memory_limit", lambda device: 150_000)
    assert hopgt("train --hops 3 --out run") == 2
    assert "--max-per-hop" in capsys.readouterr().err
    assert not (shop / "run").exists()
    assert hopgt("train --max-per-hop 4 --epochs 1") == 0


def test_it_says_what_it_trains_on_and_what_the_score_is_worth(shop, capsys):
    assert hopgt("train shop --epochs 20 --out run --no-plots") == 0
    out, err = capsys.readouterr()
    assert "task: classification of customer, into 2 classes: a (18), b (18)" in err
    assert "split: 36 train, 12 val, 12 test" in err
    assert "100.00 %  (majority 50.00 %, own columns 50.00 %)" in out.splitlines()[0]

    assert hopgt("predict run shop --out labels.csv") == 0
    assert "the run knows 2 of the 2 nodes of product" in capsys.readouterr().err
    splits = [row["split"] for row in read(shop / "labels.csv")]
    assert splits == ["train", "train", "train", "val", "test"] * 12 + [""]


def test_a_regression_from_tables(shop, capsys):
    table = shop / "shop/nodes/customer.csv"
    table.write_text(table.read_text().replace(",a,", ",10,").replace(",b,", ",250,"))
    assert hopgt("train shop --task regression --epochs 60 --out run --json") == 0
    assert json.loads(capsys.readouterr().out)["test_mae"][0] < 20
    assert (shop / "run/errors.png").exists()
    assert hopgt("predict run shop --out labels.csv") == 0
    last = read(shop / "labels.csv")[-1]
    assert [*last] == ["id", "label", "split"]
    assert float(last["label"]) == pytest.approx(250, abs=25)


def test_running_out_of_memory_is_one_line(capsys, monkeypatch):
    monkeypatch.setattr(Trainer, "epoch", lambda *_: torch.empty(2**58))
    assert hopgt("train") == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith("hopgt: error: out of memory")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, "3000 1"), ({"OMP_WAIT_POLICY": "active", "OMP_NUM_THREADS": "2"}, "None 2")],
)
def test_a_command_shares_the_machine_unless_told_otherwise(given, expected):
    program = """
import os, joblib, hopgt.cli, torch
joblib.cpu_count = lambda: 1  # As under a container's quota of one core.
hopgt.cli.main()
print(os.environ.get("GOMP_SPINCOUNT"), torch.get_num_threads())"""
    others = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-c", program, "inspect"]
    done = subprocess.run(command, env=others | given, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == expected
