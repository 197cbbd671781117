"""The maximum or minimum of each channel.

`State.total` counts the members that tie for it, and `State.level` is unused. A minimum is the
maximum of the negated values until the set is finished.
"""

import triton
import triton.language as tl

from hopgt.kernels.sets.common import NO_SCORE, Reduction, State


@triton.jit
def _start(member: State, live: tl.tensor, tile: tl.constexpr) -> State:
    value = tl.where(live, -member.value if tile.policy == "min" else member.value, NO_SCORE)
    return State(member.level, tl.where(live, member.total, 0).broadcast_to(value.shape), value)


@triton.jit
def _merge(a: State, b: State) -> State:
    best = tl.maximum(a.value, b.value, tl.PropagateNan.ALL)
    ties = tl.where(a.value == best, a.total, 0) + tl.where(b.value == best, b.total, 0)
    return State(a.level, ties, best)


@triton.jit
def _fold(state: State) -> State:
    has_nan = tl.max((state.value != state.value).to(tl.int32), 1, keep_dims=True) > 0
    best = tl.where(has_nan, float("nan"), tl.max(state.value, 1, keep_dims=True))
    ties = tl.sum(tl.where(state.value == best, state.total, 0), 1, keep_dims=True)
    return State(tl.max(state.level, 1, keep_dims=True), ties, best)


@triton.jit
def _finish(state: State, tile: tl.constexpr) -> tl.tensor:
    return -state.value if tile.policy == "min" else state.value


@triton.jit
def _gradients(
    member: State, whole: State, dz: tl.tensor, tile: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    of_others = tl.where(whole.value == whole.value, 0, whole.value)  # Torch passes a NaN to all.
    return member.level, tl.where(member.value == whole.value, dz / whole.total, of_others)


POLICY = Reduction(_start, _merge, _fold, _finish, _gradients)
