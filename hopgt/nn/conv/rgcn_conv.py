"""PyG's `RGCNConv` on `aggregate`, with all relations in one pass."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from hopgt.adjacency import is_sparse_matrix
from hopgt.checks import Checks
from hopgt.edges import Edges
from hopgt.nn.conv import fused
from hopgt.nn.conv.drop_in import drop_in
from hopgt.ops import aggregate
from hopgt.ops.linear import linear, linears
from hopgt.ops.sets.prepare_edges import as_edges, checked_ids
from hopgt.ops.sets.relation_sets import RelationSets, relation_sets
from hopgt.ops.sets.segment_matmul import segment_matmul
from hopgt.ops.sets.segments import segment_sum


@drop_in({"x": "Tensor", "edge_type_ptr": "OptTensor"})
class RGCNConv(pyg.RGCNConv):
    """x'[i] = x[i] root + Σ_r mean(x[j] over the edges j → i of relation r) W_r + bias.

    The arguments, state dict and results of `torch_geometric.nn.RGCNConv`. It multiplies only the
    (relation, destination) pairs that have an edge. Hooks, explainers and aggregations other than
    the sum and the mean fall back to PyG's code.
    """

    def forward(self, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Tensor:
        """`x` is [N, in] features, node indices, None for all indices, or a pair of these."""
        if is_sparse_matrix(edge_index) or not fused.can_fuse(
            self, pyg.RGCNConv, pyg.SumAggregation, pyg.MeanAggregation
        ):
            if edge_type is None and isinstance(edge_index, Edges):
                edge_type = edge_index.edge_type
            return super().forward(x, fused.for_pyg(edge_index), edge_type)

        check, weight = Checks("RGCNConv"), self.weight
        x_source = x[0] if isinstance(x, tuple) else x
        if x_source is None:
            x_source = torch.arange(self.in_channels_l, device=weight.device)
        x_target = x[1] if isinstance(x, tuple) else x_source
        has_features = isinstance(x_target, Tensor) and x_target.is_floating_point()
        if has_features:
            fused.check_features(check, "x", x_source)
            fused.check_features(check, "x", x_target)
            if x_source.size(1) != self.in_channels_l:
                expected = f"to have shape [N, {self.in_channels_l}]"
                raise ValueError(check.message("x", expected, list(x_source.shape)))
        elif self.num_blocks is not None:
            raise ValueError(check.message("x", "to be features, beside num_blocks", "numbers"))
        else:
            check.indices("x", x_source, ["N"])
            check.indices("x", x_target, ["T"])
        sizes = x_source.size(0), x_target.size(0), self.num_relations
        sets = relation_sets(check, edge_index, edge_type, *sizes)

        if self.num_bases is not None:
            weight = torch.tensordot(self.comp, weight, 1)
        reduce = "mean" if isinstance(self.aggr_module, pyg.MeanAggregation) else "sum"
        blocks = weight if self.num_blocks is not None else weight[:, None]
        if has_features and x_source.layout is torch.strided:
            pooled = aggregate(x_source, sets.members, reduce)
            dtype = fused.product_dtype(pooled, weight.dtype)
            out = segment_matmul(
                pooled.to(dtype), blocks.to(dtype), sets.bounds, sets.owners, sizes[1]
            )
        else:
            if has_features:  # Pooling would make sparse rows dense, so the products come first.
                layers = [(torch.block_diag(*parts).T, None) for parts in blocks]
                weight = torch.stack(linears(x_source, layers))
                x_source = torch.arange(sizes[0], device=weight.device)
            rows = _table_rows(check, sets, x_source, weight.size(1))
            out = segment_sum(aggregate(weight.flatten(0, 1), rows, reduce), sets.owners, sizes[1])

        own = self.bias
        if self.root is not None and has_features:
            own = linear(x_target, self.root.T, own)
        elif self.root is not None:
            own = self.root[x_target] if own is None else self.root[x_target] + own
        return (out if own is None else out.add_(own)).to(self.weight.dtype)


def _table_rows(check: Checks, sets: RelationSets, numbers: Tensor, rows: int) -> Edges:
    """`sets`, with each member replaced by its row in a weight table of [relations · rows]."""
    source, of_edge = sets.members.edge_index
    bounds = sets.bounds.to(of_edge.device)
    relation = torch.searchsorted(bounds, of_edge, right=True) - 1
    members = torch.stack(
        [relation * rows + checked_ids(check, "x", numbers, rows)[source], of_edge]
    )
    return as_edges(check, members, (bounds.size(0) - 1) * rows, sets.members.size[1], False)
