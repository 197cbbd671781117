"""What each kind of column becomes."""

import logging
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
import pytest
import torch

from hopgt.data import read_tables
from tests.tables import as_csv, cells_of, read_nodes, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def read(tmp_path):
    """Reads one column: a list as CSV, and an Arrow array as Parquet."""

    def read(cells, header="f", **options):
        columns = {"id": range(len(cells)), header: cells}
        content = as_csv(**columns) if isinstance(cells, list) else columns
        return read_nodes(tmp_path / type(content).__name__, content, **options)

    return read


def seconds(*parts):
    return datetime(*parts, tzinfo=timezone.utc).timestamp()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["red", " Red", "", "blue"], ["red", "red", None, "blue"]),
        (["NA", "DE", "None"], ["na", "de", "none"]),
        (["0", "1", "2", "3+", "few", "many", "some"], [*"012", "3+", "few", "many", "some"]),
        (["10-19", "20-29"], ["10-19", "20-29"]),
        (["ab", "ａｂ", "ab\0"], ["ab"] * 3),
        (["one\nline, or two", "x"], ["one\nline, or two", "x"]),
        (pa.array(["02134", None, "7"]), ["02134", None, "7"]),
        (pa.array([*"abcdefghijk"]).dictionary_encode(), [*"abcdefghijk"]),
    ],
)
def test_text_is_a_category(read, cells, expected):
    store = read(cells)
    assert (store.kinds, cells_of(store, "f")) == ({"f": "category"}, expected)
    assert "x" not in store


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([f"name {i}" for i in range(20)], "nearly every row differs"),
        ([f"name {i}" for i in range(20)] + ["NA"] * 20, "nearly every row differs"),
        (["", "NA"], "no row has a value"),
        (pa.array([None, None], pa.float64()), "no row has a value"),
        (pa.array([[1], [2]]), "lists and records"),
        (pa.array([b"\xff"]), "bytes"),
    ],
)
def test_a_column_is_left_out_and_reported(read, cells, cause):
    with pytest.warns(UserWarning, match=f"left out 'f', as {cause}"):
        store = read(cells)
    assert store.kinds == {"f": "left out"}
    assert not {"x", "codes"} & {*store.keys()}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "", "NA", "null", "NaN", "\\N", ".", "2.5"], [1, *[None] * 6, 2.5]),
        (["True", "false", ""], [1, 0, None]),
        (pa.array([-128, None], pa.int8()), [-128, None]),
        (pa.array([True, None]), [1, None]),
        (pa.array([Decimal("1.25"), None]), [1.25, None]),
        (pa.array([timedelta(minutes=2), None]), [120, None]),
        (["$1,234.50", "-$2", ""], [1234.5, -2, None]),
        (["5%", "0", "12.5 %", ""], [5, 0, 12.5, None]),
        (["1 234 567", "−3", "１２", ""], [1234567, -3, 12, None]),
        (["01", "09", "12", ""], [1, 9, 12, None]),
    ],
)
def test_numbers_and_gaps(read, cells, expected):
    store = read(cells)
    assert (store.kinds, cells_of(store, "f")) == ({"f": "number"}, expected)
    assert store.x.dtype == torch.float32


@pytest.mark.parametrize(
    "values",
    [
        [1_700_000_000 + i for i in range(60)],
        [0, 1_700_000_000.5, 1_700_000_003.25],
        [50, 50.00001],
    ],
)
def test_large_numbers_keep_their_differences(read, values):
    assert cells_of(read(values), "f") == cells_of(read(pa.array(values)), "f") == values


@pytest.mark.parametrize("form", [list, pa.array])
def test_differences_past_float64_are_reported(read, form):
    with pytest.warns(UserWarning, match="'f' has over 15 digits"):
        read(form([10**18, 10**18 + 1]))


def test_a_word_among_numbers_is_blamed(read):
    with pytest.raises(ValueError, match=r"row 13: the feature 'f' is 'unknown', not a number"):
        read([*range(10), "", *["unknown"] * 10])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["0", "1", "2", "3+"], "row 5: '3\\+' in column 'f' is no number"),
        (["0.05", "0.5", "5%"], "row 4: '5%' in column 'f' is no number"),
        (["2024-01-31", "2024-02-01", "31/01/2024", "30/01/2024"] * 2, "no one form fits"),
    ],
)
def test_a_mixed_column_is_text_and_reported(read, cells, message):
    with pytest.warns(UserWarning, match=message):
        assert cells_of(read(cells), "f") == cells


@pytest.mark.parametrize(
    "header",
    ["supplierID", "supplier_id", "SUPPLIERID", "movieid", "l_partkey", "ZIP", "Postal Code"],
)
def test_keys_are_not_quantities(read, header, caplog):
    with caplog.at_level(logging.INFO, "hopgt"):
        for cells in ["7.0", "", "12", "7"], pa.array([7, None, 12, 7], pa.float64()):
            assert cells_of(read(cells, header), header.lower()) == ["7", None, "12", "7"]
    assert "is read as names" in caplog.text


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("paid", [7, 12]),
        ("amountpaid", [7, 12]),
        ("humid", [7, 12]),
        ("code", [0, 1]),
        ("key", [2.5]),
    ],
)
def test_quantities_that_look_like_keys(read, header, cells):
    assert cells_of(read(cells, header), header) == cells


