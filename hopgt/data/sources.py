"""One entry point for folders of tables, PyG's datasets and the generated graph."""

from pathlib import Path

from torch_geometric.data import HeteroData

from hopgt.data.generated import generate_graph
from hopgt.data.published import DATASETS, load_dataset
from hopgt.data.tables import Kinds, read_tables


def load_graph(
    source: str | Path | None, *, directed: bool = False, kinds: Kinds | None = None
) -> HeteroData:
    """A folder of tables, one of `DATASETS`, or for None the generated graph.

    All have the fields that `read_tables` describes. A folder wins over a dataset of its name.
    """
    if source is None:
        return generate_graph(directed=directed)
    if Path(source).is_dir():
        return read_tables(source, directed=directed, kinds=kinds)
    if str(source).lower() in DATASETS:
        return load_dataset(str(source).lower(), directed)
    raise FileNotFoundError(
        f"{source}: neither a folder of tables, nor one of {', '.join(DATASETS)}"
    )
