"""The search for the presets, and the tables of docs/accuracy.md."""

import argparse
from pathlib import Path

import torch

from hopgt.cli import use_huge_pages


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the graphs. Runs get one thread, so that their processor time is their duration."""
    parser.add_argument("graphs", nargs="+", type=Path, metavar="DATA", help="table folders")
    torch.set_num_threads(1)
    use_huge_pages()
    return parser.parse_args()
