"""Helpers for the drop-ins of PyG's layers: when to fuse, projections and edge features.

The drop-ins add no attributes to PyG's layers, so `accelerate` only has to change `__class__`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.utils import scatter

from hopgt.adjacency import as_edge_index
from hopgt.checks import Checks
from hopgt.edges import Edges
from hopgt.nn.submodules import is_plain, is_plain_linear, project_all
from hopgt.ops.sets.prepare_edges import checked_ids
from hopgt.ops.sets.segments import segment_sum

# The steps of PyG's message passing, which a kernel replaces all at once.
_METHODS = ("edge_update", "message", "aggregate", "message_and_aggregate", "update")
_HOOKS = tuple(
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "edge_update", "message", "aggregate", "message_and_aggregate")
    for when in ("_pre", "")
)


def can_fuse(layer: Any, original: type, *aggregations: type) -> bool:
    """Whether no hook, explainer or override observes or changes the layer's message passing."""
    return (
        is_plain(layer.aggr_module, *aggregations or [pyg.SumAggregation])
        and layer.flow == "source_to_target"
        and not layer.explain
        and not any(len(getattr(layer, hooks)) for hooks in _HOOKS)
        and not any(name in layer.__dict__ for name in _METHODS)
        and all(getattr(type(layer), name) is getattr(original, name) for name in _METHODS)
    )


def for_pyg(graph: Any) -> Any:
    """Converts prepared `Edges` back to an `edge_index`, for PyG's own code."""
    if isinstance(graph, dict):
        return {key: for_pyg(value) for key, value in graph.items()}
    return graph.edge_index if isinstance(graph, Edges) else graph


def for_kernels(graph: Any) -> Any:
    """Merges the repeated entries of a sparse matrix, which PyG counts as one edge."""
    return graph.coalesce() if isinstance(graph, Tensor) and graph.is_sparse else graph


def check_features(check: Checks, name: str, x: Any) -> None:
    if not isinstance(x, Tensor) or x.dim() != 2:
        found = list(x.shape) if isinstance(x, Tensor) else x
        raise ValueError(check.message(name, "to be [N, in] or a pair of such", found))


@contextmanager
def naming(relation: tuple[str, str, str], x_dict: dict[str, Tensor]) -> Iterator[None]:
    """Adds the name of the relation to any input error raised inside."""
    for name in relation[0], relation[2]:
        if name not in x_dict:
            raise KeyError(f"x_dict has no {name!r}, which the relation {relation} needs")
    try:
        yield
    except (IndexError, TypeError, ValueError) as error:
        raise type(error)(f"{error}, in the relation {relation}") from None


def both_sides(check: Checks, x: Any) -> tuple[Tensor, Tensor]:
    """The features of the sources and of the destinations."""
    sides = (x, x) if isinstance(x, Tensor) else x
    for side in sides:
        check_features(check, "x", side)
    return sides


def project(x: Tensor, parts: list[Any], dtype: torch.dtype) -> list[Tensor]:
    """`project_all`, but in float32 under CPU float16 autocast. `dtype` is the parameters'."""
    # Most CPUs emulate a float16 product, and the kernel would widen it again.
    if x.is_cpu and dtype == torch.float32 and product_dtype(x, dtype) == torch.float16:
        with torch.autocast("cpu", enabled=False):
            return project_all(x.to(dtype), *parts)
    return project_all(x, *parts)


def project_sides(
    x_source: Tensor,
    of_source: list[Any],
    x_target: Tensor,
    of_target: list[Any],
    dtype: torch.dtype,
) -> list[Tensor]:
    if x_target is x_source:
        return project(x_source, of_source + of_target, dtype)
    return project(x_source, of_source, dtype) + project(x_target, of_target, dtype)


def product_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The dtype of a matrix product of `x` with weights of `dtype`, given autocast."""
    device = x.device.type
    is_cast = torch.is_autocast_enabled(device) and dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else dtype


def edge_features(check: Checks, edge_attr: Tensor, graph: Any) -> Tensor:
    """[E, edge_dim], from any shape that PyG takes."""
    edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr.flatten(1)
    if not isinstance(graph, Edges):
        check.indices("edge_index", graph := as_edge_index(graph)[0], [2, "E"])
    count = graph.num_edges if isinstance(graph, Edges) else graph.size(1)
    check.floats("edge_attr", edge_attr, [count, "edge_dim"])
    return edge_attr


def with_loop_features(
    check: Checks, edge_attr: Tensor, graph: Any, sources: int, targets: int, fill: Any
) -> Tensor:
    """Appends the edge features of the new self-loops, as PyG's `fill_value` makes them."""
    loops = min(sources, targets)
    if not isinstance(fill, str):
        fill = torch.as_tensor(
            1.0 if fill is None else fill, dtype=edge_attr.dtype, device=edge_attr.device
        )
        return torch.cat(
            [
                edge_attr,
                fill.reshape(-1, fill.shape[-1] if fill.dim() else 1).expand(
                    loops, edge_attr.size(1)
                ),
            ]
        )
    source, target = as_edge_index(graph)[0]
    if not isinstance(graph, Edges):
        target = checked_ids(check, "edge_index[1]", target, targets)
    group = target.masked_fill(source == target, targets)  # The given loops go to a spare row.
    if fill in ("add", "sum", "mean"):
        values = segment_sum(edge_attr, group, targets + 1)
        if fill == "mean":
            values = (
                values
                / segment_sum(torch.ones_like(group), group, targets + 1).clamp(min=1)[:, None]
            )
    else:
        values = scatter(edge_attr, group, 0, targets + 1, fill)
    return torch.cat([edge_attr, values[:loops]])


def edge_embeddings(linear: Any, edge_attr: Tensor, heads: int) -> dict[str, Any]:
    """An operator's arguments for `linear(edge_attr)`. The kernel fuses a plain linear layer."""
    if is_plain_linear(linear) and linear.bias is None:
        return {"edge_emb": linear.weight.T.unflatten(1, (heads, -1)), "edge_attr": edge_attr}
    return {"edge_emb": linear(edge_attr).unflatten(1, (heads, -1))}


def join_heads(
    attend: Any, v: Tensor, concat: bool, dtype: torch.dtype, *terms: Tensor | None
) -> Tensor:
    """The heads of `attend(bias=...)`, side by side or averaged, plus the `terms`.

    Under autocast it has at least `dtype`, as in PyG. The kernel adds the first term where it can.
    """
    added, bias = [term for term in terms if term is not None], None
    if concat and added and added[0].dtype == v.dtype == dtype:
        bias = added.pop(0).unflatten(-1, v.shape[1:])
    out = attend(bias=bias)
    if out.dtype != dtype:
        out = out.to(torch.promote_types(out.dtype, dtype))
    return sum(added, out.flatten(1) if concat else out.mean(1))
