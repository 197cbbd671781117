"""Plans and runs a search for nearest neighbours. `knn` and `radius` are both built on it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import Checks
from hopgt.memory import memory_limit
from hopgt.ops import gpu
from hopgt.ops.searches import knn_cuda
from hopgt.ops.searches.knn_inputs import (
    Plan,
    checked_graphs,
    coalesced,
    kernel_features,
    magnitude,
    plan_one_graph,
    plan_search,
)


class Outputs(NamedTuple):
    """The last fields of `Problem` in csrc/knn.h."""

    queries: Tensor | None
    neighbors: Tensor
    distances: Tensor | None = None
    found: Tensor | None = None
    reach: float = math.inf


class Search:
    """One neighbour search. If `y` is None, the queries are `x` itself, with the same batch."""

    def __init__(
        self,
        check: Checks,
        x: Tensor,
        batch_x: Tensor | None,
        y: Tensor | None,
        batch_y: Tensor | None,
        batch_size: int | None,
        *,
        skip_self: bool,
        cosine: bool = False,
    ) -> None:
        self.check, self.batch_size = check, batch_size
        self.is_self, self.skip_self, self.cosine = y is None, skip_self, cosine
        self.x, self.batch_x = coalesced(check, "x", x), batch_x
        self.y, self.batch_y = (
            (self.x, batch_x) if y is None else (coalesced(check, "y", y), batch_y)
        )
        self.is_dense = not (self.x.is_sparse or self.y.is_sparse)
        self.magnitude = math.nan

    def measure(self) -> float:
        """The largest absolute feature. It raises for one that is not finite."""
        if not math.isfinite(self.magnitude):
            of_x = magnitude(self.check, "x", self.x)
            self.magnitude = of_x if self.is_self else max(of_x, magnitude(self.check, "y", self.y))
        return self.magnitude

    def plan(self, k: int | Tensor) -> Plan:
        """Checks the batches and `k`, and gives each query its place in the result."""
        check, x, y, batch_x, batch_y = self.check, self.x, self.y, self.batch_x, self.batch_y
        if self.is_dense and x.numel() and y.numel() and gpu.runs_on(x.device):
            features = self._features(None, None)
            plan, self.magnitude = knn_cuda.plan(
                features, batch_x, batch_y, k, self.batch_size, self.skip_self
            )
            if plan is not None:
                return plan
        if isinstance(k, Tensor):
            check.integer("k", k.min() if len(k) else 0)
        elif batch_x is None and batch_y is None:
            return plan_one_graph(len(x), len(y), k, self.skip_self, x.device)
        of_x = checked_graphs(check, "x", batch_x, x, self.batch_size)
        of_y = of_x if self.is_self else checked_graphs(check, "y", batch_y, y, self.batch_size)
        return plan_search(of_x, of_y, k, self.skip_self)

    def check_fits(self, edges: int, remedy: str) -> None:
        if 16 * edges > memory_limit(self.x.device):
            name = self.check.operator_name
            raise MemoryError(f"{name}: {edges:,} edges do not fit in memory; use {remedy}")

    def run(self, plan: Plan, outputs: Outputs) -> None:
        device = self.x.device
        # The C++ kernel checks that dense features are finite, which saves a pass over them here.
        by_kernel = (
            self.is_dense and bool(plan.edges and self.x.shape[1]) and not gpu.runs_on(device)
        )
        largest = math.nan if by_kernel else self.measure()
        if not plan.edges:
            return
        features = self._features(plan.x_ids, plan.y_ids, keep_half=by_kernel)
        inputs = (*features, largest, self.cosine, self.is_self, self.skip_self, *plan[:5])
        problem = inputs + outputs
        # The inverted index, for sparse features, exists on the CPU only.
        if features.x.columns is None and gpu.runs_on(device):
            return knn_cuda.search(problem, features, plan, self.cosine, self.is_self)
        on_cpu: Any = problem if device.type == "cpu" else _on_cpu(problem)
        if not _native.cpu.knn(on_cpu, torch.get_num_threads()):
            self.measure()
        for output, result in zip(outputs, on_cpu[len(inputs) :], strict=True):
            if isinstance(output, Tensor) and output is not result:
                output.copy_(result)

    def _features(self, x_ids: Tensor | None, y_ids: Tensor | None, keep_half: bool = False) -> Any:
        sides = [(self.x, x_ids), (self.y, y_ids)]
        if not self.x.shape[1]:  # The kernels need a column. One of zeros changes no distance.
            sides = [(torch.zeros(len(x), 1, dtype=x.dtype, device=x.device), i) for x, i in sides]
        return kernel_features(sides[: 2 - self.is_self], self.cosine, keep_half)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_on_cpu(field) for field in value)
    return value.cpu() if isinstance(value, Tensor) else value
