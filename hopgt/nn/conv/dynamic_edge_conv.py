"""PyG's `DynamicEdgeConv` on `hopgt.knn`, so that it needs no pyg-lib."""

from collections.abc import Callable
from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor

from hopgt.nn.conv.drop_in import drop_in
from hopgt.ops import knn


@drop_in({"x": "PairTensor"})
class DynamicEdgeConv(pyg.DynamicEdgeConv):
    """x′ᵢ = max over the k rows xⱼ nearest to xᵢ, itself included, of nn(xᵢ ‖ xⱼ − xᵢ)."""

    def __init__(
        self,
        nn: Callable[..., Tensor],
        k: int,
        aggr: str = "max",
        num_workers: int = 1,
        **kwargs: Any,
    ) -> None:
        # The parent's constructor insists on pyg-lib.
        pyg.MessagePassing.__init__(self, aggr=aggr, flow="source_to_target", **kwargs)
        self.nn, self.k, self.num_workers = nn, k, num_workers
        self.reset_parameters()

    def forward(self, x: Tensor | tuple[Tensor, Tensor], batch: Any = None) -> Tensor:
        sides = (x, x) if isinstance(x, Tensor) else x
        batches = batch if isinstance(batch, (tuple, list)) else (batch, batch)
        if sides[0].dim() != 2:
            raise ValueError(
                f"DynamicEdgeConv: expected x to have shape [N, F], got {list(sides[0].shape)}"
            )
        return self.propagate(knn(*sides, self.k, *batches).flip(0), x=sides)
