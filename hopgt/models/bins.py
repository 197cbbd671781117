"""Numbers as piecewise-linear functions (Gorishniy et al., 2022), which can learn a threshold."""

import torch
from torch import Tensor, nn

from hopgt.checks import accumulation_dtype
from hopgt.models.graph import NodeInputs
from hopgt.models.schema import Schema
from hopgt.ops.sets.sparse_rows import SparseRows

DEGREE_STEP, DEGREE_BINS = 0.25, 48  # Of log(1 + degree), which reaches 160,000 edges.


class Bins(nn.Module):
    """A vector for each bin of each column. A value gets those below it, and a share of its own.

    Their running sums are a table, so a value reads only the two rows around it.
    """

    def __init__(self, columns: int, bins: int, width: int, gain: float, is_centred: bool) -> None:
        super().__init__()
        self.is_centred = is_centred
        self.steps, self.gain = nn.Parameter(torch.zeros(columns, bins, width)), gain

    def forward(self, entries: SparseRows) -> Tensor:
        table = nn.functional.pad(self.steps.cumsum(1), (0, 0, 1, 0)) * self.gain
        if self.is_centred:
            table = table - table[:, -1:] / 2
        return entries.times(table.flatten(0, 1), entries.values)


def interpolation(places: SparseRows, bins: int) -> SparseRows:
    """What `Bins` reads, for values that are measured in bins."""
    below = places.values.floor().clamp(0, bins - 1)
    share = (places.values - below).clamp(0, 1).float()
    row = places.columns * (bins + 1) + below.long()
    entries = (torch.stack(pair, 1).flatten() for pair in ((row, row + 1), (1 - share, share)))
    return SparseRows(2 * places.counts, *entries, width=places.width * (bins + 1))  # type: ignore[misc, arg-type]


class FeatureBins(nn.Module):
    """Each node type's columns that have over two values, in bins between their quantiles."""

    def __init__(self, schema: Schema, width: int, mute: tuple[str, ...]) -> None:
        super().__init__()
        self.columns, self.knots, self.types = {}, {}, nn.ModuleDict()
        for number, node_type in enumerate(schema.node_types):
            knots = {c: q for c, q in enumerate(node_type.encoding.quantiles) if len(q) > 2}
            if knots and node_type.name not in mute:
                sizes = [len(quantiles) - 1 for quantiles in knots.values()]
                padded = [q + [torch.inf] * (max(sizes) + 1 - len(q)) for q in knots.values()]
                self.columns[number] = [*knots]
                self.knots[number] = torch.tensor(padded, dtype=torch.float64)
                self.types[str(number)] = Bins(
                    len(knots), max(sizes), width, 2 / sum(sizes) ** 0.5, True
                )

    def encode(self, inputs: NodeInputs) -> dict[int, SparseRows]:
        """A gap counts as the median."""
        encoded = {}
        for number, columns in self.columns.items():
            numbers = inputs.by_type[number].numbers
            assert numbers is not None
            x = numbers[:, columns].T.to(accumulation_dtype(numbers.dtype)).contiguous()
            knots = self.knots[number].to(x)
            last = knots.isfinite().sum(1, keepdim=True) - 2
            below = (torch.searchsorted(knots, x, right=True) - 1).minimum(last).clamp(min=0)
            low, high = knots.gather(1, below), knots.gather(1, below + 1)
            places = below + ((x - low) / (high - low)).nan_to_num().clamp(0, 1)
            places = places.where(~x.isnan(), (last + 1) / 2)
            counts = below.new_full([x.size(1)], len(x))
            of_entry = torch.arange(len(x), device=x.device).repeat(x.size(1))
            rows = SparseRows(counts, of_entry, places.T.flatten(), len(x))
            encoded[number] = interpolation(rows, knots.size(1) - 1)
        return encoded

    def forward(self, h: Tensor, inputs: NodeInputs, encoded: dict[int, SparseRows]) -> Tensor:
        """Adds to `h`, the projection of `inputs`."""
        if not encoded:
            return h
        parts = [
            self.types[str(number)](encoded[number])
            if number in encoded
            else h.new_zeros(len(x), h.size(1))
            for number, (x, *_) in enumerate(inputs.by_type)
        ]
        added = torch.cat(parts)
        return h + (added if inputs.order is None else added.index_select(0, inputs.order))
