"""Tables as people save them give the clean file's graph, or a message that names the cause."""

import copy
import csv
import io
import math
import pickle
import re
import unicodedata

import pyarrow as pa
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hopgt.data import read_tables
from tests.support import real_graph
from tests.tables import read_nodes, write

NODES = """id,label,split,age,score
007,café,train,31,0.5
NA,dog,train,45,1.25
Zoë,café,val,27,-3.75
7,dog,test,52,1234.5
null,,,61,0.125
"""
EDGES = "src,dst\n007,NA\nZoë,7\n7,null\n"
EDGE_FILE = "edges/user__knows__user.csv"


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def header(change):
    return lambda text: change(text.split("\n")[0]) + text[text.index("\n") :]


VARIANTS = {
    "clean": str,
    "semicolons": lambda text: text.replace(",", ";"),
    "bars": lambda text: text.replace(",", "|"),
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": lambda text: text.replace(",", "\t").replace(".", ","),
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2),
    "no last line end": str.rstrip,
    "header case": header(str.upper),
    "header spaces": header(lambda line: " " + line.replace(",", " , ")),
    "padded cells": lambda text: text.replace(",", " , "),
    "quoted cells": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "rows of spaces and separators": lambda text: text.replace("\n", "\n  \n,\n,,,,\n"),
    "trailing separator": each_line(lambda line: line + ","),
    "pandas' index": lambda text: "".join(
        f"{row if row else ''},{line}" for row, line in enumerate(text.splitlines(True))
    ),
    "title": lambda text: "Users by id\n\n" + text,
    "title of two lines": lambda text: '"Users,\r\nall of them",,,,\r\n' + text,
    "Excel": lambda text: "\ufeffsep=;\r\n" + text.replace(",", ";").replace("\n", "\r\n"),
    "one decomposed accent": lambda text: text.replace("é", "e\u0301", 1),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "split words": lambda text: text.replace("train", "Train").replace("val", "validation"),
}


@pytest.mark.parametrize("changed", ["nodes/user.csv", EDGE_FILE])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gives_the_clean_graph(tmp_path, variant, changed):
    files = {"nodes/user.csv": NODES, EDGE_FILE: EDGES}
    data = read_tables(write(tmp_path, files | {changed: VARIANTS[variant](files[changed])}))
    user = data["user"]
    assert (user.num_nodes, user.ids) == (5, ["007", "NA", "Zoë", "7", "null"])
    assert user.feature_names == ["age", "score"]
    assert user.x.dtype == torch.float32
    assert user.x.tolist() == [[31, 0.5], [45, 1.25], [27, -3.75], [52, 1234.5], [61, 0.125]]
    assert (user.classes, user.y.tolist()) == (["café", "dog"], [0, 1, 0, 1, -1])
    masks = user.train_mask, user.val_mask, user.test_mask
    assert [mask.nonzero()[:, 0].tolist() for mask in masks] == [[0, 1], [2], [3]]
    assert {name[1]: edges.tolist() for name, edges in data.edge_index_dict.items()} == {
        "knows": [[0, 2, 3], [1, 3, 4]],
        "rev_knows": [[1, 3, 4], [0, 2, 3]],
    }


@settings(max_examples=150)
@given(
    ids=st.lists(st.text("ab1,;\t\"'\\|:. é", min_size=1).map("n{}n".format), unique=True),
    separator=st.sampled_from(",;\t"),
    width=st.integers(0, 3),
)
@example(ids=["n\\'\"n"], separator=";", width=1)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, ids, separator, width):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator if width else ",")
    writer.writerows([["id", *"abc"[:width]], *([name, *range(width)] for name in ids)])
    assert read_nodes(tmp_path_factory.mktemp("graph"), text.getvalue()).ids == ids


