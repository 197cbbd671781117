"""PyG's `GATConv` on `gat_attention`."""

from functools import partial
from typing import Any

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
    [edges, heads, channels]. A call that looks inside message passing runs PyG's code.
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
        of_source = scoring(self.lin_src if self.lin is None else self.lin, self.att_src, True)
        of_target = []
        if has_targets:
            of_target = scoring(self.lin_dst if self.lin is None else self.lin, self.att_dst, False)
        reuses = has_targets and x_target is x_source and of_target[0] is of_source[0]
        residual = [self.res] * (has_targets and self.res is not None)
        parts = fused.project_sides(
            x_source, of_source, x_target, ([] if reuses else of_target) + residual, dtype
        )
        v = parts.pop(0)
        k = parts.pop(0) if len(of_source) > 1 else head_scores(v, self.att_src)
        if not has_targets:
            targets = (size or stated_size(graph) or (None, None))[1]
            q = k.new_zeros((k.size(0) if targets is None else targets, self.heads))
        elif isinstance(of_target[0], tuple):
            q = parts.pop(0)
        else:
            q = head_scores(v if reuses else parts.pop(0), self.att_dst)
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


def scoring(linear: Any, att: Tensor, with_values: bool) -> list[Any]:
    """The parts of `project_all` for `att · linear(x)`, and for `linear(x)` where that is needed.

    A plain layer takes `att` into its weight, which leaves a product with one output for each head.
    """
    if not is_plain_linear(linear):
        return [linear]
    weight = (linear.weight.unflatten(0, att.shape[1:]) * att[0, :, :, None]).sum(1)
    bias = None if linear.bias is None else head_scores(linear.bias[None], att)[0]
    return [linear] * with_values + [(weight, bias)]


def head_scores(x: Tensor, att: Tensor) -> Tensor:
    """[N, H], from [N, H · D] and [1, H, D]."""
    return (x.unflatten(1, att.shape[1:]) * att).sum(2)
