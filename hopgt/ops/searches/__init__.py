"""Operators that find sets of nodes. The size of their result depends on the data."""
