import os

CORES = os.sched_getaffinity(0)
"""Read before torch loads, since its OpenMP runtime then binds this thread to one of them."""
