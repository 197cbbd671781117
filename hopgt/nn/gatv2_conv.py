"""PyG's `GATv2Conv` on the fused attention kernel."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from hopgt.adjacency import as_edge_index, is_sparse_matrix
from hopgt.checks import Checks
from hopgt.extras import needs_extra
from hopgt.nn.submodules import is_plain, is_plain_linear, project
from hopgt.ops import edge_attention
from hopgt.reference.edge_attention import replace_loops
from hopgt.tracing import is_recorded

with needs_extra("hopgt.nn.GATv2Conv", "train"):
    import torch_geometric.nn as pyg
    from torch_geometric.utils.loop import compute_loop_attr

# The steps of PyG's message passing, which the kernel replaces all at once.
_METHODS = ("edge_update", "message", "aggregate", "update")
_HOOKS = tuple(
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "edge_update", "message", "aggregate")
    for when in ("_pre", "")
)


class GATv2Conv(pyg.GATv2Conv):
    """x'[i] = Σ softmax(att · leaky_relu(W_r x[i] + W_l x[j] + W_e e)) W_l x[j], over edges j → i.

    The arguments, state dict and results of `torch_geometric.nn.GATv2Conv`, without its tensors
    of [edges, heads, channels]. A call that looks inside message passing runs PyG's code.
    """

    # PyG swaps these for generated code, class by class. Inheriting the parent's would lose the
    # originals, which `explain` needs.
    propagate = pyg.MessagePassing.propagate
    edge_updater = pyg.MessagePassing.edge_updater
    # It reads these from a class's source, which it caches by name: ours would hide the parent's.
    propagate_type: ClassVar = {"x": "PairTensor", "alpha": "Tensor"}
    edge_updater_type: ClassVar = {"x": "PairTensor", "edge_attr": "OptTensor"}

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
        if return_attention_weights is not None or not self._can_fuse(edge_index, edge_attr):
            return super().forward(x, edge_index, edge_attr, return_attention_weights)

        check = Checks("GATv2Conv")
        x_source, x_target = (x, x) if isinstance(x, Tensor) else x
        for features in (x_source, x_target):
            if not isinstance(features, Tensor) or features.dim() != 2:
                found = list(features.shape) if isinstance(features, Tensor) else features
                raise ValueError(check.message("x", "to be [N, in] or a pair of such", found))
        if isinstance(edge_index, Tensor) and edge_index.is_sparse:
            edge_index = edge_index.coalesce()  # A repeated entry of a matrix is one edge.
        edge_index, _ = as_edge_index(edge_index)
        check.indices("edge_index", edge_index, [2, "E"])
        if edge_attr is not None:
            if self.lin_edge is None:
                raise ValueError(check.message("edge_dim", "to be set for edge_attr", None))
            edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr.flatten(1)
            check.floats("edge_attr", edge_attr, [edge_index.size(1), "edge_dim"])
            if self.add_self_loops:
                sizes = x_source.size(0), x_target.size(0)
                edge_index, edge_attr = self._with_loops(edge_index, edge_attr, *sizes)

        att = self.att
        k = self._project(self.lin_l, x_source, att.dtype)
        shared = self.share_weights and x_target is x_source
        out = edge_attention(
            k if shared else self._project(self.lin_r, x_target, att.dtype),
            k,
            k,
            att.view(self.heads, self.out_channels),
            edge_index,
            **self._edge_embeddings(edge_attr),
            self_loops=self.add_self_loops and edge_attr is None,
            negative_slope=float(self.negative_slope),
            dropout=float(self.dropout) if self.training else 0.0,
        )
        if out.dtype != att.dtype:
            out = out.to(torch.promote_types(k.dtype, att.dtype))  # As PyG under autocast.

        out = out.flatten(1) if self.concat else out.mean(1)
        if self.res is not None:
            out = out + self.res(x_target)
        return out if (bias := self.bias) is None else out + bias

    def _project(self, linear: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
        """[N, H, D]. Most CPUs emulate a float16 product, and the kernel would widen it again."""
        if (
            x.is_cpu
            and torch.is_autocast_enabled("cpu")
            and torch.get_autocast_dtype("cpu") == torch.float16
        ):
            with torch.autocast("cpu", enabled=False):
                return self._project(linear, x.to(dtype), dtype)
        return project(linear, x).unflatten(1, (self.heads, self.out_channels))

    def _edge_embeddings(self, edge_attr: Tensor | None) -> dict[str, Any]:
        """Leaves the product to the kernel, where it can."""
        if edge_attr is None:
            return {}
        linear, heads = self.lin_edge, (self.heads, self.out_channels)
        if is_plain_linear(linear) and linear.bias is None:
            return {"edge_emb": linear.weight.T.unflatten(1, heads), "edge_attr": edge_attr}
        return {"edge_emb": linear(edge_attr).unflatten(1, heads)}

    def _can_fuse(self, edge_index: Any, edge_attr: Tensor | None) -> bool:
        has_edge_features = edge_attr is not None or self.lin_edge is not None
        return (
            is_plain(self.aggr_module, pyg.SumAggregation)
            and self.flow == "source_to_target"
            and not self.explain
            and not (has_edge_features and is_sparse_matrix(edge_index))
            and not any(len(getattr(self, hooks)) for hooks in _HOOKS)
            and not any(name in self.__dict__ for name in _METHODS)
            and (
                type(self) is GATv2Conv
                or all(getattr(type(self), name) is getattr(GATv2Conv, name) for name in _METHODS)
            )
        )

    def _with_loops(
        self, edge_index: Tensor, edge_attr: Tensor, num_sources: int, num_targets: int
    ) -> tuple[Tensor, Tensor]:
        """Replaces the given self-loops with one for each index that both sides have."""
        loops = min(num_sources, num_targets)
        edge_index, kept = replace_loops(edge_index, loops)
        edge_attr = edge_attr.index_select(0, kept)
        given = edge_index.narrow(1, 0, edge_attr.size(0))
        if not is_recorded():
            Checks("GATv2Conv").in_range("edge_index[1]", given[1], num_targets)
        # Over all destinations: PyG fails on an edge into one that has no loop.
        fill = compute_loop_attr(given, edge_attr, num_targets, False, self.fill_value)
        return edge_index, torch.cat([edge_attr, fill[:loops]])
