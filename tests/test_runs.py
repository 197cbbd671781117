import csv
import json
from itertools import compress

import pyarrow.parquet
import pytest
import torch
from torch_geometric.data import Data

from hopgt.data import generate_graph
from hopgt.train import Prediction, Run, Trainer, predict, storage, train
from tests.support import assert_close
from tests.test_training import QUICK, WIDE, same_weights

SAMPLED = {"max_per_hop": 2, "batch_size": 20}


@pytest.fixture
def data():
    return generate_graph(300, 2000)


def shuffled(data):
    """The same graph with its rows, columns, types and class numbers in another order."""
    other, place = type(data)(), {}
    for name, store in reversed(data.node_items()):
        rows, copy = torch.randperm(store.num_nodes), other[name]
        place[name] = rows.argsort()
        copy.num_nodes, copy.ids = store.num_nodes, [store.ids[row] for row in rows]
        if "x" in store:
            copy.x = store.x[rows].roll(1, 1)
            copy.feature_names = store.feature_names[-1:] + store.feature_names[:-1]
        if "y" in store:
            copy.y, copy.classes = 3 - store.y[rows], store.classes[::-1]
    for relation, store in reversed(data.edge_items()):
        source, destination = store.edge_index.flip(1)
        ends = place[relation[0]][source], place[relation[2]][destination]
        other[relation].edge_index = torch.stack(ends)
    return other


def interrupt_after(epochs, monkeypatch):
    """Returns the list of epochs that have run since."""
    original, finished = Trainer.epoch, []

    def epoch(self, after_step):
        if len(finished) == epochs:
            finished.append(None)
            raise KeyboardInterrupt
        finished.append(original(self, after_step))

    monkeypatch.setattr(Trainer, "epoch", epoch)
    monkeypatch.setattr(storage, "CHECKPOINT_TIME_SHARE", 1e9)
    return finished