BAD_NODES = [
    ("id,a\nx,1\n\n  \nx,2\n", "row 5: the id 'x' repeats that of row 2"),
    ('"A\ntitle"\nid,a\nx,1\n,2\n', "row 4: the id is empty"),
    ("Title\nid,a\nx,1\n\ny,2,3\n", "row 5: expected 2 cells as in the header, found 3"),
    ("id,a,b\nx,1,2\ny,2\n", "row 3: expected 3 cells as in the header, found 2"),
    ("id\n1.23457E+11\n", "row 2: the id '1.23457E+11' may have been rounded"),
    ("id,a\nx,1e40\n", "row 2: the feature 'a' is '1e40'"),
    ('id,a\nx,5\ny,"1,234"\n', "row 3: '1,234' in column 'a' may have a thousands separator"),
    ("id;a\nx;5\ny;1.234\n", "row 3: '1.234' in column 'a' may have a thousands separator"),
    ("id\ta\tb\nx\t1.5\t2,5\n", "row 2: '2,5' in column 'b' has a decimal comma, but"),
    ('id,label\nx,"cat\ny,dog\nz,cat\n', "row 2: a cell runs into the next rows"),
    ('id,a\nx,"cat\ny,dog\nz,"cat"\nw,dog\n', "row 2: a cell runs into the next rows"),
    ('id,a,b\nx,1,2\ny,"cat,2\nz,3,4\n', "row 3: a cell runs into the next rows"),
    ('id,label\nx,"cat\ny,dog"\n', "row 2: the label holds a line break"),
    ("id,label\nx,cat\ny,Cat\n", "row 3: the label 'Cat' may be a spelling of 'cat'"),
    ("id,label\nx,1\ny,1.0\n", "row 3: the label '1.0' may be a spelling of '1'"),
    ("id,label\nx,a\ny,b\nz,a;b\n", "row 4: the label 'a;b' may be several labels"),
    ("id,label\nx,\"['a', 'b']\"\n", "row 2: the label \"['a', 'b']\" may be several labels"),
    ("id,label,split\nx,a,tset\n", "row 2: the split is 'tset'"),
    ("a,1\nid,age\nx,2\n", "row 1: 'a,1' is above the header"),
    ("id,a\nx,1\ny,2\nTotal,3\n", "row 4: 'Total' is a row of totals"),
    ("```csv\nid\nx\n```\n", "row 4: '```' is a Markdown fence"),
    ("id,label\nx,a\nid,label\ny,b\n", "row 3: the header is repeated"),
    ("ID,0,1\nx,5,6\nID,0,1\ny,7,8\n", "row 3: the header is repeated"),
    (",id,a\nann,x,1\n", "column 1 has values but no name"),
    ("id,a,a\nx,1,2\n", "two columns are named 'a'"),
    ("id,label,Label\nx,1,2\n", "two columns are named 'label'"),
    ("name,a\nx,1\n", "the header has no column 'id', only ['name', 'a']"),
    ("", "found an empty file"),
    ("id\nx\nZoë\n".encode("cp1252"), "row 3: the text is not UTF-8"),
    (("id\n" + "x\n" * 9999 + "Zoë\n").encode("cp1252"), "row 10001: the text is not UTF-8"),
    ("id\nx\n".encode("utf-16"), "row 1: the text is not UTF-8"),
    ({"name": [1]}, "the header has no column 'id'"),
    ({"id": [1, None]}, "row 2: the id is empty"),
    ({"id": [[1]]}, "expected text or integers in column 'id'"),
    ({"id": [1, 2], "x": [[1, 2], [1]]}, "row 2: x has 1 values, where other rows have 2"),
    ({"id": [1, 2], "x": [None, [1]]}, "row 1: x has 0 values"),
    ({"id": [1, 2], "x": [[1, 2], [1, None]]}, "row 2: x[1] is missing"),
    ({"id": [1], "x": [["1"]]}, "expected numbers in column 'x'"),
    ({"id": [1], "x": [[1]], "a": [2]}, "has features both in x and in column 'a'"),
    ({"id": [1], "label": [[0, 1, 0]]}, "row 1: the label '0' is repeated"),
]


