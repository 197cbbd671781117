"""One entry point for folders of tables, PyG's datasets and the generated graph."""

from pathlib import Path

from torch_geometric.data import HeteroData

from hopgt.data.generated import generate_graph
from hopgt.data.tables import read_tables

DATASETS: dict[str, object] = {}


def load_graph(source: str | Path | None, *, directed: bool = False) -> HeteroData:
    """A folder of tables, or for None the generated graph."""
    if source is None:
        return generate_graph(directed=directed)
    return read_tables(source, directed=directed)
