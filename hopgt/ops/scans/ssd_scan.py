"""Mamba-2's scan, the state-space duality of Dao and Gu (2024)."""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import Checks, accumulation_dtype
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Differentiable, Tensors
from hopgt.ops.scans.packing import checked_offsets, count_sequences, own_offsets
from hopgt.reference.ssd_scan import SsdTensors, gated, recurrence, step_sizes

CHUNK = 64
"""Steps in a chunk, which takes a few matrix products. Forward saves the state between chunks."""

_TRITON = "hopgt.kernels.scans.ssd_scan"


def ssd_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int | None = None,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
) -> Any:
    """`h_t = exp(Δ_t A) h_{t−1} + Δ_t x_t B_tᵀ` and `y_t = (h_t C_t + D x_t) silu(z_t)`, by head.

    `Δ_t` is `dt_t + dt_bias`, through a softplus if `dt_softplus`, and clamped to `dt_limit`.

    Args:
        x, z: `[b, L, heads, p]`.
        dt: `[b, L, heads]`.
        A, dt_bias: `[heads]`.
        B, C: `[b, L, groups, n]`.
        chunk_size: ignored.
        D: `[heads]` or `[heads, p]`.
        initial_states: `[sequences, heads, p, n]`; zeros by default.
        seq_idx: `[b, L]`. The state restarts from zero where it changes, but a row still counts as
            one sequence. It is ignored if `cu_seqlens` is given.
        cu_seqlens: as in `selective_scan`.

    Returns:
        `y`, with the shape and dtype of `x`. With `return_final_states`, `y` and the last states,
        in at least float32.
    """
    check = Checks("ssd_scan")
    check.floats("x", x, ["b", "L", "heads", "p"])
    batch, length, heads, width = x.shape
    check.floats("dt", dt, [batch, length, heads], like=x)
    check.floats("A", A, [heads], like=x)
    check.floats("B", B, [batch, length, "groups", "n"], like=x)
    check.floats("C", C, B.shape, like=x)
    if B.shape[2] == 0 or heads % B.shape[2]:
        expected = f"to have a number of groups that divides the {heads} heads"
        raise ValueError(check.message("B", expected, B.shape[2]))
    sequences = count_sequences(check, cu_seqlens, batch)
    for name, optional, shape in (
        ("D", D, [heads, width] if isinstance(D, Tensor) and D.dim() == 2 else [heads]),
        ("z", z, x.shape),
        ("dt_bias", dt_bias, [heads]),
        ("initial_states", initial_states, [sequences, heads, width, B.shape[3]]),
    ):
        if optional is not None:
            check.floats(name, optional, shape, like=x)
    if seq_idx is not None:
        check.indices("seq_idx", seq_idx, [batch, length])
    if chunk_size is not None:
        check.integer("chunk_size", chunk_size, lowest=1)
    if not isinstance(dt_limit, (tuple, list)) or len(dt_limit) != 2:
        raise TypeError(check.message("dt_limit", "to be (lowest, highest)", repr(dt_limit)))
    check.number("dt_limit[0]", dt_limit[0], -math.inf, math.inf)
    check.number("dt_limit[1]", dt_limit[1], dt_limit[0], math.inf)

    backend = backend_for("ssd_scan", x.device)
    rest = own_offsets(cu_seqlens), bool(return_final_states), backend
    scan = _reference if backend == "reference" else _operator
    steps = step_sizes(
        dt, A, dt_bias, dt_softplus, dt_limit, seq_idx if cu_seqlens is None else None
    )
    inputs = SsdTensors(x, *steps, B, C, D, initial_states)
    y, final = gated(lambda inputs: scan(_Arguments(*inputs, *rest)), inputs, z)
    return (y, final) if return_final_states else y


