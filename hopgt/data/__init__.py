"""Graphs in: from a folder of tables, from PyG's datasets, or generated."""

from hopgt.extras import needs_extra

with needs_extra("hopgt.data", "train"):
    from hopgt.data.generated import generate_graph
    from hopgt.data.published import DATASETS
    from hopgt.data.sources import load_graph
    from hopgt.data.tables import read_tables
    from hopgt.data.writer import write_tables

__all__ = ["DATASETS", "generate_graph", "load_graph", "read_tables", "write_tables"]