@pytest.mark.parametrize("cells", [["01581", "90210", "NA"], [" 01581 ", "90210", ""]])
def test_leading_zeros_make_names(read, cells):
    assert cells_of(read(cells), "f") == ["01581", "90210", None]


@pytest.mark.parametrize("cells", [["1.23457E+11", "5"], pa.array([2.0**60, 5])])
def test_rounded_keys_are_reported(read, cells):
    with pytest.warns(UserWarning, match="in column 'shop_id' may have been rounded"):
        read(cells, "shop_id")


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-02-29", "", "2024-03-01"],
        ["2024/02/29", "0000-00-00", "2024/03/01"],
        ["29/02/2024", "NA", "01/03/2024"],
        ["2/29/24", "", "3/1/24"],
        ["29.02.2024", "", "01.03.2024"],
        ["2024-02-29 00:00:00 UTC", "", "2024-03-01 00:00:00 UTC"],
        ["29-Feb-24", "", "1-Mar-24"],
        ["February 29, 2024", "", "March 1, 2024"],
        ["2024-02-29T01:00+01:00", "", "2024-03-01T00:00:00Z"],
        pa.array([date(2024, 2, 29), None, date(2024, 3, 1)]),
        pa.array([datetime(2024, 2, 29), None, datetime(2024, 3, 1)], pa.timestamp("ns")),
    ],
    ids=lambda cells: str(cells[0]),
)
def test_dates_are_seconds_and_calendar_parts(read, cells):
    store = read(cells)
    assert store.feature_names == ["f", "f: month", "f: day", "f: weekday", "f: hour"]
    assert store.x[0].tolist() == [seconds(2024, 2, 29), 2, 29, 3, 0]
    assert store.x[1].isnan().all()
    assert store.x[2].tolist() == [seconds(2024, 3, 1), 3, 1, 4, 0]


@pytest.mark.parametrize("cells", [["18:30"], ["6:30 PM"], pa.array([time(18, 30)])])
def test_a_time_of_day(read, cells):
    assert read(cells).x[0, [0, 4]].tolist() == [66_600, 18.5]


@pytest.mark.parametrize(
    ("cells", "forms"),
    [
        (["01/01/2024", "01/02/2024"], "%d/%m/%Y or %m/%d/%Y"),
        (["24-01-24", "24-01-31", "24-06-02"], "%d-%m-%y or %y-%m-%d"),
    ],
)
def test_an_ambiguous_date_is_refused(read, cells, forms):
    with pytest.raises(ValueError, match=f"row 3: '{cells[1]}' in column 'f' may be {forms}"):
        read(cells)


def test_a_date_that_starts_with_its_year_is_not_ambiguous(read):
    assert cells_of(read(["2024-01-02 10:00:00 UTC"]), "f") == [seconds(2024, 1, 2, 10)]


@pytest.mark.parametrize("cell", ["2023-02-30", "now"])
def test_an_impossible_date_is_blamed(read, cell):
    with pytest.raises(ValueError, match=f"row 22: the feature 'f' is '{cell}', not a date"):
        read([f"2023-01-{day}" for day in range(10, 30)] + [cell])


def test_a_short_year_in_the_future_is_reported(read):
    with pytest.warns(
        UserWarning, match="row 3: '13/05/67' in column 'f' is read as in the future"
    ):
        read(["14/05/85", "13/05/67"])


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        (["01581", "90210"], ["90210"], ["90210"]),
        (["NA", "DE"], ["NA"], ["na"]),
        (["1", ""], ["", ""], [None, None]),
        (["13/02/2024"], ["01/02/2024"], [seconds(2024, 2, 1)]),
        (["a", "b"], [f"n{i}" for i in range(20)], [f"n{i}" for i in range(20)]),
    ],
)
def test_a_later_table_is_read_like_the_first(read, first, later, expected):
    assert cells_of(read(later, kinds={"user": read(first).kinds}), "f") == expected


def test_an_edge_tables_columns_are_its_features(tmp_path):
    files = {
        "nodes/n.csv": "id\na\nb\n",
        "edges/n__to__n.csv": "src,dst,stars,via\na,b,4.5,web\nb,b,,shop\n",
        "edges/n__near__n.parquet": {"src": ["a"], "dst": ["b"], "x": [[1, 2]]},
    }
    data = read_tables(write(tmp_path, files))
    for store in data["to"], data["rev_to"]:
        assert (cells_of(store, "stars"), cells_of(store, "via")) == ([4.5, None], ["web", "shop"])
    assert data["near"].feature_names == ["x[0]", "x[1]"]
    assert data["near"].edge_attr.tolist() == [[1, 2]]
