"""`GraphMamba`: sorts each graph's nodes by a learned priority and runs Mamba along them.

It follows sections 3.7 and 3.8 of the KA-GMN paper. See docs/kagmn.md.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopgt.checks import Checks, accumulation_dtype
from hopgt.nn.dropout import Dropout
from hopgt.nn.hop_attention import quiet_linear
from hopgt.nn.mamba import Mamba
from hopgt.nn.mamba2 import Mamba2
from hopgt.nn.pairs import check_graph
from hopgt.nn.submodules import project
from hopgt.ops.sets.segments import gather, segment_sum, shares
from hopgt.reference.random import random_bits
from hopgt.tracing import refuse_tracing

_LEVELS = 2**14
"""Priorities are quantised to this many levels. Symmetric nodes must tie, although their priorities
differ by rounding that depends on the rest of the batch."""


class GraphMamba(nn.Module):
    """x += Mamba(p ⊙ norm(x)), both ways along each graph's nodes in descending priority p.

    p_v = σ(a · x_v + b · mean of x over v's in-neighbours), and ties go by node number.

    Args:
        width: of the input and the output.
        d_state, d_conv, expand: as in `Mamba`.
        block: "mamba", or "mamba2", whose heads have up to 64 channels.
        ordering: learn p, or scan in a fixed pseudo-random order.
    """

    def __init__(
        self,
        width: int,
        d_state: int = 4,
        d_conv: int = 4,
        expand: float = 1,
        *,
        block: str = "mamba",
        ordering: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.width = Checks("GraphMamba").integer("width", width, lowest=1)
        self.priority = nn.Linear(width, 2, bias=False) if ordering else None
        if block not in ("mamba", "mamba2"):
            raise ValueError(f"GraphMamba: expected block to be 'mamba' or 'mamba2', got {block!r}")
        kind = _TwoWayMamba if block == "mamba" else _TwoWayMamba2
        self.block = kind(width, d_state, d_conv, expand)
        self.dropout = Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        edge_index: Any,
        batch: Tensor | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """x [N, width] → [N, width]. `batch` [N] may be unsorted; `edge_weight` [E] is for p."""
        refuse_tracing("GraphMamba")
        check = Checks("GraphMamba")
        check.floats("x", x, ["N", self.width])
        edge_index = check_graph(check, len(x), edge_index, batch)
        if edge_weight is not None:
            check.floats("edge_weight", edge_weight, [edge_index.size(1)])
        tokens = F.layer_norm(x, [self.width])
        graph, cu_seqlens = x.new_zeros(len(x), dtype=torch.int64), None
        if batch is not None:
            _, graph, sizes = batch.unique(return_inverse=True, return_counts=True)
            cu_seqlens = F.pad(sizes.cumsum(0), [1, 0])
        if self.priority is not None:
            priority = _priority(self.priority(tokens), edge_index, edge_weight)
            tokens = tokens * priority[:, None].to(tokens.dtype)  # A sort has no gradient.
            key = ((1 - priority.detach().nan_to_num()) * _LEVELS).round().long()
        else:  # Not the node numbers: in a table sorted by class, they give the labels away.
            rank = graph.argsort(stable=True).argsort()
            rank = rank if cu_seqlens is None else rank - cu_seqlens[graph]
            key = random_bits(rank.new_zeros(1), rank.new_zeros(1), rank)
        order = (key + (graph << 32)).argsort(stable=True)
        y = self.block.both_ways(tokens.index_select(0, order), cu_seqlens)
        return x + self.dropout(torch.empty_like(y).index_copy_(0, order, y))


def _priority(scores: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
    own, sent = scores.to(accumulation_dtype(scores.dtype)).unbind(1)
    source, target = edge_index
    weight = own.new_ones(len(source)) if edge_weight is None else edge_weight.to(own.dtype)
    around = shares(weight, target, len(own)) * gather(sent.contiguous(), source)
    return (own + segment_sum(around, target, len(own))).sigmoid()


class _TwoWayMamba(Mamba):
    """Mamba's block with Δ, B and C from an MLP. The two directions share their weights."""

    def __init__(self, width: int, d_state: int, d_conv: int, expand: float) -> None:
        super().__init__(width, d_state, d_conv, expand)
        outputs = self.x_proj.out_features
        mlp = nn.Linear(self.d_inner, outputs), nn.SiLU(), nn.Linear(outputs, outputs)
        self.add_module("x_proj", nn.Sequential(*mlp))
        self.out_proj = quiet_linear(self.d_inner, width)

    def both_ways(self, tokens: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        projected = project(self.in_proj, tokens[None])
        forth, back = (
            self._mix(projected, None, cu_seqlens=cu_seqlens, reverse=reverse)[0]
            for reverse in (False, True)
        )
        return self.out_proj(forth + back).squeeze(0)


class _TwoWayMamba2(Mamba2):
    def __init__(self, width: int, d_state: int, d_conv: int, expand: float) -> None:
        super().__init__(
            width, d_state, d_conv, expand=expand, headdim=math.gcd(int(expand * width), 64)
        )
        self.out_proj = quiet_linear(self.d_inner, width)

    def both_ways(self, tokens: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        projected = project(self.in_proj, tokens[None])
        flipped = None if cu_seqlens is None else len(tokens) - cu_seqlens.flip(0)
        forth = self._mix(projected, None, cu_seqlens=cu_seqlens)[0]
        back = self._mix(projected.flip(1), None, cu_seqlens=flipped)[0].flip(1)
        return self.out_proj(forth + back).squeeze(0)
