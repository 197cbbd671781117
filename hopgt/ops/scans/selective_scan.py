"""`selective_scan`: Mamba's recurrence, fused with its softplus, skip connection and gate."""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native, reference
from hopgt.checks import Checks, accumulation_dtype
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Differentiable, Tensors
from hopgt.ops.scans.packing import (
    STEP_BLOCK,
    STEP_FIELDS,
    checked_offsets,
    count_sequences,
    own_offsets,
)

CHUNK = {"native": 32, "triton": 16}
"""Forward keeps a state every so many steps, and backward recomputes those in between."""

_TRITON = "hopgt.kernels.scans.selective_scan"


class ScanTensors(NamedTuple):
    """The differentiable arguments, or their gradients, in the kernels' order."""

    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    delta_bias: Tensor | None
    initial_state: Tensor | None


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
) -> Any:
    """`h_t = exp(Δ_t A) h_{t−1} + Δ_t B_t u_t` and `y_t = (C_t · h_t + D u_t) silu(z_t)`.

    `Δ_t` is `delta_t + delta_bias`, through a softplus if `delta_softplus`.

    Args:
        u, delta, z: `[b, d, L]`, with any strides.
        A: `[d, n]`, real.
        B, C: each `[d, n]`, `[b, n, L]` or `[b, groups, n, L]`.
        D, delta_bias: `[d]`.
        initial_state: `[sequences, d, n]`; zeros by default.
        cu_seqlens: `[sequences + 1]`, where the sequences start in the only row, and then `L`.
            Without it, each row is a sequence.
        reverse: whether to scan each sequence from its end.

    Returns:
        `y`, with the shape, dtype and memory order of `u`. With `return_last_state`, `y` and the
        last states, `[sequences, d, n]` in at least float32.
    """
    inputs = ScanTensors(u, delta, A, B, C, D, z, delta_bias, initial_state)
    _check(inputs, cu_seqlens)
    backend = backend_for("selective_scan", u.device)
    B, C = _with_equal_groups(B, C)
    options = bool(delta_softplus), bool(reverse), bool(return_last_state), backend
    arguments = _Arguments(
        u, delta, A, B, C, D, z, delta_bias, initial_state, own_offsets(cu_seqlens), *options
    )
    y, last_state = (_reference if backend == "reference" else _operator)(arguments)
    return (y, last_state) if return_last_state else y


def _check(inputs: ScanTensors, cu_seqlens: Tensor | None) -> None:
    checks, u, A = Checks("selective_scan"), inputs.u, inputs.A
    checks.floats("u", u, ["b", "d", "L"])
    batch, channels, length = u.shape
    checks.floats("delta", inputs.delta, u.shape, like=u)
    if isinstance(A, Tensor) and A.is_complex():
        raise TypeError(checks.message("A", "to be real (complex A is not supported)", A.dtype))
    checks.floats("A", A, [channels, "n"], like=u)
    states = A.shape[1]
    for name, value in ("B", inputs.B), ("C", inputs.C):
        forms: dict[int, Sequence[int | str]] = {
            2: (channels, states),
            3: (batch, states, length),
            4: (batch, "groups", states, length),
        }
        rank = value.dim() if isinstance(value, Tensor) else 3
        if rank not in forms:
            expected = "to have shape [d, n], [b, n, L] or [b, groups, n, L]"
            raise ValueError(checks.message(name, expected, list(value.shape)))
        checks.floats(name, value, forms[rank], like=u)
        if rank == 4 and (value.shape[1] == 0 or channels % value.shape[1]):
            expected = f"to have a number of groups that divides d = {channels}"
            raise ValueError(checks.message(name, expected, value.shape[1]))
    sequences = count_sequences(checks, cu_seqlens, batch)
    for name, optional, shape in (
        ("D", inputs.D, (channels,)),
        ("z", inputs.z, u.shape),
        ("delta_bias", inputs.delta_bias, (channels,)),
        ("initial_state", inputs.initial_state, (sequences, channels, states)),
    ):
        if optional is not None:
            checks.floats(name, optional, shape, like=u)


