"""Hop partition: count the sets, allocate, fill."""

from typing import Any

import torch
from torch import Tensor

from hopgt import _native, reference, sets
from hopgt.adjacency import as_edge_index
from hopgt.checks import Checks
from hopgt.hops import Hops
from hopgt.memory import memory_limit
from hopgt.ops import gpu
from hopgt.ops.backend import backend_for, eager, searches_in_cpp
from hopgt.ops.searches.hop_partition_cuda import CudaSearch
from hopgt.reference.random import draw_seed

_PROBE_TARGETS = 512
_WORKSPACE_BYTES = 250  # At most, for each node and each thread of the C++ search.
_SURELY_FITS = 2**16  # Bytes. Asking for the limit would take longer than to fill them.
_CPU = torch.device("cpu")


@eager
def hop_partition(
    edge_index: Any,
    num_hops: int,
    *,
    num_nodes: int | None = None,
    targets: Tensor | None = None,
    node_type: Tensor | None = None,
    edge_type: Tensor | None = None,
    max_per_hop: int | None = None,
    generator: torch.Generator | None = None,
) -> Hops:
    """S_k(u) = {w : the shortest path from w to u has k edges}, for k = 0 .. num_hops.

    Args:
        edge_index: [2, E] as (source, destination), a PyG `EdgeIndex`, or a torch or torch-sparse
            sparse matrix with a row per destination.
        num_nodes: N. By default the length of `node_type`, the size of a sparse input, or one more
            than the largest index.
        targets: [T], in any order and with repeats. By default all nodes.
        node_type: [N], for `hop_attention`'s `type_emb`.
        edge_type: [E], for its `relation_emb`. Parallel edges keep the smallest.
        max_per_hop: keeps a uniform sample of at most this many nodes of each set.
        generator: seeds that sample.
    """
    if max_per_hop is None and generator is None and searches_in_cpp():
        # A small graph is checked, allocated and searched natively. Any other is declined.
        small = _native.cpu.partition_small_graph(
            edge_index, num_hops, num_nodes, targets, node_type, edge_type
        )
        if small is not None:
            return Hops._from_fields(small)
    check = Checks("hop_partition")
    edge_index, stated_nodes = as_edge_index(edge_index)
    check.indices("edge_index", edge_index, [2, "E"])
    num_hops = check.integer("num_hops", num_hops)
    if num_nodes is not None:
        num_nodes = check.integer("num_nodes", num_nodes)
    if node_type is not None:
        check.indices("node_type", node_type, ["N" if num_nodes is None else num_nodes])
        num_nodes = check.integer("num_nodes", len(node_type), highest=sets.MAX_NODES)
        _in_range(check, "node_type", node_type, None)
    if num_nodes is None:
        num_nodes = stated_nodes
    needed_nodes = _in_range(check, "edge_index", edge_index, num_nodes)
    if targets is not None:
        check.indices("targets", targets, ["T"])
        needed_nodes = max(needed_nodes, _in_range(check, "targets", targets, num_nodes))
    num_nodes = check.integer("num_nodes", num_nodes or needed_nodes, highest=sets.MAX_NODES)
    if edge_type is not None:
        check.indices("edge_type", edge_type, [edge_index.size(1)])
        _in_range(check, "edge_type", edge_type, None)
    if max_per_hop is not None:
        max_per_hop = check.integer("max_per_hop", max_per_hop, lowest=1)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(check.message("generator", "to be a torch.Generator", repr(generator)))
    device = edge_index.device
    num_targets = num_nodes if targets is None else len(targets)
    _require_memory(16 * max(num_targets, 1) * (num_hops + 1) + 8 * num_nodes, device)

    on_cpu = edge_index.is_cpu and searches_in_cpp()
    if not on_cpu and backend_for("hop_partition", device) == "reference":
        return reference.hop_partition(
            edge_index,
            num_hops,
            num_nodes=num_nodes,
            targets=targets,
            node_type=node_type,
            edge_type=edge_type,
            max_per_hop=max_per_hop,
            generator=generator,
        )

    seed = 0 if max_per_hop is None else int(draw_seed(device, generator))
    home, device = device, device if on_cpu else gpu.kernel_device(device)
    if device != home:
        edge_index = edge_index.to(device)
        targets, node_type, edge_type = (
            None if ids is None else ids.to(device) for ids in (targets, node_type, edge_type)
        )
    chosen = None if targets is None else _own(targets)
    targets = torch.arange(num_nodes, device=device) if chosen is None else chosen
    settings = num_nodes, num_hops, min(max_per_hop or num_nodes, num_nodes), seed
    search: _CpuSearch | CudaSearch
    if not on_cpu and gpu.runs_on(device):
        search = CudaSearch(edge_index, edge_type, *settings)
    else:
        search = _CpuSearch(edge_index, edge_type, chosen, *settings)
    if num_targets >= 4 * _PROBE_TARGETS:
        _refuse_early(search, targets, num_nodes, num_hops)
    layout = search.count(targets)
    _require_memory(layout.nbytes, device)
    stored = layout.allocate()
    relations = None if edge_type is None else targets.new_empty(int(stored.counts[:, 1:2].sum()))
    search.fill(targets, stored, relations)
    node_type = None if node_type is None else _own(node_type)
    hops = Hops._of(stored, targets, num_nodes, node_type, relations)
    return hops if device == home else hops.to(home)