@pytest.mark.parametrize(("content", "message"), BAD_NODES, ids=[case[1] for case in BAD_NODES])
@pytest.mark.filterwarnings("ignore:.*is no number")
def test_bad_node_table(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"^\S*user\.\w+[,:] .*{re.escape(message)}.*\Z"):
        read_nodes(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (EDGE_FILE, "src,dst\n007,NA\n\n07,NA\n", "row 4: src '07' is not an id of user"),
        (EDGE_FILE, "src,dst\n007,\n", "row 2: dst is empty"),
        (EDGE_FILE, "src,dest\n007,NA\n", "has no column 'dst', but has 'dest'"),
        (EDGE_FILE, 'src,dst,note\n7,7,"open\n7,NA,b\n', "row 2: a cell runs into the next rows"),
        ("edges/user__a__user.parquet", {"src": [7, 7], "dst": [7, None]}, "row 2: dst is empty"),
        ("edges/user__a__user.parquet", {"src": [[7]], "dst": [7]}, "expected text or integers"),
        ("edges/user__a__user.parquet", "not Parquet", "cannot be read"),
        ("edges/user__a__item.csv", EDGES, "nodes/ has no table 'item'"),
        ("edges/knows.csv", EDGES, "expected a name like SOURCE__RELATION__DESTINATION"),
        ("edges/user__rev_knows__user.csv", EDGES, "has the name of the reverse"),
        ("nodes/item.xlsx", "", "expected a .csv, .tsv, .parquet file"),
        ("nodes/user.tsv", NODES, "user.csv has the same name"),
    ],
)
def test_bad_file_beside_good_nodes(tmp_path, name, content, message):
    write(tmp_path, {"nodes/user.csv": NODES, EDGE_FILE: EDGES, name: content})
    with pytest.raises(ValueError, match=rf"^.*{re.escape(message)}.*\Z"):
        read_tables(tmp_path)


def test_missing_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="nodes: no such folder"):
        read_tables(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"nodes/user.csv": NODES + "x,dog,,1,1\n"}, "row 7: the label is not used"),
        ({"nodes/user.csv": NODES + "x,NA,val,1,1\n"}, "row 7: the label 'NA' is read as no label"),
        ({"nodes/user.csv": NODES + "x,-1,val,1,1\n"}, "row 7: the label '-1' is read as a class"),
        ({EDGE_FILE: ""}, "is empty, so the relation has no edges"),
    ],
)
def test_nothing_is_passed_over_in_silence(tmp_path, files, message):
    with pytest.warns(UserWarning, match=message):
        read_tables(write(tmp_path, {"nodes/user.csv": NODES} | files))


def test_formats_mix_and_types_are_sorted(tmp_path):
    files = {
        "nodes/b.parquet": {"ID": [10, 5], "X": [[1, 2], [3, 4]], "label": [10.0, math.nan]},
        "nodes/a.TSV": "id\tT\tt\tflag\n1\t1\t2\tTRUE\n2\t3\t4\tfalse\n",
        "nodes/none.csv": "id,a",
        "nodes/.DS_Store": "",
        "edges/b__to__a.csv": "dst,src\n1,5\n",
        "edges/a__to__b.parquet": {"src": [2], "dst": pa.array(["10"]).dictionary_encode()},
        "edges/a__to__none.csv": "src,dst\n",
    }
    data = read_tables(write(tmp_path, files), directed=True)
    assert data.node_types == ["a", "b", "none"]
    assert data.edge_types == [("a", "to", "b"), ("a", "to", "none"), ("b", "to", "a")]
    edges = [store.edge_index.tolist() for store in data.edge_stores]
    assert edges == [[[1], [0]], [[], []], [[1], [0]]]
    assert data["a"].feature_names == ["T", "t", "flag"]
    assert data["a"].x.tolist() == [[1, 2, 1], [3, 4, 0]]
    assert "y" not in data["a"]
    assert (data["b"].ids, data["b"].x.tolist()) == (["10", "5"], [[1, 2], [3, 4]])
    assert (data["b"].classes, data["b"].y.tolist()) == (["10"], [0, -1])
    assert data["none"].x.shape == (0, 1)


def test_ids_that_only_look_like_something_else(tmp_path):
    files = {"nodes/a.tsv": "id\nNg, A.\nid\n", "nodes/b.csv": "id,label\nid,word\n"}
    data = read_tables(write(tmp_path, files))
    assert (data["a"].ids, data["b"].ids) == (["Ng, A.", "id"], ["id"])


def test_long_integers_that_pandas_made_floats(tmp_path):
    files = {
        "nodes/user.parquet": {"id": [12345678901.0, 5.0], "label": [3e10, math.nan]},
        EDGE_FILE: "src,dst\n5,12345678901\n",
    }
    user = read_tables(write(tmp_path, files))["user"]
    assert (user.ids, user.classes) == (["12345678901", "5"], ["30000000000"])


