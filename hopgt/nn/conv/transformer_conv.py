"""PyG's `TransformerConv` on `dot_attention`."""

from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from hopgt.adjacency import is_sparse_matrix
from hopgt.checks import Checks
from hopgt.nn.conv import fused
from hopgt.nn.conv.drop_in import drop_in
from hopgt.ops import dot_attention


@drop_in({"query": "Tensor", "key": "Tensor", "value": "Tensor", "edge_attr": "OptTensor"})
class TransformerConv(pyg.TransformerConv):
    """x'[i] = W_s x[i] + Σ softmax(W_q x[i] · (W_k x[j] + W_e e) / √D) (W_v x[j] + W_e e).

    The arguments, state dict and results of `torch_geometric.nn.TransformerConv`, without its
    tensors of [edges, heads, channels]. Hooks and explainers fall back to PyG's code.
    """

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """`x` is [N, in], or a pair for sources and destinations; `edge_attr` is [E, edge_dim].

        Returns [destinations, heads · out], or [destinations, out] without `concat`.
        """
        if (
            return_attention_weights is not None
            or (edge_attr is not None and self.lin_edge is None)
            or (
                is_sparse_matrix(edge_index)
                and (self.lin_edge is not None or _has_features(edge_index))
            )
            or not fused.can_fuse(self, pyg.TransformerConv)
        ):
            return super().forward(
                x, fused.for_pyg(edge_index), edge_attr, return_attention_weights
            )

        check, graph = Checks("TransformerConv"), fused.for_kernels(edge_index)
        x_source, x_target = fused.both_sides(check, x)
        embeddings = {}
        if self.lin_edge is not None:
            if edge_attr is None:
                raise ValueError(check.message("edge_attr", "beside edge_dim", None))
            embeddings = fused.edge_embeddings(
                self.lin_edge, fused.edge_features(check, edge_attr, graph), self.heads
            )
        of_source, of_target = [self.lin_key, self.lin_value], [self.lin_query, self.lin_skip]
        parts = fused.project_sides(
            x_source, of_source, x_target, of_target[: 1 + self.root_weight], torch.float32
        )
        k, v, q = (part.unflatten(1, (self.heads, self.out_channels)) for part in parts[:3])
        dropout = float(self.dropout) if self.training else 0.0
        attend = partial(dot_attention, q, k, v, graph, **embeddings, dropout=dropout)
        if self.lin_beta is None:
            out = fused.join_heads(attend, v, self.concat, v.dtype, *parts[3:])
        else:
            out, own = fused.join_heads(attend, v, self.concat, v.dtype), parts[3]
            beta = self.lin_beta(torch.cat([out, own, out - own], dim=-1)).sigmoid()
            out = out.lerp(own, beta.to(out.dtype))
        return out.to(fused.product_dtype(out, out.dtype))


def _has_features(matrix: Any) -> bool:
    """PyG passes these values of a sparse matrix as `edge_attr`."""
    return matrix.dense_dim() > 0 if isinstance(matrix, Tensor) else matrix.has_value()