class _CpuSearch:
    """A graph prepared for the C++ search. Each set keeps its `keep` lowest-hashing members."""

    def __init__(
        self,
        edge_index: Tensor,
        edge_type: Tensor | None,
        targets: Tensor | None,
        num_nodes: int,
        num_hops: int,
        keep: int,
        seed: int,
    ) -> None:
        self.edge_type = None if edge_type is None else edge_type.long()
        self.num_nodes, self.num_hops, self.keep = num_nodes, num_hops, keep
        self.threads = torch.get_num_threads()
        if (workspace := _WORKSPACE_BYTES * num_nodes) > _SURELY_FITS:
            self.threads = max(1, min(self.threads, memory_limit(_CPU) // 2 // workspace))
        settings = num_hops, keep, seed, edge_type is not None, self.threads
        self.search = _native.cpu.prepare_hops(edge_index.long(), num_nodes, targets, *settings)

    def count(self, targets: Tensor) -> sets.Layout:
        rows, hops = targets.shape[0], self.num_hops + 1
        counts = torch.empty(rows, hops, dtype=torch.int64, device=_CPU)
        starts = torch.empty(rows, hops, dtype=torch.int64, device=_CPU)
        listed, bitmaps = _native.cpu.count_hops(self.search, targets, counts, starts, self.threads)
        return sets.Layout(counts, starts, listed, (bitmaps, sets.bitmap_words(self.num_nodes)))

    def fill(self, targets: Tensor, stored: sets.Sets, relations: Tensor | None) -> None:
        """`targets` and `stored` must be those that were counted last."""
        _native.cpu.fill_hops(self.search, stored.members, stored.bitmaps, self.threads)
        if relations is not None and len(relations):
            _native.cpu.fill_relations(
                self.search, stored.members, self.edge_type, relations, self.threads
            )


def _in_range(check: Checks, name: str, ids: Tensor, limit: int | None) -> int:
    """`check.in_range`, in a fraction of its time for the usual tensor."""
    needed = _native.cpu.index_limit(ids, torch.get_num_threads()) if searches_in_cpp() else None
    if needed is not None and (limit is None or needed <= limit):
        return needed
    return check.in_range(name, ids, limit)


def _own(indices: Tensor) -> Tensor:
    """A copy, so that a later change by the caller cannot reach a kernel unchecked."""
    return indices.to(torch.int64, copy=True, memory_format=torch.contiguous_format)


def _refuse_early(
    search: _CpuSearch | CudaSearch, targets: Tensor, num_nodes: int, num_hops: int
) -> None:
    """Counting sets that can never fit may take hours, so a sample of the targets goes first."""
    worst_case = len(targets) * (num_hops + 1) * min(4 * search.keep, num_nodes // 8)
    if worst_case < memory_limit(targets.device):
        return
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(len(targets), [_PROBE_TARGETS], generator=generator, device="cpu")
    counts = search.count(targets[picks.to(targets.device)]).counts
    # Leaving out the largest rows keeps one unlucky pick from refusing a partition that fits.
    typical = counts[counts.sum(1).argsort()[: _PROBE_TARGETS - 8]]
    sample_bytes = sets.Layout.of(typical, num_nodes).nbytes
    _require_memory(sample_bytes * len(targets) // _PROBE_TARGETS, targets.device)


def _require_memory(nbytes: int, device: torch.device) -> None:
    if nbytes > _SURELY_FITS and nbytes > (limit := memory_limit(device)):
        raise MemoryError(
            f"hop_partition: the hop sets need about {nbytes / 1e9:,.1f} GB, and {device} has "
            f"{limit / 1e9:,.1f} GB. Pass fewer `targets` at a time, or sample with `max_per_hop`"
        )
