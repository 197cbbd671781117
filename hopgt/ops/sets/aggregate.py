"""The sum, mean, maximum or minimum over edges or hop sets."""

from typing import Any

from torch import Tensor

from hopgt.checks import Checks
from hopgt.ops.sets.front import reduce_sets
from hopgt.ops.sets.reduce_sets import register
from hopgt.reference.pairs import Inputs

REDUCTIONS = ("sum", "mean", "max", "min")

_operator = register("aggregate")


def aggregate(
    x: Tensor,
    sets: Any,
    reduce: str = "mean",
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """z[i] = reduce(weight · x[w]), over the members w of each set of i, channel by channel.

    An empty set gives zeros. Members that tie for an extremum share its gradient evenly.

    Args:
        x: [N, ...].
        sets: a `Hops`, or edges in any form. T is their stated number of destinations, or else N.
        reduce: "sum", "mean", "max" or "min". A mean divides by the number of members.
        weight: [E], for edges.
        bias: added to the result. It has the shape of the result, or of a row of `x`.

    Returns:
        [T, ...] for edges and [T, K + 1, ...] for hop sets, in the dtype of `x`.
    """
    check = Checks("aggregate")
    trailing = x.shape[1:] if isinstance(x, Tensor) else ()
    check.floats("x", x, ["N", *trailing])
    if not isinstance(reduce, str) or reduce not in REDUCTIONS:
        raise ValueError(check.message("reduce", f"to be one of {REDUCTIONS}", repr(reduce)))
    if bias is not None:
        leading = (
            bias.shape[: max(bias.dim() - len(trailing), 0)] if isinstance(bias, Tensor) else ()
        )
        check.floats("bias", bias, [*leading, *trailing], like=x)
        bias = _one_head(bias, len(leading))
    inputs = Inputs(None, None, _one_head(x, 1), weight=weight)
    result = reduce_sets(_operator, check, reduce, inputs, sets, bias=bias)
    return result.view(*result.shape[:-2], *trailing)


def _one_head(x: Tensor, leading: int) -> Tensor:
    return x.unsqueeze(-1).flatten(leading).unsqueeze(leading)