def _with_equal_groups(B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    if B.dim() + C.dim() > 6:  # One has groups, and the other varies with time too.
        B, C = _grouped(B), _grouped(C)
        if B.shape[1] != C.shape[1]:
            groups = math.lcm(int(B.shape[1]), int(C.shape[1]))
            B, C = (x.repeat_interleave(groups // x.shape[1], dim=1) for x in (B, C))
    return B, C


def _grouped(x: Tensor) -> Tensor:
    return x.unsqueeze(1) if x.dim() == 3 else x


def _for_triton(tensors: Sequence[Any]) -> ScanTensors:
    """Its kernels take `B` and `C` as `[d, n]` or `[b, groups, n, L]`."""
    u, delta, A, B, C, *others = tensors
    return ScanTensors(u, delta, A, _grouped(B), _grouped(C), *others)


class _Arguments(NamedTuple):
    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    delta_bias: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    softplus: bool
    reverse: bool
    keep_last: bool
    backend: str

    def inputs(self) -> tuple[Any, ...]:
        return self[: len(ScanTensors._fields)]

    def offsets(self) -> Tensor | None:
        return checked_offsets("selective_scan", self.cu_seqlens, self.u.shape[2])


def _reference(a: _Arguments) -> Tensors:
    y, last_state = reference.selective_scan(
        *(a.u, a.delta, a.A, a.B, a.C, a.D, a.z, a.delta_bias, a.softplus, True),
        initial_state=a.initial_state,
        cu_seqlens=a.offsets(),
        reverse=a.reverse,
    )
    return y, last_state if a.keep_last else last_state[:0]


def _new_outputs(a: _Arguments, training: bool) -> Tensors:
    """`y`, the last states, the checkpoints, and Triton's table of steps and copies of B and C.

    What is not wanted has no rows.
    """
    (batch, channels, length), states = a.u.shape, a.A.shape[1]
    sequences = batch if a.cu_seqlens is None else a.cu_seqlens.shape[0] - 1
    # At least two rows: `torch.export` specialises on a size of 1, which would restrict the length.
    chunks = batch * length // CHUNK[a.backend] + 2
    dtype = accumulation_dtype(a.u.dtype)
    last_state = a.u.new_empty((sequences if a.keep_last else 0, channels, states), dtype=dtype)
    checkpoints = a.u.new_empty((chunks if training else 0, states, channels), dtype=dtype)
    steps = (batch * length // STEP_BLOCK + 2) * STEP_BLOCK if a.backend == "triton" else 0
    step_table = a.u.new_empty((steps, STEP_FIELDS), dtype=torch.int64)
    groups = (
        max(x.shape[1] if x.dim() == 4 else 1 for x in (a.B, a.C)) if a.backend == "triton" else 0
    )
    padded = 1 << max(int(states) - 1, 0).bit_length() if a.backend == "triton" else 0
    coefficients = a.u.new_empty((2, groups * steps * padded), dtype=dtype)
    return torch.empty_like(a.u), last_state, checkpoints, step_table, coefficients


def _pass_through(state: Tensor | None, result: Tensor, u: Tensor, packed: bool) -> None:
    """Copies `state` to `result` if a sequence may be empty, since the kernels skip those."""
    if result.numel() and (packed or not u.numel()):
        result.zero_() if state is None else result.copy_(state)


def _forward(a: _Arguments, training: bool) -> Tensors:
    offsets = a.offsets()
    outputs = y, last_state, checkpoints, *layout = _new_outputs(a, training)
    if training and a.backend == "native":
        checkpoints[-2:] = 0  # The kernels may not reach these, and torch's checks compare them.
    _pass_through(a.initial_state, last_state, y, offsets is not None)
    if y.numel():
        wanted = y, last_state if a.keep_last else None, checkpoints if training else None
        rest = offsets, a.softplus, a.reverse, *wanted
        if a.backend == "triton":
            import_module(_TRITON).forward(_for_triton(a.inputs()), *rest, *layout)
        else:
            _native.cpu.selective_scan_forward(a.inputs(), *rest, torch.get_num_threads())
    return outputs


def _backward(a: _Arguments, upstream: Tensors, saved: Tensors, needs: Sequence[bool]) -> Tensors:
    offsets, grad_last = a.offsets(), upstream[1] if a.keep_last else None
    grad_y = a.u.new_zeros(()).expand_as(a.u) if upstream[0] is None else upstream[0]
    allocate = torch.empty_like if grad_y.numel() else torch.zeros_like
    grads = tuple(None if x is None else allocate(x) for x in a.inputs())
    if grads[-1] is not None:
        _pass_through(grad_last, grads[-1], grad_y, offsets is not None)
    if grad_y.numel():
        rest = offsets, a.softplus, a.reverse, grad_y, grad_last, saved[0].contiguous()
        if a.backend == "triton":
            layout = (x.contiguous() for x in saved[1:])
            import_module(_TRITON).backward(
                _for_triton(a.inputs()), *rest, *layout, _for_triton(grads)
            )
        else:
            _native.cpu.selective_scan_backward(a.inputs(), *rest, grads, torch.get_num_threads())
    return grads


_operator = Differentiable(
    "selective_scan",
    _Arguments,
    inputs=len(ScanTensors._fields),
    results=2,
    saved=3,
    kernel=_forward,
    fake=_new_outputs,
    reference=_reference,
    backward=_backward,
    fake_gradient=torch.empty_like,
    flops=lambda a: 6 * a.u.numel() * a.A.shape[1],
)
