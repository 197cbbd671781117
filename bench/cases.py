"""What a benchmark file needs to list its cases, and to run a differentiable one."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch

from tests.support import assert_close

OURS = "hopgt"
WIDTHS = (1, 7, 48, 100, 256)
HALF_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
GPU_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@dataclass(frozen=True, kw_only=True)
class Case:
    """A file's subclass adds its own axes. The defaults are its base case."""

    peers: tuple[str, ...] = ()
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    threads: int | None = None  # By default, torch's.
    backward: bool = True
    headline: bool = False  # Stands out in the plot.
    slow: bool = False  # Left out of `./dev bench`.


class Entry(NamedTuple):
    subject: str
    name: str
    case: Case
    contender: str


def sweep(subject, cases):
    """Runs a test for hopgt and each peer of `cases`, a dict by name.

    The test takes the fixtures `case`, `contender` and `measure`.
    """
    entries = []
    for name, case in cases.items():
        on_gpu = case.device != "cpu"
        marks = [pytest.mark.gpu] * on_gpu + [pytest.mark.slow] * case.slow
        marks += [pytest.mark.headline] * case.headline
        for contender in [OURS, *case.peers]:
            words = (re.sub(r"\W+", "_", part, flags=re.ASCII) for part in (name, contender))
            entry = Entry(subject, name, case, contender)
            entries.append(pytest.param(entry, id="-".join(words), marks=marks))
    return pytest.mark.parametrize("entry", entries)


def compiled(function):
    """For one shape, which gives the fastest code."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def step(forward, leaves, backward=True):
    """A function that gives `forward()`, one tensor or a list, and the gradients of `leaves`."""
    upstream = None

    def outputs():
        out = forward()
        return out if isinstance(out, list) else [out]

    def like(out):
        """The same values for each contender, in its dtype and memory order."""
        values = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        return torch.empty_like(out).copy_(values.bfloat16())

    def both_ways():
        nonlocal upstream
        outs = outputs()
        upstream = upstream or [like(out) for out in outs]
        return *outs, *torch.autograd.grad(outs, leaves, upstream, materialize_grads=True)

    return both_ways if backward else torch.no_grad()(outputs)


def assert_all_close(results, expected, tolerance):
    """A gradient that cancels to nothing is held to a thousandth of the output's size."""
    floor = 1e-3 * float(expected[0].detach().norm())
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert_close(result, wanted, tolerance, f"result {number}", floor)
