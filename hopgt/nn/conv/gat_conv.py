"""PyG's `GATConv` on `gat_attention`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from hopgt.adjacency import is_sparse_matrix, stated_size
from hopgt.checks import Checks
from hopgt.nn.conv import fused
from hopgt.nn.conv.drop_in import drop_in
from hopgt.nn.submodules import is_plain_linear
from hopgt.ops import gat_attention


@drop_in(
    {"x": "OptPairTensor", "alpha": "Tensor"}, {"alpha": "OptPairTensor", "edge_attr": "OptTensor"}
)
class GATConv(pyg.GATConv):
    """x'[i] = Σ softmax(leaky_relu(a_t · W x[i] + a_s · W x[j] + a_e · W_e e)) W x[j], over j → i.

    The arguments, state dict and results of `torch_geometric.nn.GATConv`, without its tensors of
    [edges, heads, channels]. Hooks and explainers fall back to PyG's code.
    """

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """`x` is [N, in], or a pair for sources and destinations; `edge_attr` is [E, edge_dim].

        Returns [destinations, heads · out], or [destinations, out] without `concat`.
        """
        if (
            return_attention_weights is not None
            or (self.lin_edge is not None and is_sparse_matrix(edge_index))
            or not fused.can_fuse(self, pyg.GATConv)
        ):
            return super().forward(
                x, fused.for_pyg(edge_index), edge_attr, size, return_attention_weights
            )

        check, graph, dtype = Checks("GATConv"), fused.for_kernels(edge_index), self.att_src.dtype
        has_targets = isinstance(x, Tensor) or x[1] is not None
        x_source, x_target = fused.both_sides(check, x if has_targets else x[0])
        of_source, of_target = (self.lin_src, self.lin_dst) if self.lin is None else [self.lin] * 2
        if has_targets and x_target is x_source and of_target is of_source:
            v, (k, q) = values_and_scores(of_source, x_source, [self.att_src, self.att_dst])
        else:
            v, (k,) = values_and_scores(of_source, x_source, [self.att_src])
            if has_targets:
                _, (q,) = values_and_scores(of_target, x_target, [self.att_dst], False)
            else:
                targets = (size or stated_size(graph) or (None, None))[1]
                q = k.new_zeros((k.size(0) if targets is None else targets, self.heads))
        parts = fused.project(x_target, [self.res] * (has_targets and self.res is not None), dtype)
        if size is not None and any(
            n is not None and n != side.size(0) for n, side in zip(size, (k, q), strict=True)
        ):
            raise ValueError(check.message("size", f"to be {len(k), len(q)}", size))

        embeddings: dict[str, Any] = {}
        if edge_attr is not None and self.lin_edge is not None:
            edge_attr = fused.edge_features(check, edge_attr, graph)
            if self.add_self_loops:
                edge_attr = fused.with_loop_features(
                    check, edge_attr, graph, k.size(0), q.size(0), self.fill_value
                )
            embeddings = fused.edge_embeddings(self.lin_edge, edge_attr, self.heads)
            embeddings["edge_emb"] = (embeddings["edge_emb"] * self.att_edge).sum(2)
        v = v.unflatten(1, (self.heads, self.out_channels))
        attend = partial(
            gat_attention,
            q,
            k,
            v,
            graph,
            **embeddings,
            self_loops=self.add_self_loops,
            negative_slope=float(self.negative_slope),
            dropout=float(self.dropout) if self.training else 0.0,
        )
        return fused.join_heads(attend, v, self.concat, dtype, *parts, self.bias)


def values_and_scores(
    linear: Any, x: Tensor, vectors: list[Tensor], needs_values: bool = True
) -> tuple[Any, Sequence[Tensor]]:
    """`linear(x)` if it is needed, and its [N, H] scores under each [1, H, D] attention vector.

    For a plain layer the vectors are folded into the weight, so the scores are one narrow product.
    """
    att = torch.cat(vectors)
    if not is_plain_linear(linear):
        (values,) = fused.project(x, [linear], att.dtype)
        return values, [_head_scores(values, vector) for vector in vectors]
    weight = (linear.weight.unflatten(0, att.shape[1:]) * att.unsqueeze(3)).sum(2).flatten(0, 1)
    bias = None if linear.bias is None else _head_scores(linear.bias[None], att).flatten()
    scores, *rest = fused.project(x, [(weight, bias), *[linear] * needs_values], att.dtype)
    return rest[0] if rest else None, scores.chunk(len(vectors), 1)


def _head_scores(x: Tensor, att: Tensor) -> Tensor:
    return (x.unflatten(1, att.shape[1:]) * att).sum(2)
