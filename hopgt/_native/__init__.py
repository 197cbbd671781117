"""The compiled kernels: one CPU module per instruction set, all with the same functions."""

from importlib import import_module

import torch  # noqa: F401  # First, so that our OpenMP code binds to torch's runtime.

from hopgt._native import baseline

INSTRUCTION_SETS = baseline.instruction_sets()
"""Those that this processor has, slowest first."""

cpu = baseline
cpu = import_module(f"{__name__}.{INSTRUCTION_SETS[-1]}")
