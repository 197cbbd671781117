"""Keeps OpenMP's idle threads from starving other programs. It is imported before torch."""

import os
import sys

# By default an idle thread spins for milliseconds. On a busy machine it then holds the core that
# the thread it waits for needs. OpenMP reads this once, when torch loads it.
if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
