"""`SelectiveKNNConv`: message passing over a graph's edges and selected nearest neighbours.

The symbols are those of sections 3.2 to 3.5 of the KA-GMN paper. See docs/kagmn.md.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hopgt.checks import Checks, accumulation_dtype
from hopgt.nn.dropout import Dropout
from hopgt.nn.hop_attention import quiet_linear
from hopgt.nn.pairs import Pairs, knn_pairs
from hopgt.nn.selection import LOG_GAIN, Neighborhood, NeighborSelection, Weighting, by_type_pair
from hopgt.ops import selective_scan
from hopgt.ops.sets.segments import gather, segment_sum, shares
from hopgt.tracing import refuse_tracing

_MASK_WIDTH = 8  # Of each mask's hidden layer.
_STATES = 4
_LEAST_W = 1e-24  # A floor on w, so that a node's coefficients never sum to zero.


class SelectiveKNNConv(nn.Module):
    """h_v += S4(h_v, m_v), with m_v ∝ Σ_u W(v, u) Ã(v, u) w(t_v, t_u) h_u over the kept pairs.

    The pairs are selected and weighed once, for all layers. A message's coefficients sum to 1.

    Args:
        width: of the input and the output.
        edge_dim: the columns of `edge_attr`, if it is given.
        selection: learn which nearest neighbours to keep, or keep all.
        weighting: the form of W.
        type_weights: learn w, or leave it at 1.
        state_update: run the scan, or just add the message.
        masks: gate the scan with D, E and F.
    """

    def __init__(
        self,
        width: int,
        layers: int = 1,
        *,
        num_node_types: int = 1,
        num_relations: int = 1,
        edge_dim: int = 0,
        selection: bool = True,
        weighting: Weighting = "similarity",
        type_weights: bool = True,
        state_update: bool = True,
        masks: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check = Checks("SelectiveKNNConv")
        self.width = check.integer("width", width, lowest=1)
        self.num_node_types = types = check.integer("num_node_types", num_node_types, lowest=1)
        self.num_relations = relations = check.integer("num_relations", num_relations)
        self.edge_dim = check.integer("edge_dim", edge_dim)
        self.select = NeighborSelection(width, types, relations, selection, weighting)
        self.layers = nn.ModuleList(
            _Layer(
                types if type_weights else 1,
                _StateUpdate(width) if state_update else None,
                _Masks(width, types, relations, edge_dim) if state_update and masks else None,
                dropout,
            )
            for _ in range(check.integer("layers", layers, lowest=1))
        )

    def forward(
        self, x: Tensor, edge_index: Tensor | Pairs, batch: Tensor | None = None, **options: Any
    ) -> Tensor:
        """x [N, width] → [N, width].

        This searches `knn_pairs(x, edge_index, batch, **options)`. To search once, or on other
        features, pass that function's result as `edge_index`.
        """
        refuse_tracing("SelectiveKNNConv")
        if not isinstance(edge_index, Pairs):
            edge_index = knn_pairs(x, edge_index, batch, **options)
        elif batch is not None or options:
            raise TypeError("SelectiveKNNConv: pass batch and the other options to knn_pairs")
        return self.states(x, edge_index)[0][-1]

    def states(self, x: Tensor, pairs: Pairs) -> tuple[list[Tensor], Neighborhood]:
        """Each layer's output, and the selected graph."""
        self._check(x, pairs)
        neighborhood, states = self.select(x, pairs), [x]
        coefficient = neighborhood.weight * neighborhood.adjacency
        for layer in self.layers:
            states.append(layer(states[-1], neighborhood, coefficient))
        return states[1:], neighborhood

    def _check(self, x: Tensor, pairs: Pairs) -> None:
        check = Checks("SelectiveKNNConv")
        check.floats("x", x, [len(pairs.node_type), self.width])
        check.device("edge_index", pairs.node_type.device)
        check.in_range(
            "node_type", pairs.node_type, self.num_node_types, (0, pairs.num_node_types - 1)
        )
        if (highest := pairs.relations.width - 2) >= self.num_relations:
            expected = f"to lie in [0, {self.num_relations})"
            raise IndexError(check.message("edge_type", expected, highest))
        columns = 0 if pairs.edge_attr is None else pairs.edge_attr.size(1)
        if columns != self.edge_dim:
            expected = f"to have edge_dim = {self.edge_dim} columns"
            raise ValueError(check.message("edge_attr", expected, columns))


