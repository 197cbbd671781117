"""Compressed tables, Parquet in parts, and tables without rows."""

import bz2
import gzip
import io
import lzma
import tracemalloc
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

from hopgt.data import read_tables, streams
from tests.tables import cells_of, write

TEXT = b"id,f\na,2\nb,4\n"


def zipped(text, names=("n.csv", "__MACOSX/._n.csv"), method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name in names:
            archive.writestr(name, text)
    return buffer.getvalue()


PACKERS = {
    "csv.gz": gzip.compress,
    "csv.bz2": bz2.compress,
    "csv.xz": lzma.compress,
    "csv.zst": lambda text: pa.compress(text, "zstd", asbytes=True),
    "csv.zip": zipped,
    "ZIP": zipped,
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_table(tmp_path, suffix, monkeypatch):
    name, packed = f"nodes/n.{suffix}", PACKERS[suffix](TEXT)
    store = read_tables(write(tmp_path, {name: packed}))["n"]
    assert (store.ids, store.x.tolist()) == (["a", "b"], [[2], [4]])
    with pytest.raises(ValueError, match=f"n.{suffix}: cannot be read"):
        read_tables(write(tmp_path, {name: packed[:-5]}))
    monkeypatch.setattr(streams, "MOST_UNPACKED_BYTES", len(TEXT) - 1)
    with pytest.raises(ValueError, match="unpacks to over"):
        read_tables(write(tmp_path, {name: packed}))


def test_a_file_past_the_limit_is_refused_in_little_memory(tmp_path):
    write(tmp_path, {"nodes/n.csv.zst": PACKERS["csv.zst"](b"0\n" * 2**19) * 4096})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="unpacks to over 1 GiB"):
            read_tables(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ["a.csv", "b.csv"]}, "expected one file in the archive, found 2"),
        ({"method": zipfile.ZIP_BZIP2}, "is not compressed with Deflate"),
    ],
)
def test_an_archive_that_is_not_read(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        read_tables(write(tmp_path, {"nodes/n.zip": zipped(TEXT, **options)}))


def test_parquet_in_parts(tmp_path):
    files = {
        "nodes/n.parquet/city=New%20York/part-10.parquet": {"id": [3], "f": [0.5]},
        "nodes/n.parquet/city=New%20York/part-2.parquet": {"id": [1, 2], "f": [7, 8]},
        "nodes/n.parquet/city=__HIVE_DEFAULT_PARTITION__/part-0.parquet": {"id": [4], "f": [None]},
        "nodes/n.parquet/_SUCCESS": "",
        "nodes/n.parquet/.part-2.parquet.crc": "",
    }
    store = read_tables(write(tmp_path, files))["n"]
    assert (store.ids, cells_of(store, "f")) == (["1", "2", "3", "4"], [7, 8, 0.5, None])
    assert cells_of(store, "city") == ["new york"] * 3 + [None]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"id": [2, 3]}, r"n/1.parquet, row 1: the id '2' repeats that of row 2 of 0.parquet"),
        ("damaged", "n/1.parquet: cannot be read"),
    ],
)
def test_a_fault_names_its_part(tmp_path, second, message):
    files = {"nodes/n/0.parquet": {"id": [1, 2]}, "nodes/n/1.parquet": second}
    with pytest.raises(ValueError, match=message):
        read_tables(write(tmp_path, files))


def test_pandas_index_in_parquet_is_no_feature(tmp_path):
    frame = pd.DataFrame({"id": ["a", "b", "c"], "f": [1, 2, 3]}, index=[5, 3, 4])
    frame.to_parquet(write(tmp_path, {}) / "nodes/n.parquet")
    assert read_tables(tmp_path)["n"].x.tolist() == [[1], [2], [3]]


@pytest.mark.filterwarnings("ignore:.*is empty")
@pytest.mark.parametrize(
    ("suffix", "content"),
    [("csv", "src,dst,w"), ("csv", ""), ("parquet", {"src": [], "dst": [], "w": []})],
)
def test_an_empty_relation(tmp_path, suffix, content):
    write(tmp_path, {"nodes/n.csv": TEXT, f"edges/n__to__n.{suffix}": content})
    assert read_tables(tmp_path)["n", "to", "n"].num_edges == 0
