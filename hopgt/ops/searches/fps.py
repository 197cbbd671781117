"""Farthest point sampling, with the signature of PyG's `fps`."""

from typing import NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import Checks
from hopgt.ops import gpu
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Operator, Tensors
from hopgt.ops.searches.knn_inputs import (
    check_sides,
    checked_graphs,
    coalesced,
    kernel_features,
    magnitude,
)
from hopgt.reference.fps import draw_start, first_places, sample, sample_sizes


def fps(
    x: Tensor,
    batch: Tensor | None = None,
    ratio: float = 0.5,
    random_start: bool = True,
    batch_size: int | None = None,
) -> Tensor:
    """Picks ⌈ratio · n⌉ of each graph's n points, each the farthest from those picked before it.

    Distances are those of `knn`. Of equal ones the lowest index wins, and no point comes twice.

    Args:
        x: `[N, D]` points. Further dimensions are flattened.
        batch: `[N]`, the graph of each row, in any order.
        random_start: otherwise a graph's first row comes first.

    Returns:
        The rows as int64, graph by graph, in the order in which they were picked.
    """
    check = Checks("fps")
    x = x.flatten(1) if isinstance(x, Tensor) and x.dim() > 2 else x
    x, batch, _, _ = check_sides(check, x, x, batch, batch)
    check.number("ratio", ratio, float("-inf"), float("inf"))
    if not 0 < ratio <= 1:
        raise ValueError(check.message("ratio", "to lie in (0, 1]", ratio))
    batch_size = None if batch_size is None else check.integer("batch_size", batch_size)
    seed = draw_start(x.device, random_start)
    backend = backend_for("fps", x.device)
    return _fps(_Arguments(x, batch, seed, float(ratio), batch_size, backend))[0]


class _Arguments(NamedTuple):
    x: Tensor
    batch: Tensor | None
    seed: Tensor | None
    ratio: float
    batch_size: int | None
    backend: str


def _sample(a: _Arguments) -> Tensors:
    check = Checks("fps")
    x = coalesced(check, "x", a.x).to_dense()
    graphs = checked_graphs(check, "x", a.batch, x, a.batch_size)
    magnitude(check, "x", x)
    if a.backend == "reference":
        return [sample(x, a.batch, a.ratio, a.seed)]
    sizes, counts = graphs.sizes, sample_sizes(graphs.sizes, a.ratio)
    ends, out_ends = sizes.cumsum(0), counts.cumsum(0)
    firsts = ends - sizes + first_places(sizes, a.seed)
    device = gpu.kernel_device(x.device)
    ranges = torch.stack([ends - sizes, ends, firsts, out_ends - counts, out_ends], 1).to(device)
    out = ranges.new_empty(int(counts.sum()))
    problem = kernel_features([(x, graphs.ids)], cosine=False).x.values.to(device), ranges, out
    if len(out) and gpu.runs_on(device):
        gpu.launch("fps", device, problem, out.new_empty(len(x), dtype=torch.float64))
    elif len(out):
        _native.cpu.fps(problem, torch.get_num_threads())
    out = out.to(x.device)
    return [out if graphs.ids is None else graphs.ids[out]]


def _fake(a: _Arguments) -> Tensors:
    size = torch.library.get_ctx().new_dynamic_size()
    return [torch.empty(size, dtype=torch.int64, device=a.x.device)]


def _flops(a: _Arguments) -> int:
    """Counts a distance to every point for each pick, ignoring `batch`."""
    return int(2 * a.x.numel() * a.x.shape[0] * a.ratio)


_fps = Operator("fps", _Arguments, outputs=1, kernel=_sample, fake=_fake, flops=_flops)
