"""An online softmax. `State.level` is the highest score, and the sums are relative to it."""

import triton
import triton.language as tl

from hopgt.kernels.sets.common import NO_SCORE, Reduction, State, exp, softmax_shift


@triton.jit
def _start(member: State, live: tl.tensor, tile: tl.constexpr) -> State:
    return State(
        tl.where(live, member.level, NO_SCORE),
        tl.where(live, member.total, 0),
        tl.where(live, member.value, 0),
    )


@triton.jit
def _merge(a: State, b: State) -> State:
    level = tl.maximum(a.level, b.level)
    of_a, of_b = exp(a.level - softmax_shift(level)), exp(b.level - softmax_shift(level))
    return State(level, a.total * of_a + b.total * of_b, a.value * of_a + b.value * of_b)


@triton.jit
def _fold(state: State) -> State:
    level = tl.max(state.level, 1, keep_dims=True)
    share = exp(state.level - softmax_shift(level))
    total = tl.sum(state.total * share, 1, keep_dims=True)
    return State(level, total, tl.sum(state.value * share, 1, keep_dims=True))


@triton.jit
def _finish(state: State, tile: tl.constexpr) -> tl.tensor:
    return state.value / state.total


@triton.jit
def _gradients(
    member: State, whole: State, dz: tl.tensor, tile: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """In place of z, `whole` has dz · z, which saves reading it."""
    weight = exp(tl.minimum(member.level - whole.level, 0, tl.PropagateNan.ALL)) / whole.total
    surplus = tl.sum(dz * member.value, 3, keep_dims=True) - whole.value
    # Where one member has all the weight, the difference is only rounding.
    return tl.where(weight == 1, 0, weight) * surplus, weight * dz


POLICY = Reduction(_start, _merge, _fold, _finish, _gradients)
