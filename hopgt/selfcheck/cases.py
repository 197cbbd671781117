"""The cases of `hopgt check`: a small call of each operator, with fixed random inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import hopgt
from hopgt.ops.scans.decode_step import decode_step
from hopgt.reference.decode_step import StepInputs


class Draw:
    """Random inputs, with the same values whatever the device and dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32)
        return values.to(self.device, self.dtype).requires_grad_()

    def eighths(self, *shape: int) -> Tensor:
        """Multiples of 1/8. Their sums are exact, so rounding cannot flip a ReLU."""
        return (self.indices(33, *shape).to(self.dtype) / 8 - 2).requires_grad_()

    def indices(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator).to(self.device)

    def with_gradients(self, output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        # Given the upstream gradient itself, torch would import SymPy to compare its shape.
        loss = (output * self.floats(*output.shape)).sum()
        return [output, *torch.autograd.grad(loss, inputs)]


def _hop_partition(draw: Draw) -> list[Tensor]:
    edge_index = draw.indices(2000, 2, 6000)  # Some targets reach few nodes, and some most.
    targets, edge_type = draw.indices(2000, 40), draw.indices(4, 6000)
    results: list[Tensor] = []
    for keep in None, 100:
        hops = hopgt.hop_partition(
            edge_index,
            6,
            targets=targets,
            edge_type=edge_type,
            max_per_hop=keep,
            generator=draw.generator,
        )
        results += hops._tensors.values()
    return results


def _hop_attention(draw: Draw) -> list[Tensor]:
    hops = hopgt.hop_partition(
        draw.indices(150, 2, 600),
        3,
        targets=draw.indices(150, 20),
        node_type=draw.indices(2, 150),
        edge_type=draw.indices(3, 600),
    )
    q, k = draw.eighths(20, 2, 16), draw.eighths(150, 2, 16)
    v, att = draw.floats(150, 2, 16), draw.floats(2, 16)
    types, relations = draw.eighths(2, 2, 2, 16), draw.eighths(3, 2, 16)
    z = hopgt.hop_attention(q, k, v, att, hops, type_emb=types, relation_emb=relations)
    return draw.with_gradients(z, [q, k, v, att, types, relations])


def _edge_attention(draw: Draw) -> list[Tensor]:
    q, k, edges = draw.eighths(30, 2, 16), draw.eighths(30, 2, 16), draw.eighths(200, 2, 16)
    v, att, edge_index = draw.floats(30, 2, 16), draw.floats(2, 16), draw.indices(30, 2, 200)
    z = hopgt.ops.edge_attention(q, k, v, att, edge_index, edge_emb=edges, negative_slope=0.2)
    return draw.with_gradients(z, [q, k, v, att, edges])


def _both_kinds_of_sets(draw: Draw) -> tuple[hopgt.Edges, hopgt.Hops]:
    """Over 40 nodes. The hop sets have lists and bitmaps."""
    edge_index = draw.indices(40, 2, 200)
    return hopgt.prepare_edges(edge_index, 40), hopgt.hop_partition(edge_index, 2, num_nodes=40)


def _attention(draw: Draw, attend: Callable[..., Tensor], *score_shape: int) -> list[Tensor]:
    q, k, v = draw.eighths(40, *score_shape), draw.eighths(40, *score_shape), draw.floats(40, 2, 16)
    z = [attend(q, k, v, sets).flatten() for sets in _both_kinds_of_sets(draw)]
    return draw.with_gradients(torch.cat(z), [q, k, v])


def _aggregate(draw: Draw) -> list[Tensor]:
    (edges, hops), x, weight = _both_kinds_of_sets(draw), draw.eighths(40, 20), draw.eighths(200)
    z = hopgt.aggregate(x, edges, "mean", weight=weight), hopgt.aggregate(x, hops, "max")
    return draw.with_gradients(torch.cat([part.flatten() for part in z]), [x, weight])


def _knn(draw: Draw) -> list[Tensor]:
    x, y = draw.floats(2100, 40), draw.floats(20, 40)
    return [*hopgt.knn(x, y, 5, return_distance=True), hopgt.knn(x, y, 40, cosine=True)]


def _knn_graph(draw: Draw) -> list[Tensor]:
    ties, batch = draw.indices(2, 300, 3).to(draw.dtype), draw.indices(2, 300)
    return [
        hopgt.knn_graph(ties, draw.indices(9, 300), batch),
        hopgt.knn_graph(draw.floats(600, 1), 3),
    ]


def _radius(draw: Draw) -> list[Tensor]:
    return [hopgt.radius(draw.floats(200, 12), draw.floats(20, 12), 9.0, max_num_neighbors=3)]


def _radius_graph(draw: Draw) -> list[Tensor]:
    x, batch = draw.eighths(300, 2), draw.indices(2, 300)
    return [
        hopgt.radius_graph(x, 9.0, batch, max_num_neighbors=3),
        hopgt.radius_graph(x, 1.25, max_num_neighbors=100),
    ]


def _fps(draw: Draw) -> list[Tensor]:
    return [hopgt.fps(draw.eighths(700, 3), draw.indices(2, 700), 0.05, random_start=False)]


def _selective_scan(draw: Draw) -> list[Tensor]:
    x, delta, z = (draw.floats(1, 40, 100) for _ in range(3))
    log_decay, B, C = draw.floats(40, 16), draw.floats(1, 16, 100), draw.floats(1, 16, 100)
    weight, D, bias, first = (
        draw.floats(40, 4),
        draw.floats(40),
        draw.floats(40),
        draw.floats(3, 40, 16),
    )
    bounds = torch.tensor([0, 3, 80, 100], device=draw.device)
    u = hopgt.ops.causal_conv(x, weight, cu_seqlens=bounds)
    arguments = u, delta, -log_decay.exp(), B, C, D, z, bias
    y, last = hopgt.selective_scan(*arguments, True, True, initial_state=first, cu_seqlens=bounds)
    inputs = [x, weight, delta, log_decay, B, C, D, z, bias, first]
    return draw.with_gradients(torch.cat([y.flatten(), last.flatten()]), inputs)


def _ssd_scan(draw: Draw) -> list[Tensor]:
    x, dt, first = draw.floats(1, 100, 2, 24), draw.floats(1, 100, 2), draw.floats(2, 2, 24, 16)
    B, C, log_decay, D = (
        draw.floats(1, 100, 1, 16),
        draw.floats(1, 100, 1, 16),
        draw.floats(2),
        draw.floats(2),
    )
    options: dict[str, Any] = {
        "dt_softplus": True,
        "return_final_states": True,
        "initial_states": first,
    }
    bounds = torch.tensor([0, 3, 100], device=draw.device)
    y, last = hopgt.ssd_scan(x, dt, -log_decay.exp() / 16, B, C, D=D, cu_seqlens=bounds, **options)
    results = draw.with_gradients(
        torch.cat([y.flatten(), last.flatten()]), [x, dt, log_decay, B, C, D, first]
    )
    # One more token, with the fused step.
    shapes = (2, 80), (2, 48), (2, 2), (2, 80, 4), (2, 48, 16), (80, 4), (80,), (2,), (2,), (2,)
    drawn: list[Any] = [draw.floats(*shape).detach() for shape in shapes]
    return [*results, *decode_step(StepInputs._make([*drawn[:7], None, None, *drawn[7:]]), 0.1, 2)]


# An operator's entry calls it on small inputs, and returns every output and gradient.
CASES: dict[str, Callable[[Draw], list[Tensor]]] = {
    "hop_partition": _hop_partition,
    "hop_attention": _hop_attention,
    "edge_attention": _edge_attention,
    "gat_attention": lambda draw: _attention(draw, hopgt.ops.gat_attention, 2),
    "dot_attention": lambda draw: _attention(draw, hopgt.dot_attention, 2, 16),
    "aggregate": _aggregate,
    "knn": _knn,
    "knn_graph": _knn_graph,
    "radius": _radius,
    "radius_graph": _radius_graph,
    "fps": _fps,
    "selective_scan": _selective_scan,
    "ssd_scan": _ssd_scan,
}
