"""Small table folders for the tests of the reader."""

import pyarrow as pa
import pyarrow.parquet as pq

from hopgt.data import read_tables

FLIGHTS_TOML = """
[nodes.flight]
file = "flights.csv.zip"
label = "arr_delay"
ignore = ["arr_time", "air_time"]
categorical = ["flight"]
links = { tailnum = "plane", carrier = "airline", origin = "airport", dest = "airport" }
unknown_ids = "add"

[nodes.plane]
file = "planes.csv"
id = "tailnum"

[nodes.airline]
file = "airlines.csv"
id = "carrier"

[nodes.airport]
file = "airports.csv"
id = "faa"
"""


def write(folder, files):
    """A file's content is text, bytes, or for Parquet its columns."""
    for name in () if "graph.toml" in files else ("nodes", "edges"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), folder / name)
        else:
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def read_nodes(folder, content, **options):
    name = "nodes/user.parquet" if isinstance(content, dict) else "nodes/user.csv"
    return read_tables(write(folder, {name: content}), **options)["user"]


def as_csv(**columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in [columns, *rows])


def cells_of(store, name):
    """What was read of a column: its numbers or its categories, and None in a gap."""
    if name in store.get("categories", {}):
        words = [*store.categories[name], None]
        return [words[code] for code in store.codes[:, [*store.categories].index(name)]]
    column = store.get("x", store.get("edge_attr"))[:, store.feature_names.index(name)]
    return [None if value.isnan() else value.item() for value in column]
