"""PyG's `HGTConv` on `dot_attention`, with all relations in one pass."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from hopgt.adjacency import as_edge_index
from hopgt.checks import Checks
from hopgt.edges import Edges
from hopgt.nn.conv import fused
from hopgt.nn.conv.drop_in import drop_in
from hopgt.nn.submodules import is_plain, is_plain_linear, project
from hopgt.ops import dot_attention
from hopgt.ops.sets.prepare_edges import as_edges, checked_ids, prepare_edges
from hopgt.tracing import is_recorded

Relation = tuple[str, str, str]


@drop_in({"k": "Tensor", "q": "Tensor", "v": "Tensor", "edge_attr": "Tensor"})
class HGTConv(pyg.HGTConv):
    """Dot-product attention over all incoming edges, with keys and values for each relation.

    The arguments, state dict and results of `torch_geometric.nn.HGTConv`, without its tensors of
    [edges, heads, channels]. Hooks and explainers fall back to PyG's code.
    """

    def forward(self, x_dict: dict[str, Tensor], edge_index_dict: dict[Relation, Any]) -> Any:
        """Gives [nodes, out] for each node type that a relation of the metadata leads to."""
        if not (
            edge_index_dict
            and is_plain(self.k_rel, pyg.HeteroLinear)
            and is_plain(self.v_rel, pyg.HeteroLinear)
            and fused.can_fuse(self, pyg.HGTConv)
        ):
            return super().forward(x_dict, fused.for_pyg(edge_index_dict))

        check = Checks("HGTConv")
        x_dict = {name: x_dict[name] for name in self.kqv_lin.types if name in x_dict}
        for name, x in x_dict.items():
            fused.check_features(check, f"x_dict[{name!r}]", x)
        edges = _joined(check, x_dict, edge_index_dict)
        q, k, v = self._project(x_dict, list(edge_index_dict))
        out = dot_attention(q, k, v, edges, scale=1.0)
        outs = torch.nn.functional.gelu(out).flatten(1).split([x.size(0) for x in x_dict.values()])
        out_dict = {
            name: x for name, x in zip(x_dict, outs, strict=True) if name in self.dst_node_types
        }
        if is_plain(self.out_lin, pyg.HeteroDictLinear):
            out_dict = {name: project(self.out_lin.lins[name], x) for name, x in out_dict.items()}
        else:
            out_dict = self.out_lin(out_dict)
        for name, out in out_dict.items():
            if out.size(1) == (own := x_dict[name]).size(1):
                share = self.skip[name].sigmoid()
                dtype = torch.promote_types(torch.promote_types(own.dtype, out.dtype), share.dtype)
                # Compiled by torch 2.8, `to_dense` of a dense tensor loses its gradient.
                own = own if own.layout is torch.strided else own.to_dense()
                out_dict[name] = own.to(dtype).lerp(out.to(dtype), share.to(dtype))
        return out_dict

    def _project(self, x_dict: dict[str, Tensor], relations: list[Relation]) -> list[Tensor]:
        """q for each node, and k and v for each relation's sources, each as [rows, H, D]."""
        width, dtype = self.out_channels, self.k_rel.weight.dtype
        called = None if is_plain(self.kqv_lin, pyg.HeteroDictLinear) else self.kqv_lin(x_dict)
        queries: list[Tensor] = []
        by_relation: dict[Relation, tuple[Tensor, Tensor]] = {}
        for name, x in x_dict.items():
            own = [relation for relation in relations if relation[0] == name]
            maps = [matrix for relation in own for matrix in self._relation_maps(relation)]
            linear = self.kqv_lin.lins[name]
            # Taking the relations' maps into the weight saves a product, unless the input is wide.
            if (
                called is None
                and is_plain_linear(linear)
                and linear.bias is not None
                and (len(own) * x.size(1) <= x.size(1) + len(own) * width)
            ):
                k, q, v = zip(linear.weight.chunk(3), linear.bias.chunk(3), strict=True)
                folded = [
                    (matrix @ w, matrix @ b)
                    for matrix, (w, b) in zip(maps, [k, v] * len(own), strict=True)
                ]
                mapped = fused.project(x, [q, *folded], dtype)
                query = mapped.pop(0)
            else:
                kqv = fused.project(x, [linear], dtype)[0] if called is None else called[name]
                key, query, value = kqv.chunk(3, 1)
                layers = [(matrix, None) for matrix in maps]
                both = fused.project_sides(key, layers[::2], value, layers[1::2], dtype)
                mapped = [both[i // 2 + i % 2 * len(own)] for i in range(len(maps))]
            queries.append(query)
            by_relation.update(zip(own, zip(mapped[::2], mapped[1::2], strict=True), strict=True))
        keys, values = zip(*(by_relation[relation] for relation in relations), strict=True)
        return [torch.cat(rows).unflatten(1, (self.heads, -1)) for rows in (queries, keys, values)]

    def _relation_maps(self, relation: Relation) -> list[Tensor]:
        """The [out, out] weights for keys and for values. The first includes `p_rel` and 1 / √D."""
        chosen = slice(self.edge_types_map[relation], None, len(self.edge_types))
        factor = (
            self.p_rel["__".join(relation)][0, :, None, None]
            * (self.out_channels // self.heads) ** -0.5
        )
        return [
            torch.block_diag(*heads).T
            for heads in (self.k_rel.weight[chosen] * factor, self.v_rel.weight[chosen])
        ]


def _joined(check: Checks, x_dict: dict[str, Tensor], graphs: dict[Relation, Any]) -> Any:
    """One graph from each relation's sources to all nodes. Prepared relations are joined once."""
    first_node, nodes = {}, 0
    for name, x in x_dict.items():
        first_node[name], nodes = nodes, nodes + x.size(0)

    def join() -> tuple[Tensor, int]:
        parts, sources = [], 0
        for relation, graph in graphs.items():
            with fused.naming(relation, x_dict):
                sizes = x_dict[relation[0]].size(0), x_dict[relation[2]].size(0)
                if isinstance(graph, Edges):
                    as_edges(check, graph, *sizes)
                check.indices(
                    "edge_index", pairs := as_edge_index(fused.for_kernels(graph))[0], [2, "E"]
                )
                ends = [
                    checked_ids(check, f"edge_index[{end}]", pairs[end], sizes[end])
                    for end in (0, 1)
                ]
            parts.append((ends[0].add_(sources), ends[1].add_(first_node[relation[2]])))
            sources = sources + sizes[0]
        return torch.cat([part[end] for end in (0, 1) for part in parts]).view(2, -1), sources

    def prepare() -> Edges:
        edge_index, sources = join()
        return prepare_edges(edge_index, (sources, nodes))

    if is_recorded() or not all(isinstance(graph, Edges) for graph in graphs.values()):
        return join()[0]
    first, *others = graphs.values()
    return first._derive(
        (*graphs, *others, *((name, len(x)) for name, x in x_dict.items())), prepare
    )