def test_another_number_settles_the_decimal_mark(tmp_path):
    assert read_nodes(tmp_path, "id;a;b, kg\nx;1,125;0,5\n").x.tolist() == [[1.125, 0.5]]


@pytest.mark.parametrize(
    "content",
    [
        "id,label\na,10 | 2\nb,2\nc,|\nd,\n",
        {"id": list("abcd"), "label": [[10, 2], [2], [], None]},
    ],
)
def test_multi_label(tmp_path, content):
    user = read_nodes(tmp_path, content)
    assert user.classes == ["2", "10"]
    assert user.y.dtype == torch.float32
    assert user.y.nan_to_num(-1).tolist() == [[1, 1], [1, 0], [0, 0], [-1, -1]]
    assert (user.train_mask | user.val_mask | user.test_mask).tolist() == [True] * 3 + [False]


def test_empty_labels_read_as_none(tmp_path):
    assert set(read_nodes(tmp_path, "id,label,split\na,,\n").keys()) == {"num_nodes", "ids"}


def test_drawn_split_is_stratified_seeded_and_blind_to_row_order(tmp_path):
    rows = [f"n{i},{'common' if i < 900 else 'rare' if i < 1000 else 'lone'}" for i in range(1001)]

    def parts(rows, seed):
        user = read_nodes(tmp_path, "\n".join(["id,label", *rows]), seed=seed)
        masks = torch.stack([user.train_mask, user.val_mask, user.test_mask])
        assert (masks.sum(0) == 1).all()
        counts = masks.float() @ torch.eye(3)[user.y]
        assert (counts - torch.tensor([[540, 1, 60], [180, 0, 20], [180, 0, 20]])).abs().max() <= 2
        assert counts[0, 1] == 1
        return dict(zip(user.ids, masks.int().argmax(0).tolist(), strict=True))

    assert parts(rows, 0) == parts(rows[::-1], 0) != parts(rows, 1)


def test_validation_comes_from_training_rows_only(tmp_path):
    rows = [f"{i},{i % 2},{'train' if i < 50 else 'test'}" for i in range(100)]
    user = read_nodes(tmp_path, "\n".join(["id,label,split", *rows]))
    assert user.test_mask.tolist() == [False] * 50 + [True] * 50
    assert torch.equal(user.train_mask ^ user.val_mask, ~user.test_mask)
    assert 9 <= user.val_mask.sum() <= 11


@pytest.mark.parametrize(
    ("name", "nodes", "edges", "labelled", "split"),
    [
        ("dblp", 26_128, 239_566, "author", [974, 243, 2_840]),
        ("acm", 11_246, 34_852, "paper", [965, 241, 2_813]),
        ("acm-hgb", 10_942, 547_872, "paper", [726, 181, 2_118]),
        ("freebase", 43_854, 151_034, "movie", [838, 209, 2_445]),
        ("mutag", 23_644, 148_454, "entity", [218, 54, 68]),
    ],
)
def test_real_graph(name, nodes, edges, labelled, split):
    data = read_tables(real_graph(name))
    assert data.validate()
    assert (data.num_nodes, data.num_edges) == (nodes, edges)
    assert [data[labelled][f"{part}_mask"].sum() for part in ("train", "val", "test")] == split


MASKED = "id,label,f,{}\na,x,1,{}\nb,y,2,{}\nc,x,3,{}\nd,,4,{}\n"


@pytest.mark.parametrize(
    "header", ["train_mask,val_mask,test_mask", "Train Mask,validMask,mask-test"]
)
@pytest.mark.parametrize(("yes", "no"), [("True", "False"), ("1", "0"), ("1.0", ""), ("YES", "no")])
def test_mask_columns_are_the_split_and_no_features(tmp_path, header, yes, no):
    rows = [",".join(yes if part == row else no for part in range(3)) for row in range(4)]
    store = read_tables(write(tmp_path, {"nodes/n.csv": MASKED.format(header, *rows)}))["n"]
    assert torch.stack([store.train_mask, store.val_mask, store.test_mask]).equal(
        torch.eye(3, 4) > 0
    )
    assert store.feature_names == ["f"]


