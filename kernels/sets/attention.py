"""Hop and edge attention in Triton: the back end of hopgt/ops/sets/set_attention.py.

No step waits for the device, and no two programs write to the same place.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from hopgt.kernels.sets import (
    attention_lists,
    attention_lists_backward,
    attention_tiles,
    attention_tiles_backward,
)

if TYPE_CHECKING:
    from hopgt.ops.sets.set_attention import Problem


def forward(problem: "Problem", z: Tensor, softmax: Tensor) -> None:
    if not z.numel():
        softmax.zero_()
        return
    attention_lists.forward(problem, z, softmax)
    if len(problem.sets.bitmaps):
        attention_tiles.forward(problem, z, softmax)


def backward(problem: "Problem", z: Tensor, softmax: Tensor, dz: Tensor) -> list[Any]:
    if not z.numel() or not len(problem.sets.members):
        return [None if x is None else x.new_zeros(x.shape) for x in problem.inputs]
    # The long kernels go first, so that the host prepares the many short ones while they run.
    shares = []
    if len(problem.sets.bitmaps):
        shares = attention_tiles_backward.backward(problem, z, softmax, dz)
    grads = attention_lists_backward.backward(problem, z, softmax, dz)
    for grad, share in zip(grads, shares, strict=False):
        if share is not None:
            grad += share
    return grads
