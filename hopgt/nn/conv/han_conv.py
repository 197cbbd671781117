"""PyG's `HANConv` on `gat_attention`."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from hopgt.checks import Checks
from hopgt.nn.conv import fused
from hopgt.nn.conv.drop_in import drop_in
from hopgt.nn.conv.gat_conv import values_and_scores
from hopgt.nn.submodules import is_plain_linear
from hopgt.ops import gat_attention
from hopgt.ops.sets.semantic_attention import mix_relations, semantic_attention


@drop_in({"x": "PairTensor", "alpha": "PairTensor"})
class HANConv(pyg.HANConv):
    """GAT's attention along each relation, then a softmax over the relations into each node type.

    The arguments, state dict and results of `torch_geometric.nn.HANConv`, without its tensors of
    [edges, heads, channels]. Hooks and explainers fall back to PyG's code.
    """

    def forward(
        self,
        x_dict: dict[str, Tensor],
        edge_index_dict: dict[tuple[str, str, str], Any],
        return_semantic_attention_weights: bool = False,
    ) -> Any:
        """Gives [nodes, out] for each node type, or None for one that no relation leads to."""
        if not fused.can_fuse(self, pyg.HANConv):
            return super().forward(
                x_dict, fused.for_pyg(edge_index_dict), return_semantic_attention_weights
            )

        check, values = Checks("HANConv"), {}
        scores: dict[Any, Tensor] = {}
        for name, x in x_dict.items():
            fused.check_features(check, f"x_dict[{name!r}]", x)
            # Each end of a relation that is of this type has an attention vector.
            ends = [
                (relation, end)
                for relation in edge_index_dict
                for end in (0, 2)
                if relation[end] == name
            ]
            vectors = [
                (self.lin_dst if end else self.lin_src)["__".join(relation)]
                for relation, end in ends
            ]
            if vectors:
                values[name], of_ends = values_and_scores(self.proj[name], x, vectors)
                scores.update(zip(ends, of_ends, strict=True))
            else:  # A lazy layer takes its size from this call.
                self.proj[name](x)

        by_target: dict[str, list[Tensor]] = {name: [] for name in x_dict}
        for relation, graph in edge_index_dict.items():
            with fused.naming(relation, x_dict):
                out = gat_attention(
                    scores[relation, 2],
                    scores[relation, 0],
                    values[relation[0]].unflatten(1, (self.heads, -1)),
                    fused.for_kernels(graph),
                    negative_slope=float(self.negative_slope),
                    dropout=float(self.dropout) if self.training else 0.0,
                )
            by_target[relation[2]].append(out.flatten(1))

        has_choice = any(len(outs) > 1 and outs[0].numel() for outs in by_target.values())
        mixed = {name: self._mix(by_target.pop(name), has_choice) for name in x_dict}
        out_dict = {name: out for name, (out, _) in mixed.items()}
        if return_semantic_attention_weights:
            return out_dict, {name: weights for name, (_, weights) in mixed.items()}
        return out_dict

    def _mix(self, outs: list[Tensor], has_choice: bool) -> tuple[Tensor | None, Tensor | None]:
        """The semantic attention over one node type's relations, and its weights."""
        if not outs:
            return None, None
        dtype = torch.promote_types(outs[0].dtype, self.q.dtype)
        if not outs[0].numel():
            return outs[0].to(dtype), None
        if not is_plain_linear(self.k_lin):
            return mix_relations(torch.stack(outs).relu_().to(dtype), self.k_lin, self.q)
        if len(outs) == 1 and has_choice:  # Another type gives the parameters their gradients.
            return outs[0].relu_().to(dtype, copy=True), outs[0].new_ones(1, dtype=dtype)
        stack = torch.stack(outs).relu_().to(dtype)
        outs.clear()
        return semantic_attention(stack, self.k_lin.weight, self.k_lin.bias, self.q[0])
