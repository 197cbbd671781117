"""KA-GMN's attention over distant nodes, and its gate (section 3.6)."""

import torch
from torch import Tensor, nn

from hopgt import sets
from hopgt.hops import Hops
from hopgt.nn.hop_attention import score_vector
from hopgt.nn.selection import PAIR_WIDTH
from hopgt.ops import hop_attention, hop_partition

FIRST_HOP = 2


def distant_sets(
    edge_index: Tensor, num_nodes: int, batch: Tensor | None, num_hops: int, max_per_hop: int
) -> Hops:
    """Each node's sampled hop sets. Column 0 is `FIRST_HOP`, so that nearer ones cost nothing."""

    def search(edges: Tensor, count: int) -> Hops:
        seed = torch.Generator().manual_seed(0)
        return hop_partition(
            edges, num_hops, num_nodes=count, max_per_hop=max_per_hop, generator=seed
        )

    hops = search(edge_index, num_nodes)
    order = place = nodes = hops.targets
    if batch is not None and (hops.counts[:, FIRST_HOP:] == max_per_hop).any():
        # A sample depends on the node numbers, so each graph draws its own as it would alone.
        _, graph, sizes = batch.unique(return_inverse=True, return_counts=True)
        order = graph.argsort(stable=True)
        place, of_edge = order.argsort(), graph[edge_index[1]]
        local = (place - sets.offsets(sizes)[graph])[edge_index[:, of_edge.argsort()]]
        edges = local.split(of_edge.bincount(minlength=len(sizes)).tolist(), 1)
        hops = Hops.cat([search(*part) for part in zip(edges, sizes.tolist(), strict=True)])
    wanted = place[:, None] * (num_hops + 1) + torch.arange(FIRST_HOP, num_hops + 1).to(place)
    members = order[sets.unpack(hops._sets, wanted.flatten(), num_nodes)]
    stored = sets.pack(hops.counts.flatten()[wanted], members, num_nodes)
    return Hops._of(stored, nodes, num_nodes, None, None)


class LongRange(nn.Module):
    """z ⊙ h + (1 − z) ⊙ h_long, with h_long = Σ_k φ(k) Σ_u β_u h_u over the nodes u at hop k."""

    def __init__(self, width: int, num_hops: int, gate: bool) -> None:
        super().__init__()
        columns = num_hops - FIRST_HOP + 1
        self.first = nn.Linear(width, 2 * PAIR_WIDTH)
        self.att = score_vector(1, PAIR_WIDTH)
        self.phi = _HopWeights(width, columns) if columns > 1 else None
        self.gate = nn.Linear(2 * width, width) if gate else None
        if self.gate is not None:
            nn.init.constant_(self.gate.bias, 2.0)  # It starts mostly local.

    def forward(self, h: Tensor, hops: Hops) -> Tensor:
        q, k = self.first(h)[:, None].chunk(2, 2)
        tokens = hop_attention(q, k, h[:, None], self.att, hops).squeeze(2)
        if self.phi is not None:
            tokens = tokens * self.phi(h).to(h.dtype)[:, :, None]
        distant = tokens.sum(1)
        if self.gate is None:
            return (h + distant) / 2
        return distant.lerp(h, self.gate(torch.cat([h, distant], 1)).sigmoid().to(h.dtype))


class _HopWeights(nn.Module):
    """φ: a softmax of −λ k + MLP(h_v)_k over the hops. An empty hop keeps its share."""

    def __init__(self, width: int, columns: int) -> None:
        super().__init__()
        self.decay = nn.Parameter(torch.ones(()))
        self.mlp = nn.Sequential(
            nn.Linear(width, PAIR_WIDTH), nn.ReLU(), nn.Linear(PAIR_WIDTH, columns)
        )

    def forward(self, h: Tensor) -> Tensor:
        score = self.mlp(h)
        score = score - self.decay * torch.arange(score.size(1), device=h.device)
        return score.T.softmax(0).T  # Torch's softmax is slow along a short last axis.
