"""The generated graph, published datasets, and writing tables."""

import json
import shutil
import socket
import subprocess
import sys
import urllib.error
import zipfile

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import scatter

from hopgt.data import generate_graph, load_graph, read_tables, write_tables
from tests.support import ROOT, real_graph
from tests.tables import write


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("a test tried to download")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setenv("HOPGT_CACHE", str(tmp_path))
    return tmp_path


def assert_same_graph(actual, expected):
    assert actual.metadata() == expected.metadata()
    for first, second in zip(actual.stores, expected.stores, strict=True):
        assert set(first.keys()) == set(second.keys())
        for key, value in first.items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(value, second[key], rtol=0, atol=0, equal_nan=True)
            else:
                assert value == second[key]


def split_sizes(store):
    return [int(store[f"{part}_mask"].sum()) for part in ("train", "val", "test")]


@pytest.mark.parametrize(("nodes", "edges"), [(100, 0), (100, 1_000), (12_345, 67_890)])
def test_generated_sizes(nodes, edges):
    data = generate_graph(nodes, edges, labelled_share=0.5)
    assert data.validate()
    assert (data.num_nodes, data.num_edges) == (nodes, edges)
    author = data["author"]
    assert sum(split_sizes(author)) == (author.y >= 0).sum() == round(author.num_nodes / 2)


def test_generated_graph_follows_its_seed_alone():
    assert_same_graph(load_graph(None), generate_graph(seed=0))
    assert not generate_graph(seed=1)["author"].y.equal(generate_graph()["author"].y)


def test_generated_labels_need_two_hops():
    data = generate_graph()
    author = data["author"]

    def gather(x, relation):
        source, destination = data[relation].edge_index
        return scatter(x[source], destination, reduce="mean")

    def accuracy(x):
        weights = torch.linalg.lstsq(
            x[author.train_mask], torch.eye(4)[author.y[author.train_mask]]
        )
        return ((x @ weights.solution).argmax(1) == author.y)[author.test_mask].float().mean()

    assert accuracy(author.x) < 0.45
    assert accuracy(gather(data["paper"].x, "rev_writes")) < 0.6
    assert accuracy(gather(gather(data["term"].x, "rev_mentions"), "rev_writes")) > 0.9


@pytest.mark.parametrize("multi_label", [False, True])
def test_written_tables_read_back(tmp_path, multi_label):
    data = generate_graph(200, 1_000, labelled_share=0.8)
    del data["term"].feature_names
    if multi_label:
        y = data["author"].y
        data["author"].y = torch.rand(len(y), 4).round().where(y[:, None] >= 0, torch.nan)
    write_tables(data, tmp_path)
    assert_same_graph(load_graph(tmp_path), data)
    with pytest.raises(FileExistsError, match="is not empty"):
        write_tables(data, tmp_path)


def test_written_columns_of_every_kind_read_back(tmp_path):
    files = {
        "nodes/n.csv": "id,label,f,day,zip,c\n=1+1,0.5,1,2024-01-31 10:00:01,01581,=A1\nb,,,,,NA\n",
        "edges/n__to__n.csv": "src,dst,w,c\n=1+1,b,2,web\nb,b,,\n",
    }
    data = read_tables(write(tmp_path / "a", files))
    write_tables(data, tmp_path / "b")
    assert_same_graph(read_tables(tmp_path / "b"), data)


def test_a_feature_is_not_written_over_the_ids(tmp_path):
    data = generate_graph(100, 0)
    data["term"].feature_names[0] = "id"
    with pytest.raises(ValueError, match="a feature cannot be named 'id'"):
        write_tables(data, tmp_path)


def test_unknown_source():
    with pytest.raises(FileNotFoundError, match=r"dbpl: neither a folder .* dblp"):
        load_graph("dbpl")


