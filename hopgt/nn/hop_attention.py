"""`HopAttention`: one token for each hop around a node, as in H²Gormer (docs/h2gormer.md)."""

import torch
from torch import Tensor, nn

from hopgt.checks import Checks
from hopgt.hops import Hops
from hopgt.nn.submodules import project
from hopgt.ops import hop_attention
from hopgt.ops.sets.segments import gather


def head_width(layer: str, width: int, heads: int) -> int:
    check = Checks(layer)
    if check.integer("width", width, lowest=1) % check.integer("heads", heads, lowest=1):
        raise ValueError(check.message("width", f"to be a multiple of heads ({heads})", width))
    return width // heads


def score_vector(heads: int, channels: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(heads, channels).uniform_(-1, 1) * channels**-0.5)


def quiet_linear(inputs: int, outputs: int) -> nn.Linear:
    """A linear layer with small initial weights, since noise on a residual delays learning."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.uniform_(layer.weight, -0.1 * inputs**-0.5, 0.1 * inputs**-0.5)
    return layer


class HopAttention(nn.Module):
    """z_u^k = W_O relu(Σ_v α_uv W_V x_v), α_uv = softmax_v(a · relu(W_Q x_u + W_K x_v + e_uv)).

    The sum runs over S_k(u), for each hop k with the same weights. An empty hop gives zeros.

    Args:
        width: of the input and of the tokens.
        num_node_types: adds a learned row per pair of node types to e.
        num_relations: adds a learned row per relation to e, at hop 1.
        dropout: the share of attention weights that are dropped in training.
    """

    def __init__(
        self,
        width: int,
        heads: int = 1,
        *,
        num_node_types: int = 0,
        num_relations: int = 0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        head = heads, head_width("HopAttention", width, heads)
        check = Checks("HopAttention")
        types = check.integer("num_node_types", num_node_types)
        relations = check.integer("num_relations", num_relations)
        check.number("dropout", dropout, 0, 1)
        self.width, self.dropout = width, dropout
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.output = quiet_linear(width, width)
        self.att = score_vector(*head)
        self.type_emb = nn.Parameter(torch.randn(types, types, *head)) if types else None
        self.relation_emb = nn.Parameter(torch.randn(relations, *head)) if relations else None

    def forward(self, x: Tensor, hops: Hops) -> Tensor:
        """x [N, width] → tokens [T, K + 1, width]."""
        check = Checks("HopAttention")
        if not isinstance(hops, Hops):
            raise TypeError(check.message("hops", "to come from hop_partition", type(hops)))
        check.floats("x", x, [hops.num_nodes, self.width])
        check.device("hops", hops.device)
        z = hop_attention(
            project(self.query, gather(x, hops.targets)).unflatten(1, self.att.shape),
            project(self.key, x).unflatten(1, self.att.shape),
            project(self.value, x).unflatten(1, self.att.shape),
            self.att,
            hops,
            type_emb=self.type_emb,
            relation_emb=self.relation_emb,
            dropout=self.dropout if self.training else 0.0,
        )
        return self.output(z.flatten(2).relu())
