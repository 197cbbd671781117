"""Calls leak nothing, and what cannot fit is refused before it takes time or memory."""

import ctypes
import gc
import resource
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import hopgt
from hopgt import memory
from tests import graphs, operator_cases
from tests.operator_cases import CASES, cases, results

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and glibc")
CPU = torch.device("cpu")


def mapped_bytes(field=0):
    return int(Path("/proc/self/statm").read_text().split()[field]) * resource.getpagesize()


def usage():
    """Bytes that malloc has handed out, Python's objects, and mapped pages."""

    class Statistics(ctypes.Structure):
        _fields_ = (("values", ctypes.c_size_t * 10),)

    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Statistics
    values = mallinfo().values
    allocated = values[4] + values[7]  # hblkhd and uordblks
    return torch.tensor([allocated, sys.getallocatedblocks(), mapped_bytes() // 4096])


def growth(call, count):
    for _ in range(count // 10):
        call()
    before = usage()
    for _ in range(count):
        call()
    return (usage() - before) / count


def test_one_small_block_a_call_counts_as_a_leak():
    assert growth(lambda: ctypes.CDLL(None).malloc(1), 2000)[0] > 16


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_ten_thousand_calls_leak_nothing(name, monkeypatch):
    monkeypatch.setattr(operator_cases, "EDGES", (3,))
    monkeypatch.setattr(torch, "manual_seed", torch.default_generator.manual_seed)  # Quicker.
    variants = list(cases(name, 4))

    def call():
        variants.append(variants.pop(0))
        results(name, variants[0])

    allocated, objects, pages = growth(call, 10_000)
    assert allocated < 4  # The smallest block takes 32 bytes.
    assert objects < 0.1
    assert pages < 0.1


@contextmanager
def capped(spare_bytes, kind=resource.RLIMIT_AS):
    before = resource.getrlimit(kind)
    used = mapped_bytes(0 if kind == resource.RLIMIT_AS else 5)
    resource.setrlimit(kind, (used + spare_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


def ids(*shape):
    return zeros(*shape, dtype=torch.int64)


def star(leaves):
    return graphs.undirected(torch.stack([torch.arange(leaves) + 1, ids(leaves)]))


def edge_attention(rows, nodes):
    q, k = zeros(rows, 1, 1), zeros(nodes, 1, 1)
    return hopgt.ops.edge_attention(q, k, k, q[0], ids(2, 1))


def partition(num_hops=1, **options):
    return hopgt.hop_partition(ids(2, 1), num_hops, **options)


TOO_MANY, TOO_LARGE = (ValueError, "at most 21474"), (MemoryError, "^hop_partition: |^knn")
NO_WORKSPACE = MemoryError, "workspace"
PAST_A_LIMIT = {
    "nodes": (lambda: partition(num_nodes=2**31), TOO_MANY),
    "node types": (lambda: partition(node_type=ids(2**31)), TOO_MANY),
    "a target": (lambda: partition(targets=torch.tensor([2**31])), TOO_MANY),
    "rows of attention": (lambda: edge_attention(2**31, 1), TOO_MANY),
    "nodes of attention": (lambda: edge_attention(1, 2**31), TOO_MANY),
    "points": (lambda: hopgt.knn(zeros(2**31, 1), zeros(1, 1), 1), TOO_MANY),
    "queries": (lambda: hopgt.knn(zeros(1, 1), zeros(2**31, 1), 1), TOO_MANY),
    "all nodes as targets": (lambda: partition(num_nodes=2**31 - 1), TOO_LARGE),
    "hops": (lambda: partition(2**28), TOO_LARGE),
    "workspace": (lambda: partition(num_nodes=60_000_000, targets=ids(1)), NO_WORKSPACE),
    "sets of 125 GB": (lambda: hopgt.hop_partition(star(10**6), 2), TOO_LARGE),
    "sets of 0.8 GB": (lambda: hopgt.hop_partition(star(80_000), 2), TOO_LARGE),
    "neighbours of 16 TB": (lambda: hopgt.knn_graph(zeros(10**6, 1), 10**6), TOO_LARGE),
    "neighbours of 0.8 GB": (lambda: hopgt.knn_graph(zeros(7000, 1), 7000), TOO_LARGE),
    "neighbours in a batch": (
        lambda: hopgt.knn_graph(zeros(10**5, 1), 9999, ids(10**5)),
        TOO_LARGE,
    ),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
@pytest.mark.parametrize("threads", [1], indirect=True)  # A new thread would map its stack.
def test_a_quick_refusal_with_half_a_gigabyte_to_spare(case, threads):
    call, (error, message) = PAST_A_LIMIT[case]
    partition()  # Whatever a first call imports.
    began = time.process_time()
    with capped(2**29), pytest.raises(error, match=message):
        call()
    assert time.process_time() - began < 10


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_the_limit_is_what_a_cap_leaves(kind):
    with capped(2**29, kind):
        assert memory.memory_limit(CPU) == pytest.approx(2**29, rel=0.05)


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": 1000}),
        ("0::/job/step", {"job/memory.max": 1000, "job/step/memory.max": "max"}),
        ("5:cpu:/a\n4:memory:/docker/b", {"memory/memory.limit_in_bytes": 1000}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 1000, "job/memory.max": 7}),
    ],
    ids=["container", "Slurm", "container, version 1", "Slurm, version 1"],
)
def test_the_limit_of_a_control_group(tmp_path, monkeypatch, groups, limits):
    for name, text in {"cgroup": groups, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "_CONTROL_GROUPS", tmp_path)
    assert memory._host_memory.__wrapped__() == 1000
