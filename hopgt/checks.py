"""Argument checks. Each error names the operator, the argument, what was expected and what came."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INDEX_DTYPES = (torch.int64, torch.int32)

Shape = Sequence[int | str]
"""A number is a required size; a name stands for any size."""


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _has_shape(sizes: torch.Size, shape: Shape) -> bool:
    if len(sizes) != len(shape):
        return False
    for dim, wanted in enumerate(shape):  # A generator doubles a check's time.
        if type(wanted) is not str and sizes[dim] != wanted:
            return False
    return True


class Checks:
    """The checks of one call. All tensors must be on the device of the first."""

    def __init__(self, operator_name: str) -> None:
        self.operator_name = operator_name
        self.first: tuple[str, torch.device] | None = None

    def message(self, name: str, expected: str, actual: object) -> str:
        return f"{self.operator_name}: expected {name} {expected}, got {actual}"

    def floats(self, name: str, value: Any, shape: Shape, like: Tensor | None = None) -> None:
        """`like` fixes the dtype, though float32 and half types may mix, as under autocast."""
        self.tensor(name, value, shape, FLOAT_DTYPES)
        if like is not None and (value.dtype == torch.float64) != (like.dtype == torch.float64):
            raise TypeError(self.message(name, f"to have dtype {like.dtype}", value.dtype))

    def indices(self, name: str, value: Any, shape: Shape) -> None:
        self.tensor(name, value, shape, INDEX_DTYPES)

    def tensor(self, name: str, value: Any, shape: Shape, dtypes: Sequence[torch.dtype]) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(self.message(name, "to be a tensor", type(value).__name__))
        if value.layout != torch.strided:
            raise TypeError(self.message(name, "to be a dense tensor", value.layout))
        if value.dtype not in dtypes:
            allowed = " or ".join(str(dtype) for dtype in dtypes)
            raise TypeError(self.message(name, f"to have dtype {allowed}", value.dtype))
        if not _has_shape(value.shape, shape):
            sizes = ", ".join(str(size) for size in shape)
            raise ValueError(self.message(name, f"to have shape [{sizes}]", list(value.shape)))
        self.device(name, value.device)

    def device(self, name: str, device: torch.device) -> None:
        if self.first is None:
            self.first = name, device
        elif device != self.first[1]:
            first_name, first_device = self.first
            expected = f"to be on the device of {first_name} ({first_device})"
            raise ValueError(self.message(name, expected, device))

    def in_range(
        self,
        name: str,
        indices: Tensor,
        limit: int | None = None,
        bounds: tuple[int, int] | None = None,
    ) -> int:
        """Checks 0 <= indices < limit, and returns the smallest limit that holds them.

        `bounds` are the lowest and the highest index, if the caller has them.
        """
        if indices.numel() == 0:
            return 0
        lowest, highest = bounds or map(int, torch.aminmax(indices))
        if lowest < 0 or (limit is not None and highest >= limit):
            expected = "to be non-negative" if limit is None else f"to lie in [0, {limit})"
            raise IndexError(self.message(name, expected, lowest if lowest < 0 else highest))
        return highest + 1

    def integer(self, name: str, value: Any, lowest: int = 0, highest: int = 2**63 - 1) -> int:
        try:
            number = operator.index(value)
        except TypeError:
            raise TypeError(self.message(name, "to be an integer", repr(value))) from None
        if not lowest <= number <= highest:
            bound = f"at least {lowest}" if number < lowest else f"at most {highest}"
            raise ValueError(self.message(name, f"to be {bound}", number))
        return number

    def number(self, name: str, value: Any, lowest: float, highest: float) -> None:
        if not isinstance(value, (int, float, numbers.Real)):  # Torch 2.8 cannot compile a union.
            raise TypeError(self.message(name, "to be a number", type(value).__name__))
        if not lowest <= float(value) <= highest:
            raise ValueError(self.message(name, f"to lie in [{lowest}, {highest}]", value))
