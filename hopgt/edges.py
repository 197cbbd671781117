"""`Edges`, the result of `prepare_edges`."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from hopgt.tracing import is_recorded

Derived = TypeVar("Derived")


class Grouping(NamedTuple):
    """Edges sorted by one end. A group keeps their given order."""

    counts: Tensor  # int64 [groups, 1]
    starts: Tensor  # int64 [groups, 1]
    members: Tensor  # int32 [E]: the other end
    ids: Tensor | None  # [E]: the column in `edge_index`

    def edge_index(self) -> Tensor:
        """int64 [2, E]: (member, group), in the given order if the ids are known."""
        groups = torch.repeat_interleave(self.counts[:, 0], output_size=self.members.shape[0])
        pairs = torch.stack([self.members.long(), groups])
        return pairs if self.ids is None else pairs.index_copy(1, self.ids.long(), pairs)

    def padded(self, groups: int) -> "Grouping":
        padding = 0, 0, 0, groups - self.counts.shape[0]
        starts = pad(self.starts, padding, value=self.members.shape[0])
        return Grouping(pad(self.counts, padding), starts, self.members, self.ids)


@dataclass(frozen=True, eq=False, repr=False)
class Edges:
    """Checked and grouped edges. Made by `hopgt.prepare_edges`; treat it as read-only."""

    size: tuple[int, int]
    """(sources, destinations)"""
    edge_type: Tensor | None
    """int64 [E]"""
    _num_relations: int
    _is_size_stated: bool  # If not, it is the least that holds the edges.
    _by_target: Grouping
    _by_source: Grouping | None  # Triton's backward makes it where it is missing.
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @property
    def num_edges(self) -> int:
        return self._by_target.members.shape[0]

    @property
    def device(self) -> torch.device:
        return self._by_target.members.device

    @property
    def edge_index(self) -> Tensor:
        """int64 [2, E], as it was given."""
        return self._by_target.edge_index()

    def __repr__(self) -> str:
        return f"Edges(num_edges={self.num_edges}, size={self.size}, device='{self.device}')"

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Edges":
        def move(x: Any) -> Any:
            if isinstance(x, Grouping):
                return Grouping(*map(move, x))
            return None if x is None else x.to(device, non_blocking=non_blocking)

        groupings = {"_by_target": move(self._by_target), "_by_source": move(self._by_source)}
        return replace(self, edge_type=move(self.edge_type), **groupings)

    def _derive(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """`make()`, computed once. The edges never change, so it cannot go stale."""
        if is_recorded():
            return make()
        if key not in self._derived:
            with torch.inference_mode(False):  # A later step may save it for backward.
                self._derived[key] = make()
        return self._derived[key]

    def _padded(self, sources: int, targets: int) -> "Edges":
        """With further nodes, which have no edges."""
        by_source = None if self._by_source is None else self._by_source.padded(sources)
        by_target = self._by_target.padded(targets)
        return Edges(
            (sources, targets), self.edge_type, self._num_relations, True, by_target, by_source
        )
