"""Writing a result loses no file, and shows none to more users than before."""

import os
import stat
from pathlib import Path

import pytest

from hopgt.cli import main
from hopgt.data import generate_graph, write_tables
from hopgt.train import Run, storage, train


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tables(generate_graph(200, 1000), "graph")
    train("graph", epochs=1, out="run", label_walks=0)


def predict(*options):
    return main(["predict", "run", "graph", *options])


@pytest.mark.parametrize("option", ["--out", "--embeddings"])
@pytest.mark.parametrize("name", ["graph/nodes/author.parquet", "run/weights.safetensors"])
def test_an_input_behind_a_link_is_not_replaced(folder, name, option):
    raw = Path(name).rename("raw").resolve()
    Path(name).symlink_to(raw)
    before = raw.read_bytes()
    for out in "raw", name:
        assert predict("--out", "p.csv", option, out) == 2
    assert Path(name).read_bytes() == before


def test_an_output_keeps_its_permissions_and_its_link(folder):
    Path("private.csv").touch(0o600)
    Path("link.csv").symlink_to("private.csv")
    assert predict("--out", "link.csv") == 0
    assert Path("link.csv").is_symlink()
    assert Path("private.csv").read_text().startswith('"id"')
    assert stat.S_IMODE(Path("private.csv").stat().st_mode) == 0o600


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    (tmp_path / "file").touch(0o640)
    with storage.replacing(tmp_path / "file") as partial:
        assert stat.S_IMODE(partial.stat().st_mode) == 0o600


def test_a_pipe_is_refused_and_kept(folder):
    os.mkfifo("pipe")
    assert predict("--out", "pipe") == 2
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("writes", range(3))
def test_a_failed_write_leaves_the_old_run_whole(folder, monkeypatch, writes):
    def contents():
        return {file.name: file.read_bytes() for file in Path("run").iterdir()}

    def fsync(handle, outcomes=[None] * writes):
        if not outcomes:
            raise OSError("No space left on device")
        outcomes.pop()

    before, other = contents(), train("graph", epochs=1, seed=1, label_walks=0)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        other.save("run", overwrite=True)
    assert contents() == before
    assert Run.load("run").results[0].seed == 0
