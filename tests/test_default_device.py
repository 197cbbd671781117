"""The operators follow their arguments' device, whatever `torch.set_default_device` says."""

from importlib import import_module

import pytest
import torch

import hopgt
from tests import graphs


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_every_operator(backend):
    x, edge_index, batch = torch.randn(12, 4), graphs.random_edges(12, 30), torch.arange(12) % 2
    q, u = x[:, None], x[None]

    def results():
        hops = hopgt.hop_partition(edge_index, 3, node_type=batch, edge_type=edge_index[0])
        return [
            hops[[3, 1]].edge_index(2),
            hopgt.hop_attention(q, q, q, q[0], hops),
            hopgt.ops.edge_attention(q, q, q, q[0], edge_index),
            hopgt.knn(x, x[:3], 2),
            hopgt.knn_graph(x.to_sparse(), 2, batch),
            hopgt.selective_scan(u, u, -x.abs(), x, x),
        ]

    with hopgt.use_backend(backend):
        expected = results()
        with torch.device("meta"):
            actual = results()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_the_sample_that_precedes_a_large_partition(monkeypatch):
    module = import_module("hopgt.ops.searches.hop_partition")
    monkeypatch.setattr(module, "_PROBE_TARGETS", 16)
    monkeypatch.setattr(module, "memory_limit", lambda device: 200_000)
    path = torch.stack([torch.arange(999), torch.arange(1, 1000)])
    with torch.device("meta"):
        hops = hopgt.hop_partition(path, 2)
    assert hops.counts.sum(0).tolist() == [1000, 999, 998]
