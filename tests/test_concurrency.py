"""The CPU operators beside threads, forked workers and signals."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import hopgt
from hopgt import _native
from tests import graphs


def run_all_operators(seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(1500, 2, 8, generator=generator).requires_grad_()
    edge_index = hopgt.knn_graph(x.flatten(1), 6)
    hops = hopgt.hop_partition(edge_index, 3)
    z = hopgt.hop_attention(x, x, x, x[0], hops).sum(1) + hopgt.ops.edge_attention(
        x, x, x, x[1], edge_index
    )
    u = z.flatten(1).T[None]
    y = hopgt.selective_scan(u, u, -torch.ones(16, 4), u[:, :4], u[:, 4:8], delta_softplus=True)
    return edge_index, hops.counts, y.detach(), *torch.autograd.grad(y.mean(), x)


def test_several_threads_at_once():
    count = torch.get_num_threads()
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=[count]) as pool:
        together = list(pool.map(run_all_operators, range(8)))
    torch.testing.assert_close(together, [run_all_operators(seed) for seed in range(8)])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_after_the_parent_has_used_threads():
    expected = [run_all_operators(seed) for seed in range(3)]
    loader = DataLoader(
        range(3),
        batch_size=None,
        collate_fn=run_all_operators,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=300,
    )
    torch.testing.assert_close(list(loader), expected, rtol=1e-3, atol=1e-3)


def wrap_kernels(monkeypatch, wrapper):
    """Replaces each call of a kernel by wrapper(kernel, *arguments)."""
    wrapped = {
        name: partial(wrapper, x) if callable(x) else x for name, x in vars(_native.cpu).items()
    }
    monkeypatch.setattr(_native, "cpu", SimpleNamespace(**wrapped))


def test_kernels_get_torchs_thread_count(threads, monkeypatch):
    counts = {}

    def spy(kernel, *arguments):
        counts[kernel.__name__] = arguments[-1]
        return kernel(*arguments)

    wrap_kernels(monkeypatch, spy)
    run_all_operators(0)
    assert len(counts) >= 8
    assert "fill_hops" in counts
    assert set(counts.values()) == {threads}


def long_partition():
    edge_index = graphs.random_edges(400_000, 4_000_000)
    return lambda: hopgt.hop_partition(edge_index, 8, max_per_hop=1)


def long_attention():
    leaves = torch.arange(1, 20_000)
    hops = hopgt.hop_partition(graphs.undirected(torch.stack([leaves, 0 * leaves])), 2)
    k = torch.ones(1, 1, 8192).expand(20_000, 1, 8192)
    return lambda: hopgt.hop_attention(k, k, k[..., :1], k[0], hops, negative_slope=0.1)


def long_knn():
    x = torch.randn(1_000_000, 32)
    return lambda: hopgt.knn_graph(x, 2)


def long_scan():
    u = torch.ones(1, 16, 1_000_000)
    A, B = -torch.ones(16, 100_000), torch.ones(16, 100_000)
    return lambda: hopgt.selective_scan(u, u, A, B, B)


@pytest.mark.parametrize("make", [long_partition, long_attention, long_knn, long_scan])
@pytest.mark.parametrize("threads", [1, 2], indirect=True)
def test_ctrl_c_stops_a_kernel(make, threads, monkeypatch):
    """Each call would take minutes. The signal is sent once a kernel has run for a while."""
    call, began = make(), []

    def interrupted(kernel, *arguments):
        timer = threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT])
        began.append(time.process_time())
        timer.start()
        try:
            return kernel(*arguments)
        finally:
            timer.cancel()

    wrap_kernels(monkeypatch, interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        signal.signal(signal.SIGINT, previous)
    # Python would also raise it after a kernel that ran to its end.
    assert time.process_time() - began[-1] < 10 * threads
