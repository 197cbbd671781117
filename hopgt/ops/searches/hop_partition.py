"""`hop_partition`: groups the nodes around each target by distance. See docs/hop-partition.md.

A search counts the sets, Python allocates them, and a second search fills them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native, sets
from hopgt.adjacency import as_edge_index
from hopgt.checks import Checks
from hopgt.hops import Hops
from hopgt.memory import memory_limit
from hopgt.ops import gpu
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Operator, Tensors
from hopgt.ops.searches.hop_partition_cuda import CudaSearch
from hopgt.private import eager
from hopgt.reference.hop_partition import search_each
from hopgt.reference.random import draw_seed
from hopgt.tracing import refuse_tracing

_PROBE_TARGETS = 512
_WORKSPACE_BYTES = 250  # At most, for each node and each thread of the C++ search.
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
    refuse_tracing("hop_partition")
    check = Checks("hop_partition")
    edge_index, stated_nodes = as_edge_index(edge_index)
    check.indices("edge_index", edge_index, [2, "E"])
    num_hops = check.integer("num_hops", num_hops)
    if num_nodes is not None:
        num_nodes = check.integer("num_nodes", num_nodes)
    if node_type is not None:
        check.indices("node_type", node_type, ["N" if num_nodes is None else num_nodes])
        num_nodes = len(node_type)
    if targets is not None:
        check.indices("targets", targets, ["T"])
    if edge_type is not None:
        check.indices("edge_type", edge_type, [edge_index.size(1)])
    if max_per_hop is not None:
        max_per_hop = check.integer("max_per_hop", max_per_hop, lowest=1)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(check.message("generator", "to be a torch.Generator", repr(generator)))
    seed = None if max_per_hop is None else draw_seed(edge_index.device, generator)
    num_nodes = stated_nodes if num_nodes is None else num_nodes
    settings = num_nodes, num_hops, max_per_hop, backend_for("hop_partition", edge_index.device)
    counts, starts, members, bitmaps, rows, relations, limits = _operator(
        _Arguments(edge_index, targets, node_type, edge_type, seed, *settings)
    )
    try:
        nodes, num_types, num_relations = map(int, limits)
    except RuntimeError as error:
        raise RuntimeError("hop_partition: vmap cannot batch a graph's sets") from error
    node_type = None if node_type is None else _own(node_type)
    types = node_type, None if edge_type is None else relations
    return Hops(rows, counts, nodes, *types, starts, members, bitmaps, num_types, num_relations)


class _Arguments(NamedTuple):
    edge_index: Tensor
    targets: Tensor | None
    node_type: Tensor | None
    edge_type: Tensor | None
    seed: Tensor | None
    num_nodes: int | None
    num_hops: int
    max_per_hop: int | None
    backend: str


def _partition(a: _Arguments) -> Tensors:
    """The fields of `Sets`, the targets, hop 1's relations, and the numbers of nodes and types."""
    check, device = Checks("hop_partition"), a.edge_index.device
    check.integer("num_nodes", a.num_nodes or 0, highest=sets.MAX_NODES)

    def limit(name: str, ids: Tensor | None, bound: int | None = None) -> int:
        return 0 if ids is None else check.in_range(name, ids, bound, _bounds(ids, a.backend))

    num_types, _ = (
        limit("node_type", a.node_type, 2**63 - 1),
        limit("edge_type", a.edge_type, 2**63 - 1),
    )
    needed = max(
        limit("edge_index", a.edge_index, a.num_nodes), limit("targets", a.targets, a.num_nodes)
    )
    num_nodes = check.integer("num_nodes", a.num_nodes or needed, highest=sets.MAX_NODES)
    num_targets = num_nodes if a.targets is None else len(a.targets)
    _require_memory(16 * max(num_targets, 1) * (a.num_hops + 1) + 8 * num_nodes, device)
    targets = torch.arange(num_nodes, device=device) if a.targets is None else _own(a.targets)
    if a.backend == "reference":
        settings = num_nodes, a.num_hops, a.max_per_hop, a.seed
        stored, relations = search_each(a.edge_index, a.edge_type, targets, *settings)
    else:
        stored, relations = _search(a, targets, num_nodes)
    limits = torch.tensor([num_nodes, num_types, limit("edge_type", relations)], device=_CPU)
    relations = targets.new_empty(0) if relations is None else relations.to(device)
    return *(x.to(device) for x in stored), targets, relations, limits


def _search(a: _Arguments, targets: Tensor, num_nodes: int) -> tuple[sets.Sets, Tensor | None]:
    device = gpu.kernel_device(targets.device)
    edge_index, targets = a.edge_index.to(device), targets.to(device)
    edge_type = None if a.edge_type is None else a.edge_type.to(device)
    keep, seed = min(a.max_per_hop or num_nodes, num_nodes), 0 if a.seed is None else int(a.seed)
    settings = num_nodes, a.num_hops, keep, seed
    search: _CpuSearch | CudaSearch
    if gpu.runs_on(device):
        search = CudaSearch(edge_index, edge_type, *settings)
    else:
        search = _CpuSearch(
            edge_index, edge_type, None if a.targets is None else targets, *settings
        )
    if len(targets) >= 4 * _PROBE_TARGETS:
        _refuse_early(search, targets, num_nodes, a.num_hops)
    layout = search.count(targets)
    _require_memory(layout.nbytes, device)
    stored = layout.allocate()
    relations = None if edge_type is None else targets.new_empty(int(stored.counts[:, 1:2].sum()))
    search.fill(targets, stored, relations)
    return stored, relations


def _fake(a: _Arguments) -> Tensors:
    size, new = torch.library.get_ctx().new_dynamic_size, a.edge_index.long().new_empty
    rows = size() if a.targets is None else a.targets.shape[0]
    grid, members = (rows, a.num_hops + 1), new(size(), dtype=torch.int32)
    stored = new(grid), new(grid), members, new((size(), size()))
    return *stored, new(rows), new(size()), new(3, device=_CPU)


_operator = Operator("hop_partition", _Arguments, outputs=7, kernel=_partition, fake=_fake)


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
        affordable = memory_limit(_CPU) // 2 // (_WORKSPACE_BYTES * max(num_nodes, 1))
        self.threads = max(1, min(torch.get_num_threads(), affordable))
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


def _bounds(ids: Tensor, backend: str) -> tuple[int, int] | None:
    """The minimum and maximum, in C++: `aminmax` would take longer than a small search."""
    if backend == "native" and ids.is_cpu and ids.dtype == torch.int64 and ids.is_contiguous():
        return _native.cpu.index_bounds(ids, torch.get_num_threads())
    return None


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
    if nbytes > (limit := memory_limit(device)):
        raise MemoryError(
            f"hop_partition: the hop sets need about {nbytes / 1e9:,.1f} GB, and {device} has "
            f"{limit / 1e9:,.1f} GB. Pass fewer `targets` at a time, or sample with `max_per_hop`"
        )
