"""graph.toml, and keys that join tables."""

import re
import shutil
from uuid import UUID

import pyarrow as pa
import pytest

from hopgt.data import read_tables
from tests.support import nycflights13
from tests.tables import FLIGHTS_TOML, cells_of, write

SHOP = {
    "orders.csv": "Buyer;Late;Note;Aisle;Day\n"
    "7;yes;a;3;01/02/2024\n;no;b;4;02/02/2024\n9;no;a;3;\n",
    "people.csv": "Number,age,city\n9,31,Oslo\n7,45,Rome\n",
}
ORDERS = """
[nodes.person]
file = "people.csv"
id = "Number"

[nodes.order]
file = "orders.csv"
label = "Late"
ignore = ["Note"]
categorical = ["Aisle"]
dates = { Day = "%d/%m/%Y" }
links = { Buyer = "person" }
"""


def read(folder, toml, files=SHOP, **options):
    return read_tables(write(folder, {"graph.toml": toml, **files}), directed=True, **options)


def test_an_export_is_read_as_described(tmp_path):
    data = read(tmp_path, ORDERS)
    order = data["order"]
    assert (order.ids, data["person"].ids) == (["0", "1", "2"], ["9", "7"])
    assert (order.classes, order.y.tolist()) == (["no", "yes"], [1, 0, 0])
    assert order.kinds == {"aisle": "category", "day": "date %d/%m/%Y"}
    assert cells_of(order, "aisle") == ["3", "4", "3"]
    assert cells_of(order, "day: day") == [1, 2, None]
    assert data.edge_types == [("order", "Buyer", "person")]
    assert data["Buyer"].edge_index.tolist() == [[0, 2], [1, 0]]


def test_a_table_to_predict_on_needs_no_label_or_ignored_column(tmp_path):
    kinds = {"order": read(tmp_path, ORDERS)["order"].kinds}
    later = SHOP | {"orders.csv": "Buyer,Aisle,Day\n9,5,03/02/2024\n"}
    order = read(tmp_path, ORDERS, later, kinds=kinds)["order"]
    assert "y" not in order
    assert cells_of(order, "aisle") == ["5"]


def test_a_stated_column_loses_its_usual_job(tmp_path):
    toml = """[nodes.n]
    file = "n.csv"
    categorical = ["label", "split"]
    numeric = ["error_code"]"""
    store = read(tmp_path, toml, {"n.csv": "label,split,error_code\nEMI,2:1,404\n"})["n"]
    assert "y" not in store
    assert [cells_of(store, name) for name in ("label", "split")] == [["emi"], ["2:1"]]
    assert store.x.tolist() == [[404]]


DANGLING = SHOP | {"people.csv": "Number,age,city\n9,31,Oslo\n"}


def test_a_dangling_key_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"row 2: buyer '7' is not an id of person.*unknown_ids"):
        read(tmp_path, ORDERS, DANGLING)


def test_dangling_keys_are_added(tmp_path):
    with pytest.warns(UserWarning, match="'buyer': added 1 nodes of person, for 1 edges"):
        data = read(tmp_path, ORDERS + 'unknown_ids = "add"', DANGLING)
    person = data["person"]
    assert (person.num_nodes, person.ids) == (2, ["9", "7"])
    assert (cells_of(person, "age"), cells_of(person, "city")) == ([31, None], ["oslo", None])
    assert data["Buyer"].edge_index.tolist() == [[0, 2], [1, 0]]


def test_dangling_keys_are_dropped_with_their_features(tmp_path):
    toml = """
    nodes.n.file = "n.csv"
    nodes.n.id = "id"
    edges.n__to__n = { file = "e.csv", unknown_ids = "drop" }"""
    files = {"n.csv": "id\na\nb\n", "e.csv": "src,dst,w,c\na,x,1,p\nb,a,2,q\nb,x,3,r\n"}
    with pytest.warns(UserWarning, match="dropped 2 edges to 1 unknown ids of n"):
        data = read(tmp_path, toml, files)
    assert data["to"].edge_index.tolist() == [[1], [0]]
    assert (cells_of(data["to"], "w"), cells_of(data["to"], "c")) == ([2], ["q"])


def test_an_edge_table_alone_is_a_graph(tmp_path):
    toml = """[edges.user__rates__film]
    file = "ratings.csv"
    src = "userId"
    dst = "movieId"
    unknown_ids = "add" """
    with pytest.warns(UserWarning, match="added"):
        data = read(tmp_path, toml, {"ratings.csv": "userId,movieId,stars\n2,5,3\n1,5.0,4\n"})
    assert (data["user"].ids, data["film"].ids) == (["1", "2"], ["5"])
    assert data["rates"].edge_index.tolist() == [[1, 0], [0, 0]]
    assert data["rates"].edge_attr.tolist() == [[3], [4]]


