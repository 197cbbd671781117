"""`HopTransformer`: a transformer over each node's hop tokens, which it pools into one vector."""

from torch import Tensor, nn

from hopgt.checks import Checks
from hopgt.nn.dropout import Dropout
from hopgt.nn.hop_attention import head_width, quiet_linear
from hopgt.nn.submodules import project
from hopgt.ops.sets.token_attention import token_attention


class HopTransformer(nn.Module):
    """h = Z_0 + mean(Z_1 .. Z_K), after `layers` of Z += MSA(LN(Z)) and Z += FFN(LN(Z)).

    With no layers it is the readout alone.
    """

    def __init__(self, width: int, layers: int = 2, heads: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        head_width("HopTransformer", width, heads)
        layers = Checks("HopTransformer").integer("layers", layers)
        self.width = width
        self.layers = nn.Sequential(*(_Layer(width, heads, dropout) for _ in range(layers)))

    def forward(self, tokens: Tensor) -> Tensor:
        """[T, K + 1, width] → [T, width]."""
        check = Checks("HopTransformer")
        check.floats("tokens", tokens, ["T", "K + 1", self.width])
        if tokens.size(1) == 0:
            raise ValueError(check.message("tokens", "to include hop 0", list(tokens.shape)))
        hops = tokens.size(1) - 1
        own, others = self.layers(tokens).split_with_sizes([1, hops], 1)
        return own.squeeze(1) + others.sum(1) / max(hops, 1)


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.output = quiet_linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.ReLU(),  # In place, it would break the hooks of the layer before.
            quiet_linear(2 * width, width),
        )
        self.dropout = Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        z = tokens.flatten(0, 1)  # Flattened once here, and not again by each `Linear`.
        attended = token_attention(project(self.qkv, self.norm(z)), tokens.size(1), self.heads)
        z = z + self.dropout(project(self.output, attended))
        return (z + self.dropout(project(self.feed_forward, z))).view(tokens.shape)