@pytest.mark.parametrize("settings", [{}, SAMPLED], ids=str)
def test_predict_reproduces_the_test_metrics_by_id(data, tmp_path, settings):
    run = train(data, **QUICK, **settings, epochs=3, seeds=2, out=tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {
        "run.json",
        "ids.json",
        "weights.safetensors",
    }
    assert Run.load(tmp_path).metrics == run.metrics
    saved = min(run.results, key=lambda result: result.blend.val_loss)
    first, second = predict(tmp_path, data), predict(run, shuffled(data), batch_size=7)
    assert first.test_metrics == second.test_metrics
    assert first.test_metrics == saved.test
    rows = [second.ids.index(name) for name in first.ids]
    assert_close(second.probabilities[rows], first.probabilities)
    assert_close(second.embeddings[rows], first.embeddings)


def test_unseen_nodes_are_predicted_from_their_neighbours():
    data = generate_graph(600, 8000)
    run = train(data, **WIDE, epochs=30, label_walks=0)
    known = predict(run, data)
    data["author"].ids = [f"new {name}" for name in data["author"].ids]
    data["venue"].ids = ["brand new", *data["venue"].ids, "newer"]
    data["venue"].num_nodes += 2
    data["paper", "published_in", "venue"].edge_index[1] += 1
    data["venue", "rev_published_in", "paper"].edge_index[0] += 1
    assert_close(predict(run, data).probabilities, known.probabilities)

    data["venue"].ids = [f"new {name}" for name in data["venue"].ids]
    unseen = predict(run, data)
    assert not torch.equal(unseen.probabilities, known.probabilities)
    assert (unseen.probabilities.argmax(1) == data["author"].y).float().mean() > 0.8
    assert unseen.test_metrics == {}


def test_a_plain_data_with_several_labels(tmp_path):
    part = torch.arange(30) % 3
    data = Data(torch.randn(30, 4), torch.randint(30, (2, 60)), y=torch.rand(30, 2).round())
    data.train_mask, data.val_mask, data.test_mask = part == 0, part == 1, part == 2
    run = train(data, **QUICK, epochs=2)
    run.save(tmp_path)
    prediction = predict(tmp_path, data)
    assert prediction.test_metrics["micro_f1"] == run.metrics["test_micro_f1"][0]
    given = prediction.probabilities > torch.tensor(run.blend.threshold).sigmoid()
    assert prediction.labels == ["|".join(compress("01", row)) for row in given]


def test_float64_as_torchs_default_dtype(tmp_path):
    data = generate_graph(300, 2000)
    torch.set_default_dtype(torch.float64)
    try:
        run = train(data, **QUICK, out=tmp_path)
        assert predict(tmp_path, data).test_metrics == run.results[0].test
    finally:
        torch.set_default_dtype(torch.float32)
    assert next(run.model.parameters()).dtype == torch.float64


def test_a_missing_relation_is_reported(data):
    run = train(data, **QUICK, epochs=1)
    with pytest.raises(ValueError, match="batch_size"):
        predict(run, data, batch_size=-1)
    del data["paper", "mentions", "term"]
    with pytest.warns(UserWarning, match="lacks.*paper__mentions__term"):
        predict(run, data)


@pytest.mark.parametrize("epochs_before", [2, 3, 4])
def test_an_interrupted_run_resumes_exactly(data, tmp_path, monkeypatch, epochs_before):
    settings = {**QUICK, **SAMPLED, "epochs": 3, "seeds": 2}
    expected = train(data, **settings)
    finished = interrupt_after(epochs_before, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(data, **settings, out=tmp_path)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        Run.load(tmp_path)
    resumed = train(data, **settings, out=tmp_path)
    assert len(finished) == 6 + 1
    assert same_weights(resumed, expected)
    assert [r.test for r in resumed.results] == [r.test for r in expected.results]


def test_an_unfinished_run_is_not_resumed_with_other_settings_or_data(data, tmp_path, monkeypatch):
    interrupt_after(1, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(data, **QUICK, epochs=2, out=tmp_path)
    with pytest.raises(FileExistsError, match="epochs 2, not 3"):
        train(data, **QUICK, epochs=3, out=tmp_path)
    data["term"].x[0, 0] += 1
    with pytest.raises(FileExistsError, match="other data"):
        train(data, **QUICK, epochs=2, out=tmp_path)
    assert train(data, **QUICK, epochs=2, out=tmp_path, overwrite=True).metrics["epochs"] == [2]


def test_a_run_is_replaced_only_when_asked_and_only_by_a_finished_one(data, tmp_path, monkeypatch):
    first = train(data, **QUICK, epochs=1, out=tmp_path)
    with pytest.raises(FileExistsError, match="--overwrite"):
        train(data, **QUICK, out=tmp_path)
    with pytest.raises(FileExistsError, match="--overwrite"):
        first.save(tmp_path)
    with storage.claimed(tmp_path, True), pytest.raises(FileExistsError, match="another training"):
        first.save(tmp_path, overwrite=True)
    interrupt_after(1, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(data, **QUICK, epochs=2, seed=1, out=tmp_path, overwrite=True)
    assert same_weights(Run.load(tmp_path, "cpu"), first)
    second = train(data, **QUICK, epochs=2, seed=1, out=tmp_path, overwrite=True)
    assert same_weights(Run.load(tmp_path, "cpu"), second)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    file = tmp_path / "file"
    file.write_text("old")

    def write():
        with storage.replacing(file) as partial:
            partial.write_text("half")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("run.json", lambda run: run.update(format_version=5), "version 5"),
        ("run.json", lambda run: run["task"]["classes"].reverse(), "run.json was changed"),
        ("run.json", lambda run: run["results"][0]["blend"].pop(), "run.json was changed"),
        ("run.json", lambda run: run.pop("sha256"), "is damaged"),
        ("ids.json", lambda ids: ids["nodes"]["venue"].pop(), "ids.json was changed"),
    ],
)
def test_damaged_and_newer_runs_are_refused(data, tmp_path, file, change, cause):
    train(data, **QUICK, epochs=1, out=tmp_path)
    edit(tmp_path / file, change)
    with pytest.raises(ValueError, match=cause):
        Run.load(tmp_path)


def test_weights_that_are_cut_off_or_another_runs_are_refused(data, tmp_path):
    first, second = (tmp_path / name / "weights.safetensors" for name in "ab")
    for seed, file in enumerate([first, second]):
        train(data, **QUICK, epochs=1, seed=seed, out=file.parent)
    second.replace(first)
    with pytest.raises(ValueError, match=r"weights\.safetensors was changed, or is another run's"):
        Run.load(first.parent)
    first.write_bytes(b"cut off")
    with pytest.raises(ValueError, match=r"weights\.safetensors: is damaged"):
        Run.load(first.parent)


def test_a_column_that_has_moved_is_reported(data):
    run = train(data, **QUICK, epochs=1)
    data["paper"].x[:, 3] += 1000
    with pytest.warns(UserWarning, match=f"{data['paper'].feature_names[3]!r} of paper has moved"):
        predict(run, data)


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    plain, formulas = ["007", "-3", 'é, "a"\nb'], ["=1+1", "+a", "-1+2", "@a", " =a", "\tb"]
    text, numbers = plain + formulas, torch.rand(9, 1)
    prediction = Prediction(text, ["=c"], text, numbers, numbers, {})
    prediction.write(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "label", "p_=c"]
    assert [row[:2] for row in rows] == [[t, t] for t in plain + [f"'{f}" for f in formulas]]
    assert torch.equal(torch.tensor([[float(row[2])] for row in rows]), numbers)
    prediction.write(tmp_path / "out.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet")["id"].to_pylist() == text