@pytest.mark.parametrize("header", ["id", "person_id", ""])
def test_keys_are_not_taken_for_row_numbers_beside_an_id_column(tmp_path, header):
    toml = 'nodes.person = { file = "p.csv", links = { boss = "person" } }'
    with pytest.raises(ValueError, match=r"give its `id` in graph\.toml$"):
        read(tmp_path, toml, {"p.csv": f"{header},boss\n1,\n2,1\n"})
    data = read(tmp_path, toml, {"p.csv": f"{header},boss\n0,\n1,0\n"})
    assert data["boss"].edge_index.tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("label =", "lable =", "nodes.order: unknown key 'lable'; the keys are file,"),
        ('file = "orders', 'path = "orders', "unknown key 'path'"),
        ("[nodes.order]", "[node.order]", "expected [nodes.NAME] and [edges.NAME], found 'node'"),
        ('["Note"]', '"Note"', 'expected ignore like ["a", "b"]'),
        ('["Note"]', "[Note]", "graph.toml: cannot be read"),
        ('["Note"]', '["Aisle"]', "'Aisle' is named twice"),
        ('"Late"', '"Lates"', "orders.csv: the header has no column 'Lates', but has 'Late'"),
        ('label = "Late"', 'unknown_ids = "keep"', 'expected unknown_ids to be "add", "drop"'),
        ("%d/%m/%Y", "dd/mm/yyyy", "expected the form of 'Day' like"),
        ("%d/%m/%Y", "%Q", "expected the form of 'Day' like"),
        (
            "%d/%m/%Y",
            "%Y-%m-%d",
            "row 2: the feature 'day' is '01/02/2024', not a date as %Y-%m-%d",
        ),
        ('= "person"', '= "people"', "graph.toml has no table 'people'"),
        ("orders.csv", "order.csv", "there is no file"),
    ],
)
def test_a_fault_in_the_description(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(tmp_path, ORDERS.replace(old, new))


@pytest.mark.parametrize("path", ["../n.parquet", "{outside}", "link.parquet", "parts"])
def test_paths_stay_inside_the_folder(tmp_path, path):
    outside, folder = write(tmp_path, {"n.parquet": {"f": [1]}}) / "n.parquet", tmp_path / "graph"
    (folder / "parts").mkdir(parents=True)
    for link in "link.parquet", "parts/0.parquet":
        (folder / link).symlink_to(outside)
    with pytest.raises(ValueError, match="leads outside the folder"):
        read(folder, f"nodes.n.file = '{path.format(outside=outside)}'", {})


@pytest.mark.parametrize(
    ("ids", "keys"),
    [
        ("id\n1\n2\n", "2.0,1.0"),
        ("id\n1.0\n2.0\n", "2,1"),
        ({"id": [1.0, 2.0]}, "2,1.00"),
        ("id\n1\n1e+05\n", "1e+05,1"),
    ],
)
def test_keys_written_as_floats_match(tmp_path, ids, keys):
    name = "nodes/n.parquet" if isinstance(ids, dict) else "nodes/n.csv"
    data = read_tables(write(tmp_path, {name: ids, "edges/n__to__n.csv": f"src,dst\n{keys}\n"}))
    assert data["to"].edge_index.tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ("src,dst\n007,9007199254740992.0\n", "dst '9007199254740992.0' may have been rounded"),
        ({"src": ["007"], "dst": [2.0**53]}, "dst 9007199254740992 is a float"),
        ("src,dst\n007,7\n", "dst '7' is not an id of n, though '007' is"),
    ],
)
def test_keys_that_changed_on_their_way(tmp_path, edges, message):
    name = "edges/n__to__n." + ("parquet" if isinstance(edges, dict) else "csv")
    files = {"nodes/n.csv": "id\n007\n9007199254740992\n9007199254740993\n", name: edges}
    with pytest.raises(ValueError, match=re.escape(message)):
        read_tables(write(tmp_path, files))


@pytest.mark.skipif(not hasattr(pa, "uuid"), reason="Arrow before 18 has no UUIDs")
def test_uuids_are_keys(tmp_path):
    ids = [UUID(int=0), UUID(int=2**127)]
    files = {
        "nodes/n.parquet": {"id": pa.array([key.bytes for key in ids], pa.uuid())},
        "edges/n__to__n.csv": f"src,dst\n{ids[1]},{ids[0]}\n",
    }
    assert read_tables(write(tmp_path, files))["to"].edge_index.tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\nx,2\ny,4\nTotal,6\n", "row 4: 'Total' is a row of totals"),
        ("a,b\nx,p\na,b\n", "row 3: the header is repeated"),
        ("1,2.5\n3,4\n", "row 1: expected a header, found only numbers"),
    ],
)
def test_stray_rows_of_a_table_without_ids(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, 'nodes.n.file = "n.csv"', {"n.csv": content})


def test_nycflights13_as_it_comes(tmp_path):
    shutil.copytree(nycflights13(), tmp_path, dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="left out 'name'|added (721|4) nodes"):
        data = read(tmp_path, FLIGHTS_TOML, {})
    flight, plane = data["flight"], data["plane"]
    assert (flight.num_nodes, plane.num_nodes, data["airport"].num_nodes) == (336_776, 4_043, 1_462)
    assert data["tailnum"].num_edges == 336_776 - 2_512
    assert plane.ids[data["tailnum"].edge_index[1, 0]] == "N14228"
    assert (flight.classes[flight.y[0]], (flight.y < 0).sum()) == ("11", 9_430)
    assert flight.x[0, flight.feature_names.index("time_hour")] == 1_357_034_400