@pytest.mark.parametrize(
    ("header", "rows", "cause"),
    [
        (
            "train_mask,test_mask",
            ["1,0", "1,1", "0,1", "0,0"],
            "test_mask puts the node in test, and",
        ),
        ("split,test_mask", ["train,0", "train,1", "test,1", ",0"], "an earlier column in train"),
        ("train_mask", ["1", "2", "0", "0"], "the train_mask is '2', not true or false"),
    ],
)
def test_masks_that_give_no_one_split(tmp_path, header, rows, cause):
    with pytest.raises(ValueError, match=cause):
        read_tables(write(tmp_path, {"nodes/n.csv": MASKED.format(header, *rows)}))


@pytest.mark.parametrize("gap", ["", "NA", "NULL", "nan", "#N/A", "\\N"])
def test_a_missing_label_is_no_class(tmp_path, gap):
    user = read_nodes(tmp_path, f"id,label\na,3\nb,{gap}\nc,5\n")
    assert (user.classes, user.y.tolist()) == (["3", "5"], [0, -1, 1])
    user = read_nodes(tmp_path, f"id,label\na,0.1\nb,{gap}\nc,5\n")
    assert "classes" not in user
    assert user.y.nan_to_num(-1).tolist() == [0.1, -1, 5]


def test_a_word_among_many_numeric_labels_is_reported(tmp_path):
    rows = "".join(f"{i},{i}\n" for i in range(30))
    with pytest.warns(UserWarning, match="row 32: the label 'late' is no number"):
        assert read_nodes(tmp_path, f"id,label\n{rows}x,late\n").classes[-1] == "late"
    with pytest.raises(ValueError, match="row 32: the label 'late' is not a finite number"):
        read_nodes(tmp_path, f"id,label\n{rows}x,late\ny,0.5\n")


def test_all_problems_are_named_at_once(tmp_path):
    numbers = "".join(f"n{i},,,{i}\n" for i in range(10))
    files = {
        "nodes/a.csv": f"id,label,split,f\nx,cat,tset,1\nx,Cat,,oops\n,,,2\n{numbers}",
        "nodes/b.csv": "id,f\ny,1,2\n",
        "edges/a__to__a.csv": "src,dst\nu,x\nx,v\nx,1.2E+14\n",
        "edges/a__to__b.csv": "src,dst\nx,y\n",
        "edges/odd.csv": "src,dst\n",
    }
    with pytest.raises(ValueError, match="odd") as error:
        read_tables(write(tmp_path, files))
    starts = [
        "edges/odd.csv: expected a name like",
        "nodes/a.csv, row 4: the id is empty",
        "nodes/a.csv, row 3: the id 'x' repeats that of row 2",
        "nodes/a.csv, row 3: the feature 'f' is 'oops'",
        "nodes/a.csv, row 3: the label 'Cat'",
        "nodes/a.csv, row 2: the split is 'tset'",
        "nodes/b.csv, row 2: expected 2 cells",
        "edges/a__to__a.csv, row 2: src 'u' is not an id of a",
        "edges/a__to__a.csv, row 3: dst 'v' is not an id of a",
        "edges/a__to__a.csv, row 4: dst '1.2E+14' may have been rounded",
    ]
    for line, start in zip(str(error.value).splitlines(), starts, strict=True):
        assert line.startswith(f"{tmp_path}/{start}")


def test_many_problems_are_counted(tmp_path):
    files = {f"nodes/t{i}.csv": "id\n" + "x\n" * 9 for i in range(10)}
    with pytest.raises(ValueError, match=r"(?s)\(and 5 more such rows\).*\nand 10 more problems$"):
        read_tables(write(tmp_path, files))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))]
)
def test_a_copys_relations_belong_to_the_copy(tmp_path, clone):
    data = read_tables(write(tmp_path, {"nodes/user.csv": NODES, EDGE_FILE: EDGES}))
    other = clone(data)
    other["user"].num_nodes = 9
    assert (data["knows"].size(), other["knows"].size()) == ((5, 5), (9, 9))
    assert other["knows"].edge_index.equal(data["knows"].edge_index)
