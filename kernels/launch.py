"""Defines and launches Triton kernels."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but the value of an argument annotated `tl.int64` never causes a recompilation.

    The interpreter ignores that annotation, so widen an index before it meets such a size.
    Never annotate an argument `int`: Triton then passes it in 32 bits, whatever its value.
    """
    sizes = [name for name, kind in inspect.get_annotations(function).items() if kind is tl.int64]
    return triton.jit(function, do_not_specialize=sizes)


def launch(
    function: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any
) -> None:
    """Runs on the current stream of `device`, which need not be the current device."""
    if all(grid):
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            # Triton has announced that FMA fusion will become opt-in.
            function[grid](*arguments, enable_fp_fusion=True, **options)


def ceil_div(size: int, block: int) -> int:
    """`triton.cdiv`, without the microseconds that it costs on the host."""
    return -(-size // block)


def power_of_2(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()
