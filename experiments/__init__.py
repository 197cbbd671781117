"""The search for the presets, and the tables of docs/accuracy.md."""

import argparse
from pathlib import Path

import torch


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the graphs. Runs get one thread, so that their processor time is their duration."""
    parser.add_argument("graphs", nargs="+", type=Path, metavar="DATA", help="table folders")
    torch.set_num_threads(1)
    return parser.parse_args()