class _Layer(nn.Module):
    def __init__(
        self, num_types: int, update: nn.Module | None, masks: nn.Module | None, dropout: float
    ) -> None:
        super().__init__()
        # With one type, w would cancel.
        self.log_w = nn.Parameter(torch.zeros(num_types, num_types)) if num_types > 1 else None
        self.update, self.masks, self.dropout = update, masks, Dropout(dropout)

    def forward(self, h: Tensor, neighborhood: Neighborhood, coefficient: Tensor) -> Tensor:
        pairs, own = neighborhood.pairs, self.dropout(h)
        if self.log_w is not None:
            w = (LOG_GAIN * self.log_w.to(coefficient.dtype)).softmax(1).clamp(min=_LEAST_W)
            coefficient = coefficient * by_type_pair(w, pairs)
        coefficient = shares(coefficient, pairs.target, len(h))
        message = pairs.nodes.times(own.to(coefficient.dtype), coefficient).to(h.dtype)
        if self.update is None:
            return h + message
        if self.masks is None:
            return h + self.update(message, own)
        D, E, F = self.masks(own, neighborhood)
        return h.addcmul(F, self.update(message * D * E, own * E))


class _StateUpdate(nn.Module):
    """The last output of a selective scan over two steps: the message, then the node's state.

    It starts with Δ = 1, and with B and C such that the output is about the message.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.select = quiet_linear(width, 3 * _STATES)
        self.delta = quiet_linear(_STATES, width)
        self.delta_bias = nn.Parameter(torch.ones(width).expm1().log())
        rates = torch.arange(1, _STATES + 1) / _STATES
        self.A_log = nn.Parameter(rates.log().repeat(width, 1))
        self.B = nn.Parameter(torch.tensor([[1.0], [0.0]]).repeat(1, _STATES))
        self.C = nn.Parameter(rates.exp() / _STATES)

    def forward(self, message: Tensor, own: Tensor) -> Tensor:
        u = torch.stack([message, own], 1)  # [N, 2, width]
        # Unbounded, B and C would make each layer cubic in its input.
        step, B, C = self.select(u).tanh().chunk(3, 2)
        A = -self.A_log.to(accumulation_dtype(u.dtype)).exp()
        inputs = u.mT, self.delta(step).mT, A, (B + self.B).mT, (C + self.C).mT
        return selective_scan(*inputs, delta_bias=self.delta_bias, delta_softplus=True)[:, :, 1]


class _Masks(nn.Module):
    """σ(MLP([h_v; Agg(v)])) for the mean state (D), relation (E) and type (F) of v's neighbours.

    The first layer of an MLP is linear, so it is applied before the mean, which is then narrow.
    """

    def __init__(self, width: int, num_types: int, num_relations: int, edge_dim: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, 4 * _MASK_WIDTH)  # For the three masks, and for AggN.
        self.relation_emb = nn.Parameter(torch.randn(num_relations + 1, _MASK_WIDTH))
        self.type_emb = nn.Parameter(torch.randn(num_types, _MASK_WIDTH))
        self.degree = quiet_linear(1, _MASK_WIDTH)
        self.edge = nn.Linear(edge_dim, _MASK_WIDTH, bias=False) if edge_dim else None
        self.second = nn.ModuleList(nn.Linear(_MASK_WIDTH, width) for _ in "DEF")
        for layer in self.second:
            nn.init.constant_(layer.get_parameter("bias"), 2.0)  # The masks start open.

    def forward(self, h: Tensor, neighborhood: Neighborhood) -> list[Tensor]:
        pairs, mean = neighborhood.pairs, neighborhood.mean
        *own, sent = self.first(h).chunk(4, 1)
        sent = torch.cat([sent, gather(self.type_emb, pairs.node_type)], 1)
        states, types = pairs.nodes.times(sent.to(mean.dtype), mean).chunk(2, 1)
        table = self.relation_emb[: pairs.relations.width].to(mean.dtype)
        # Means hide the number of neighbours, which may be a graph's only signal.
        degree = segment_sum(neighborhood.kept.detach(), pairs.target, len(h)).log1p()
        edges = pairs.relations.times(table, mean) + self.degree(degree[:, None].to(h.dtype))
        if self.edge is not None and pairs.edge_attr is not None:
            features = segment_sum(pairs.edge_attr * mean[:, None], pairs.target, len(h))
            edges = edges + self.edge(features.to(h.dtype))
        parts = zip(self.second, own, (states, edges, types), strict=True)
        return [layer((x + around).relu().to(h.dtype)).sigmoid() for layer, x, around in parts]
