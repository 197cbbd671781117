"""PyG's `GATv2Conv` on `edge_attention`."""

from functools import partial
from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor

from hopgt.adjacency import is_sparse_matrix
from hopgt.checks import Checks
from hopgt.nn.conv import fused
from hopgt.nn.conv.drop_in import drop_in
from hopgt.ops import edge_attention


@drop_in({"x": "PairTensor", "alpha": "Tensor"}, {"x": "PairTensor", "edge_attr": "OptTensor"})
class GATv2Conv(pyg.GATv2Conv):
    """x'[i] = Σ softmax(att · leaky_relu(W_r x[i] + W_l x[j] + W_e e)) W_l x[j], over edges j → i.

    The arguments, state dict and results of `torch_geometric.nn.GATv2Conv`, without its tensors
    of [edges, heads, channels]. Hooks and explainers fall back to PyG's code.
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
        has_edge_features = edge_attr is not None or self.lin_edge is not None
        if (
            return_attention_weights is not None
            or (has_edge_features and is_sparse_matrix(edge_index))
            or not fused.can_fuse(self, pyg.GATv2Conv)
        ):
            return super().forward(
                x, fused.for_pyg(edge_index), edge_attr, return_attention_weights
            )

        check, att, heads = Checks("GATv2Conv"), self.att, (self.heads, self.out_channels)
        (x_source, x_target), graph = fused.both_sides(check, x), fused.for_kernels(edge_index)
        embeddings = {}
        if edge_attr is not None:
            if self.lin_edge is None:
                raise ValueError(check.message("edge_dim", "to be set for edge_attr", None))
            edge_attr = fused.edge_features(check, edge_attr, graph)
            if self.add_self_loops:
                sizes = x_source.size(0), x_target.size(0)
                edge_attr = fused.with_loop_features(
                    check, edge_attr, graph, *sizes, self.fill_value
                )
            embeddings = fused.edge_embeddings(self.lin_edge, edge_attr, self.heads)

        is_shared = self.share_weights and x_target is x_source
        of_target = [
            part for part in (None if is_shared else self.lin_r, self.res) if part is not None
        ]
        rest = fused.project_sides(x_source, [self.lin_l], x_target, of_target, att.dtype)
        k = rest.pop(0).unflatten(1, heads)
        attend = partial(
            edge_attention,
            k if is_shared else rest.pop(0).unflatten(1, heads),
            k,
            k,
            att.view(heads),
            graph,
            **embeddings,
            self_loops=self.add_self_loops,
            negative_slope=float(self.negative_slope),
            dropout=float(self.dropout) if self.training else 0.0,
        )
        return fused.join_heads(attend, k, self.concat, att.dtype, *rest, self.bias)
