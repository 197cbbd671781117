"""`hopgt inspect`."""

import numpy as np
import pytest

from hopgt.cli import main
from tests.tables import as_csv, write

ROWS = np.arange(300)
DRAW = np.random.default_rng(0).integers(1000, size=300)


@pytest.fixture
def inspect(tmp_path, capsys):
    def inspect(files, *options):
        assert main(["inspect", str(write(tmp_path, files)), *options]) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return inspect


def test_types_columns_task_and_split_are_shown(inspect):
    files = {
        "nodes/user.csv": "id,label,split,age,city,joined\n"
        "a,yes,train,31.1,Oslo,2024-01-31\nb,no,val,,NA,\nc,no,test,45,Rome,2024-03-01\n",
        "nodes/film.parquet": {"id": [1], "x": [[1, 2]]},
        "edges/user__rates__film.csv": "src,dst,stars\na,1,4\nb,1,5\n",
    }
    assert inspect(files) == [
        "node type film: 1 nodes",
        "a vector of 2 numbers",
        "node type user: 3 nodes",
        "age number, 31.1 to 45, 1 gaps",
        "joined date ISO8601, 2024-01-31T00:00:00 to 2024-03-01T00:00:00, 1 gaps",
        "city category, 2 values, 1 gaps",
        "relation film__rev_rates__user: 2 edges",
        "relation user__rates__film: 2 edges",
        "stars number, 4 to 5",
        "graph: 1 film, 3 user; 4 edges in 2 relations",
        "task: classification of user, into 2 classes: yes (1), no (0)",
        "split: 1 train, 1 val, 1 test",
    ]


def test_a_graph_without_labels(inspect):
    assert inspect({"nodes/n.csv": "id\na\n"})[-1] == "task: none, since no node has a label"


@pytest.mark.parametrize(
    ("label", "leak"),
    [
        (DRAW > 500, 1_700_000_000 + DRAW),
        (DRAW % 3, np.array(["red", "green", "blue"])[DRAW % 3]),
        (DRAW < 100, np.where(DRAW < 100, "", ROWS % 7)),
        (DRAW / 8, DRAW * 3),
        (np.array(["a", "a|b", "b"])[DRAW % 3], DRAW % 3),
    ],
    ids=["large numbers", "categories", "gaps", "regression", "multi-label"],
)
def test_a_column_that_gives_the_label_away_is_flagged(inspect, label, leak):
    hint = DRAW + np.random.default_rng(1).integers(1000, size=300)
    lines = inspect({"nodes/n.csv": as_csv(id=ROWS, label=label, hint=hint, row=ROWS, leak=leak)})
    (warning,) = [line for line in lines if line.startswith("warning")]
    assert "column leak alone predicts the label" in warning


def test_users_text_does_not_steer_the_terminal(tmp_path, capsys):
    text = "\x1b[2J"
    nodes = {"id": ROWS, "label": np.where(DRAW > 500, text, "b"), text: DRAW}
    nodes[f"{text}name"] = [f"{text}{row}" for row in ROWS]
    assert main(["inspect", str(write(tmp_path, {"nodes/n.csv": as_csv(**nodes)}))]) == 0
    write(tmp_path, {"edges/n__to__n.csv": f"src,dst\n0,{text}\n"})
    assert main(["inspect", str(tmp_path)]) == 2
    for output in capsys.readouterr():
        assert "\x1b" not in output
        assert "\\x1b[2" in output
