"""Reading tables, and generating a graph. No peer: these guard against a slow step."""

import shutil
from dataclasses import dataclass

import pyarrow.csv
import pyarrow.parquet
import pytest

from bench import cases
from bench.cases import sweep
from hopgt.data import generate_graph, read_tables, write_tables
from tests.support import nycflights13, real_graph
from tests.tables import FLIGHTS_TOML


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    nodes: int = 100_000  # With ten edges each.
    csv: bool = False


MILLION = {"nodes": 10**6, "slow": True}
READ_CASES = {
    "read 100,000 nodes from Parquet": Case(),
    "read 100,000 nodes from CSV": Case(csv=True),
    "read a million nodes from Parquet": Case(**MILLION),
    "read a million nodes from CSV": Case(csv=True, **MILLION),
}


@sweep("tables", {"generate 100,000 nodes": Case(), "generate a million nodes": Case(**MILLION)})
def test_generate(case, measure):
    data = measure(lambda: generate_graph(case.nodes, 10 * case.nodes))
    assert (data.num_nodes, data.num_edges) == (case.nodes, 10 * case.nodes)


@sweep("tables", {"read DBLP from Parquet": Case(slow=True)})
def test_read_dblp(measure):
    folder = real_graph("dblp")
    assert measure(lambda: read_tables(folder)).num_edges == 239_566


@pytest.mark.filterwarnings("ignore::UserWarning")
@sweep("tables", {"read nycflights13 as it comes": Case()})
def test_read_flights(measure, tmp_path):
    shutil.copytree(nycflights13(), tmp_path, dirs_exist_ok=True)
    (tmp_path / "graph.toml").write_text(FLIGHTS_TOML)
    data = measure(lambda: read_tables(tmp_path))
    assert (data["flight"].num_nodes, data.num_edges) == (336_776, 2_689_184)


@sweep("tables", READ_CASES)
def test_read(case, measure, tmp_path):
    data = generate_graph(case.nodes, 10 * case.nodes)
    write_tables(data, tmp_path)
    if case.csv:
        for file in list(tmp_path.glob("*/*")):
            pyarrow.csv.write_csv(pyarrow.parquet.read_table(file), file.with_suffix(".csv"))
            file.unlink()
    read = measure(lambda: read_tables(tmp_path))
    assert read["paper"].x.equal(data["paper"].x)
    assert read["mentions"].edge_index.equal(data["mentions"].edge_index)
