"""PyG's `HANConv` on `gat_attention`."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from hopgt.checks import Checks
from hopgt.nn.conv import fused
from hopgt.nn.conv.drop_in import drop_in
from hopgt.nn.conv.gat_conv import head_scores, scoring
from hopgt.nn.submodules import is_plain_linear, project
from hopgt.ops import gat_attention


@drop_in({"x": "PairTensor", "alpha": "PairTensor"})
class HANConv(pyg.HANConv):
    """GAT's attention along each relation, then a softmax over the relations into each node type.

    The arguments, state dict and results of `torch_geometric.nn.HANConv`, without its tensors of
    [edges, heads, channels]. A call that looks inside message passing runs PyG's code.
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

        check, values, scores = Checks("HANConv"), {}, {}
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
            values[name], of_ends = _project(self.proj[name], x, vectors, self.q.dtype)
            scores.update(zip(ends, of_ends, strict=True))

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
            by_target[relation[2]].append(
                out.relu_().flatten(1).to(torch.promote_types(out.dtype, self.q.dtype))
            )

        mixed = {name: self._mix(outs) for name, outs in by_target.items()}
        out_dict = {name: out for name, (out, _) in mixed.items()}
        if return_semantic_attention_weights:
            return out_dict, {name: weights for name, (_, weights) in mixed.items()}
        return out_dict

    def _mix(self, outs: list[Tensor]) -> tuple[Tensor | None, Tensor | None]:
        """The semantic attention over one node type's relations, and its weights."""
        if not outs or not outs[0].numel():
            return outs[0] if outs else None, None
        if not is_plain_linear(self.k_lin):
            keys = self.k_lin(torch.stack(outs)).tanh().mean(1)
        else:  # One relation gets all the weight, whatever its key, so one row is enough there.
            rows = outs if len(outs) > 1 else [outs[0][:1]]
            keys = torch.stack([project(self.k_lin, x).tanh_().sum(0) / x.size(0) for x in rows])
        weights = (self.q * keys).sum(1).softmax(0)
        return weighted_sum(outs, weights), weights


def _project(
    linear: Any, x: Tensor, vectors: list[Tensor], dtype: torch.dtype
) -> tuple[Tensor, list[Tensor]]:
    """`linear(x)`, and its [N, H] scores under each attention vector."""
    if not vectors or not is_plain_linear(linear):
        (values,) = fused.project_sides(x, [linear], x, [], dtype)
        return values, [head_scores(values, att) for att in vectors]
    layers = zip(*(scoring(linear, att, False)[0] for att in vectors), strict=True)
    folded = tuple(None if parts[0] is None else torch.cat(parts) for parts in layers)
    values, scores = fused.project_sides(x, [linear, folded], x, [], dtype)
    return values, list(scores.chunk(len(vectors), 1))


def weighted_sum(terms: list[Tensor], weights: Tensor) -> Tensor:
    total = terms[0] * weights[0]
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total = total.addcmul(term, weight)
    return total