class _Arguments(NamedTuple):
    x: Tensor
    size: Tensor
    log_decay: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    initial: Tensor | None
    cu_seqlens: Tensor | None
    keep_final: bool
    backend: str

    def inputs(self) -> SsdTensors:
        return SsdTensors(self.x, self.size, self.log_decay, self.B, self.C, self.D, self.initial)

    def offsets(self) -> Tensor | None:
        return checked_offsets("ssd_scan", self.cu_seqlens, self.x.shape[1])

    def sequences(self) -> int:
        return self.x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    def readable(self, x: Tensor | None) -> Any:
        """With its last dimension contiguous, and for C++ in at least float32."""
        if x is not None and self.backend == "native":
            x = x.to(accumulation_dtype(x.dtype))
        return x if x is None or x.stride(-1) == 1 else x.contiguous()

    def blocks(self) -> int:
        """Into how many parts a group's heads are cut. Each has its own gradient of B and C."""
        (heads, groups), threads = (self.x.shape[2], self.B.shape[2]), torch.get_num_threads()
        if self.backend == "triton":
            return heads // groups
        tasks = self.sequences() * groups
        if tasks >= 4 * threads or (tasks % threads == 0 and self.cu_seqlens is None):
            return 1
        return min(heads // groups, threads)


def _reference(a: _Arguments) -> Tensors:
    y, final = recurrence(a.inputs(), a.offsets())
    return y, final if a.keep_final else final[:0]


def _new_outputs(a: _Arguments, training: bool) -> Tensors:
    """`y`, the final states and the checkpoints. What is not wanted has no rows."""
    (batch, length, heads, width), states = a.x.shape, a.B.shape[3]
    final = a.size.new_empty((a.sequences() if a.keep_final else 0, heads, width, states))
    # At least two rows: `torch.export` specialises on a size of 1, which would restrict the length.
    chunks = batch * length // CHUNK + 2 if training else 0
    return a.x.new_empty(a.x.shape), final, a.size.new_empty((chunks, heads, states, width))


def _forward(a: _Arguments, training: bool) -> Tensors:
    (y, final, checkpoints), offsets = _new_outputs(a, training), a.offsets()
    inputs = SsdTensors(*map(a.readable, a.inputs()))
    wanted = final if a.keep_final else None, checkpoints if training else None
    if torch.are_deterministic_algorithms_enabled():
        checkpoints.zero_()  # No kernel reads the rows that it skips, but torch's checks may.
    if a.backend == "triton":
        import_module(_TRITON).forward(inputs, offsets, y, *wanted)
    elif y.shape[2:].numel():
        wide = y if y.dtype == inputs.x.dtype else inputs.x.new_empty(y.shape)
        _native.cpu.ssd_scan_forward(
            inputs, offsets, a.blocks(), wide, *wanted, torch.get_num_threads()
        )
        y = wide.to(y.dtype)
    return y, final, checkpoints


def _backward(a: _Arguments, upstream: Tensors, saved: Tensors, needs: Sequence[bool]) -> Tensors:
    if not a.x.shape[2:].numel():
        return [None if x is None else x.new_zeros(x.shape) for x in a.inputs()]
    inputs, blocks, new = SsdTensors(*map(a.readable, a.inputs())), a.blocks(), a.size.new_empty
    dy = a.readable(a.x.new_zeros(a.x.shape) if upstream[0] is None else upstream[0])
    given = dy, a.readable(upstream[1]) if a.keep_final else None, saved[0].contiguous()
    batch, length, groups, states = a.B.shape
    grads = SsdTensors(
        inputs.x.new_empty(a.x.shape),
        new(a.size.shape),
        new(a.size.shape),
        new((batch, length, groups * blocks, states)),
        new((batch, length, groups * blocks, states)),
        None if a.D is None else new(a.size.shape),
        None if a.initial is None else new(a.initial.shape),
    )
    if a.backend == "triton":
        import_module(_TRITON).backward(inputs, a.offsets(), *given, grads)
    else:
        threads = torch.get_num_threads()
        _native.cpu.ssd_scan_backward(inputs, a.offsets(), blocks, *given, grads, threads)
    dB, dC = (
        x.unflatten(2, (groups, blocks)).sum(3) if blocks > 1 else x for x in (grads.B, grads.C)
    )
    grads = grads._replace(B=dB, C=dC, D=None if grads.D is None else grads.D.sum((0, 1)))
    pairs = zip(grads, a.inputs(), strict=True)
    return [None if x is None or grad is None else grad.to(x.dtype) for grad, x in pairs]


_operator = Differentiable(
    "ssd_scan",
    _Arguments,
    inputs=len(SsdTensors._fields),
    results=2,
    saved=1,
    kernel=_forward,
    fake=_new_outputs,
    reference=_reference,
    backward=_backward,
    flops=lambda a: a.x.numel() * (4 * a.B.shape[3] + CHUNK),
)
