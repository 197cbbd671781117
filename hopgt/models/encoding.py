"""What is fitted once of a table's columns, beside their scaling, and reused on later tables."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from hopgt.models.parts import NodeSet
from hopgt.ops.sets.sparse_rows import SparseRows

BINS = 32
WIDEST_TABLE = 256  # More columns are a vector, such as a bag of words, and get no bins.
_SAMPLED_ROWS = 2**16
_FEW_CATEGORIES = 64  # Past these, one that occurs once could only be memorised.


def positions(names: list[str], among: list[str]) -> Tensor:
    """int64: each name's index in `among`, or -1."""
    index = {name: number for number, name in enumerate(among)}
    return torch.tensor([index.get(name, -1) for name in names], dtype=torch.int64)


@dataclass(frozen=True)
class Encoding:
    kinds: dict[str, str] = field(default_factory=dict)  # Of the columns that are no plain numbers.
    categories: dict[str, list[str]] = field(default_factory=dict)
    gaps: list[int] = field(default_factory=list)  # The numeric columns that had any.
    quantiles: list[list[float]] = field(default_factory=list)  # Of each, distinct, ends included.

    @classmethod
    def fit(cls, table: NodeSet, most_categories: int | None = None) -> "Encoding":
        categories = {}
        for place, (name, words) in enumerate((table.categories or {}).items()):
            assert table.codes is not None
            counts = (table.codes[:, place].cpu() + 1).bincount(minlength=len(words) + 1)[1:]
            order = counts.argsort(descending=True, stable=True)[:most_categories]
            least = 2 if len(words) > _FEW_CATEGORIES else 1
            categories[name] = [words[code] for code in order[counts[order] >= least].tolist()]
        gaps, quantiles = [], []
        if table.x is not None and table.kinds is not None:
            gaps = table.x.isnan().any(0).nonzero()[:, 0].tolist()
        if table.x is not None and table.x.size(1) <= WIDEST_TABLE:
            quantiles = [_quantiles(column) for column in table.x.detach().T]
        return cls(dict(table.kinds or {}), categories, gaps, quantiles)

    @property
    def num_flags(self) -> int:
        return len(self.gaps) + sum(map(len, self.categories.values()))

    def flags(self, name: str, table: NodeSet, x: Tensor) -> SparseRows | None:
        """A column for each of `gaps` and each known category. `x` is in the fitted order."""
        if not self.num_flags:
            return None
        first, given = len(self.gaps), [*(table.categories or {})]
        columns = [torch.arange(first, device=x.device).where(x[:, self.gaps].isnan(), -1).cpu()]
        for column, known in self.categories.items() if len(x) else ():
            if table.codes is None or table.categories is None or column not in given:
                raise ValueError(
                    f"{name} lacks the categories of {column!r}, which the model needs"
                )
            number = positions(table.categories[column], known)
            number = torch.cat([(number + first).where(number >= 0, -1), number.new_tensor([-1])])
            columns.append(number[table.codes[:, given.index(column), None].cpu()])
            first += len(known)
        flags = torch.cat(columns, 1)
        entries = flags[flags >= 0]
        # About the size of one scaled feature.
        values = torch.full(entries.shape, 2 / (x.size(1) + len(self.categories)) ** 0.5)
        return SparseRows((flags >= 0).sum(1), entries, values.float(), self.num_flags)

    def lost_columns(self, table: NodeSet, x: Tensor, names: list[str] | None) -> list[str]:
        """Those that have only gaps, or only new categories. `x` and `names` are as fitted."""
        is_empty = x.isnan().all(0).tolist()
        numbers = zip(names or (), self.quantiles, is_empty, strict=False)
        lost = [name for name, knots, empty in numbers if knots and empty]
        for name, known in self.categories.items():
            if known and set(known).isdisjoint((table.categories or {}).get(name, ())):
                lost.append(name)
        return lost

    def moved_columns(self, x: Tensor) -> list[int]:
        """Those with over 1 % of their values further from the fitted range than it is wide."""
        moved = []
        for number, (knots, column) in enumerate(zip(self.quantiles, x.T, strict=False)):
            if len(knots) > 1 and len(column):
                distance = (column.double() - (knots[0] + knots[-1]) / 2).abs()
                if (distance > 1.5 * (knots[-1] - knots[0])).float().mean() > 0.01:
                    moved.append(number)
        return moved


def _quantiles(column: Tensor) -> list[float]:
    column = column[~column.isnan()].cpu().double()
    if not len(column):
        return []
    sample = column[:: -(-len(column) // _SAMPLED_ROWS)].sort().values
    inner = sample.unique_consecutive()
    if len(inner) > 2 * BINS:  # Fewer values, such as years, get a bin each.
        inner = sample[torch.arange(1, BINS) * len(sample) // BINS]
    return torch.cat([inner, torch.stack(column.aminmax())]).unique().tolist()
