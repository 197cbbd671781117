"""The sum and the mean. `State.total` counts the members, and `State.level` is unused.

A tile is [sets, steps, heads, channels].
"""

import triton
import triton.language as tl

from hopgt.kernels.sets.common import Reduction, State


@triton.jit
def _start(member: State, live: tl.tensor, tile: tl.constexpr) -> State:
    """The state of one member, or where it is not live, of none."""
    return State(member.level, tl.where(live, member.total, 0), tl.where(live, member.value, 0))


@triton.jit
def _merge(a: State, b: State) -> State:
    return State(a.level, a.total + b.total, a.value + b.value)


@triton.jit
def _fold(state: State) -> State:
    """Merges along the steps."""
    total = tl.sum(state.total, 1, keep_dims=True)
    return State(total, total, tl.sum(state.value, 1, keep_dims=True))


@triton.jit
def _finish(state: State, tile: tl.constexpr) -> tl.tensor:
    """z, for a set that has members."""
    return state.value / state.total if tile.policy == "mean" else state.value


@triton.jit
def _gradients(
    member: State, whole: State, dz: tl.tensor, tile: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """Of a member's score and of its values. `whole` is its finished set."""
    return member.level, dz / whole.total if tile.policy == "mean" else dz


POLICY = Reduction(_start, _merge, _fold, _finish, _gradients)
