"""Reading tables, and generating a graph. No peer: these guard against a slow step."""

import pyarrow.csv
import pyarrow.parquet
import pytest

from hopgt.data import generate_graph, read_tables, write_tables
from tests.support import real_graph

NODES, EDGES = 1_000_000, 10_000_000


def test_generate(measure):
    data = measure("generate 1 M nodes", "hopgt", lambda: generate_graph(NODES, EDGES))
    assert (data.num_nodes, data.num_edges) == (NODES, EDGES)


def test_read_dblp(measure):
    folder = real_graph("dblp")
    assert measure("read DBLP", "hopgt", lambda: read_tables(folder)).num_edges == 239_566


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_read_a_million_nodes(measure, tmp_path, suffix):
    data = generate_graph(NODES, EDGES)
    write_tables(data, tmp_path)
    if suffix == "csv":
        for file in list(tmp_path.glob("*/*")):
            pyarrow.csv.write_csv(pyarrow.parquet.read_table(file), file.with_suffix(".csv"))
            file.unlink()
    read = measure(f"read 1 M nodes, {suffix}", "hopgt", lambda: read_tables(tmp_path))
    assert read["paper"].x.equal(data["paper"].x)
    assert read["mentions"].edge_index.equal(data["mentions"].edge_index)