def test_failed_download_is_one_line(monkeypatch):
    def fail(self):
        raise urllib.error.URLError("no\nnetwork")

    monkeypatch.setattr("torch_geometric.datasets.HGBDataset.download", fail)
    with pytest.raises(FileNotFoundError, match=r"dblp: not in .* not downloaded: .*no network"):
        load_graph("dblp")


def test_mutag_through_pyg(cache):
    shutil.copytree(real_graph("pyg/mutag/raw"), cache / "mutag/raw")
    data = load_graph("MUTAG")
    assert data.validate()
    assert (data.num_nodes, data.num_edges, len(data.edge_types)) == (23_644, 148_454, 46)
    train, val, test = split_sizes(data["entity"])
    assert (train + val, test) == (272, 68)
    assert abs(val - 272 / 5) <= 2
    assert (data["entity"].y >= 0).sum() == 340
    assert load_graph("mutag", directed=True).num_edges == 148_454 // 2


@pytest.mark.slow
def test_dblp_through_pyg(cache):
    with zipfile.ZipFile(real_graph("pyg/hgb/DBLP.zip")) as archive:
        archive.extractall(cache / "hgb/dblp/raw")
    data, tables = load_graph("dblp"), read_tables(real_graph("dblp"))
    assert (data.node_types, data.num_edges) == (tables.node_types, tables.num_edges)
    assert len(data.edge_types) == 6
    for field in ("x", "y", "test_mask"):
        assert data["author"][field].equal(tables["author"][field])
    assert (data["author"].train_mask ^ data["author"].val_mask).equal(~data["author"].test_mask)


def test_multi_label_dataset_keeps_test_labels_out_of_training(cache):
    raw = cache / "hgb/imdb/raw/IMDB"
    raw.mkdir(parents=True)
    links = {
        "0": {"start": "0", "end": "1", "meaning": "movie->actor"},
        "1": {"start": "1", "end": "0", "meaning": "actor->movie"},
    }
    info = {
        "node.dat": {"node type": {"0": "movie", "1": "actor"}},
        "link.dat": {"link type": links},
        "label.dat": {"node type": {"0": {"0": "Drama", "1": "Comedy"}}},
    }
    files = {
        "info.dat": json.dumps(info),
        "node.dat": "".join(f"{node}\tname\t{node // 12}\n" for node in range(13)),
        "link.dat": "0\t12\t0\t1\n1\t12\t0\t1\n12\t1\t1\t1\n12\t0\t1\t1\n",
        "label.dat": "".join(f"{node}\tname\t0\t0,1\n" for node in range(10)),
        "label.dat.test": "10\tname\t0\t1\n",
    }
    for name, text in files.items():
        (raw / name).write_text(text)
    data = load_graph("imdb")
    assert data.edge_types == [("actor", "rev_to", "movie"), ("movie", "to", "actor")]
    assert data["movie"].y[9:].nan_to_num(-1).tolist() == [[1, 1], [0, 1], [-1, -1]]
    assert split_sizes(data["movie"]) == [8, 2, 1]
    assert data["movie"].test_mask[10]


def test_citation_dataset_keeps_its_split_and_edges(monkeypatch):
    train, val, test = torch.eye(4, dtype=torch.bool)[:3]
    edge_index = torch.tensor([[0, 1], [1, 0]])
    cora = Data(torch.eye(4), edge_index, y=torch.tensor([0, 1, 2, 0]))
    cora.update({"train_mask": train, "val_mask": val, "test_mask": test})
    monkeypatch.setattr("torch_geometric.datasets.Planetoid", lambda root, name: [cora])
    data = load_graph("cora")
    assert (data.num_edges, data["paper"].classes) == (2, ["0", "1", "2"])
    assert split_sizes(data["paper"]) == [1, 1, 1]


def test_missing_extra_is_named():
    code = "import sys; sys.modules['torch_geometric'] = None; import hopgt; hopgt.data"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "hopgt.data needs torch_geometric: pip install 'hopgt[train]'" in result.stderr
