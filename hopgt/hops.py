"""`Hops`, the result of a hop partition."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hopgt import sets
from hopgt.checks import Checks

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class Hops:
    """The sets S_0 .. S_K of each target. Made by `hopgt.hop_partition`; treat it as read-only."""

    targets: Tensor
    """int64 [T]"""
    counts: Tensor
    """int64 [T, K + 1]: the size of each set."""
    num_nodes: int
    node_type: Tensor | None
    """int64 [N]"""
    edge_type: Tensor | None
    """int64: the relation of each column of `edge_index(1)`."""
    _starts: Tensor
    _members: Tensor
    _bitmaps: Tensor
    # Known here, so that attention checks its tables without reading from the device.
    _num_node_types: int
    _num_relations: int

    @classmethod
    def _of(
        cls,
        stored: sets.Sets,
        targets: Tensor,
        num_nodes: int,
        node_type: Tensor | None,
        edge_type: Tensor | None,
    ) -> "Hops":
        limits = _limit(node_type), _limit(edge_type)
        return cls(targets, stored.counts, num_nodes, node_type, edge_type, *stored[1:], *limits)

    @property
    def _sets(self) -> sets.Sets:
        return sets.Sets(self.counts, self._starts, self._members, self._bitmaps)

    @property
    def _state(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._state.items() if isinstance(value, Tensor)}

    @cached_property
    def _edge_starts(self) -> Tensor:
        """Where each row starts in `edge_type`. Kept, or each mini-batch would sum all rows."""
        return sets.offsets(self.counts[:, 1])

    @property
    def num_hops(self) -> int:
        return self.counts.size(1) - 1

    @property
    def device(self) -> torch.device:
        return self.counts.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def __len__(self) -> int:
        return self.counts.size(0)

    def __repr__(self) -> str:
        sizes = f"targets={len(self)}, num_hops={self.num_hops}, num_nodes={self.num_nodes}"
        return f"Hops({sizes}, device='{self.device}')"

    def neighbors(self, i: int, k: int) -> Tensor:
        """S_k(targets[i]), ascending."""
        row = self._position("neighbors", "i", i, len(self))
        hop = self._position("neighbors", "k", k, self.num_hops + 1)
        chosen = self.counts.new_tensor([row * (self.num_hops + 1) + hop])
        return sets.unpack(self._sets, chosen, self.num_nodes)

    def edge_index(self, k: int) -> Tensor:
        """int64 [2, E]: (member, row of `targets`) for hop `k`, by row and then by member."""
        hop = self._position("edge_index", "k", k, self.num_hops + 1)
        rows = torch.arange(len(self), device=self.device)
        members = sets.unpack(self._sets, rows * (self.num_hops + 1) + hop, self.num_nodes)
        return torch.stack([members, rows.repeat_interleave(self.counts[:, hop])])

    def __getitem__(self, rows: Any) -> "Hops":
        """The targets picked by an index, a slice, a mask or a list of indices."""
        if isinstance(rows, slice):
            picked = range(len(self))[rows]
            rows = picked.start + picked.step * torch.arange(len(picked), device=self.device)
        rows = torch.as_tensor(rows, device=self.device)
        check = Checks("Hops[rows]")
        if rows.dtype == torch.bool:
            check.tensor("rows", rows, [len(self)], [torch.bool])
            rows = rows.nonzero().flatten()
        rows = torch.atleast_1d(rows) if rows.numel() else rows.long()
        check.indices("rows", rows, ["R"])
        outside = rows[(rows < -len(self)) | (rows >= len(self))]
        if len(outside):
            self._position("__getitem__", "rows", int(outside[0]), len(self))
        edge_type = self.edge_type
        if edge_type is not None and self.num_hops:
            edge_type = edge_type[sets.ranges(self._edge_starts[rows], self.counts[rows, 1])]
        counts, starts, members, bitmaps = sets.select_rows(self._sets, rows, self.num_nodes)
        return replace(
            self,
            targets=self.targets[rows],
            counts=counts,
            edge_type=edge_type,
            _starts=starts,
            _members=members,
            _bitmaps=bitmaps,
        )

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Hops":
        moved: dict[str, Any] = {
            name: tensor.to(device, non_blocking=non_blocking)
            for name, tensor in self._tensors.items()
        }
        return replace(self, **moved)

    @classmethod
    def cat(cls, parts: Sequence["Hops"]) -> "Hops":
        """The partition of the graphs' disjoint union, with nodes numbered as in a PyG batch."""
        kinds = {(p.num_hops, p.node_type is None, p.edge_type is None, p.device) for p in parts}
        if len(kinds) != 1:
            raise ValueError(
                "Hops.cat: expected one or more parts with the same num_hops and device, "
                f"and all with or all without types, got {len(kinds)} kinds"
            )
        *firsts, num_nodes = accumulate((part.num_nodes for part in parts), initial=0)
        Checks("Hops.cat").integer("the number of nodes", num_nodes, highest=sets.MAX_NODES)
        members, targets = [], []
        for part, first in zip(parts, firsts, strict=True):
            if len(part._bitmaps):
                every_set = torch.arange(part.counts.numel(), device=part.device)
                members.append(sets.unpack(part._sets, every_set, part.num_nodes).int() + first)
            else:
                members.append(part._members + first)
            targets.append(part.targets + first)

        def joined(name: str) -> Any:
            tensors = [getattr(part, name) for part in parts]
            return None if tensors[0] is None else torch.cat(tensors)

        stored = sets.pack(joined("counts"), torch.cat(members), num_nodes)
        return cls._of(
            stored, torch.cat(targets), num_nodes, joined("node_type"), joined("edge_type")
        )

    def _position(self, method: str, name: str, index: int, size: int) -> int:
        check = Checks(f"Hops.{method}")
        index = check.integer(name, index, lowest=-(2**63))
        if not -size <= index < size:
            raise IndexError(check.message(name, f"to lie in [0, {size})", index))
        return index % size

    def __getstate__(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **self._state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("format_version") != FORMAT_VERSION:
            found = state.get("format_version")
            raise ValueError(f"Hops: expected format version {FORMAT_VERSION}, got {found!r}")
        vars(self).update({field.name: state.get(field.name) for field in fields(self)})
        try:
            self._verify()
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(f"the stored Hops is damaged: {error}") from error

    def _verify(self) -> None:
        """Checks everything that a kernel relies on."""
        check = Checks("Hops")
        num_nodes = check.integer("num_nodes", self.num_nodes, highest=sets.MAX_NODES)
        check.tensor("counts", self.counts, ["T", "K + 1"], [torch.int64])
        check.integer("num_hops", self.num_hops)
        check.in_range("counts", self.counts, num_nodes + 1)
        layout = sets.Layout.of(self.counts, num_nodes)
        expected = {
            "targets": ([len(self)], num_nodes),
            "node_type": ([num_nodes], check.integer("node types", self._num_node_types)),
            "edge_type": (
                [int(self.counts[:, 1:2].sum())],
                check.integer("relations", self._num_relations),
            ),
        }
        for name, (shape, limit) in expected.items():
            if (ids := getattr(self, name)) is not None or name == "targets":
                check.tensor(name, ids, shape, [torch.int64])
                check.in_range(name, ids, limit)
        check.tensor("starts", self._starts, self.counts.shape, [torch.int64])
        check.tensor("members", self._members, [layout.num_members], [torch.int32])
        check.in_range("members", self._members, num_nodes)
        check.tensor("bitmaps", self._bitmaps, layout.bitmaps_shape, [torch.int64])
        if not all(tensor.is_contiguous() for tensor in self._tensors.values()):
            raise ValueError("a tensor is not contiguous")
        dense = sets.is_bitmap(self.counts, num_nodes)
        if not (
            torch.equal(self._starts, layout.starts)
            and torch.equal(sets.count_bits(self._bitmaps), self.counts[dense])
            and not (num_nodes % 64 and (self._bitmaps[:, -1] >> num_nodes % 64).any())
        ):
            raise ValueError("the sets do not match their counts")
        rises = torch.ones_like(self._members, dtype=torch.bool)
        rises[1:] = self._members[1:] > self._members[:-1]
        if not rises.index_fill_(0, self._starts[~dense & (self.counts > 0)], True).all():
            raise ValueError("a set repeats a member, or is out of order")


def _limit(ids: Tensor | None) -> int:
    return int(ids.max()) + 1 if ids is not None and len(ids) else 0


torch.serialization.add_safe_globals([Hops])
