"""Mamba's selective scan."""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native, reference
from hopgt.checks import Checks, accumulation_dtype
from hopgt.ops.backend import backend_for
from hopgt.ops.dispatch import differentiable, direct
from hopgt.ops.scans.packing import check_offsets, count_sequences, kernel_offsets

CHUNK = {"native": 32, "triton": 16}
"""Forward keeps a state every so many steps, and backward recomputes those in between."""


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
    if backend == "reference":
        check_offsets("selective_scan", cu_seqlens, u.shape[2])
        return reference.selective_scan(
            *inputs[:-1],
            delta_softplus,
            return_last_state,
            initial_state=initial_state,
            cu_seqlens=cu_seqlens,
            reverse=reverse,
        )
    B, C = _with_equal_groups(B, C)
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    y, last_state, _ = _forward(
        *(u, delta, A, B, C, D, z, delta_bias, initial_state),
        kernel_offsets(cu_seqlens),
        bool(delta_softplus),
        bool(reverse),
        bool(return_last_state),
        training,
        backend,
    )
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


def _new_outputs(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`y`, the last states and the checkpoints. What is not wanted has no rows."""
    u, _, A, *_, cu_seqlens, _, _, keep_last, training, backend = arguments
    (batch, channels, length), states = u.shape, A.shape[1]
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    chunks = (batch * length + CHUNK[backend] - 1) // CHUNK[backend]
    dtype = accumulation_dtype(u.dtype)
    last_state = u.new_empty((sequences if keep_last else 0, channels, states), dtype=dtype)
    checkpoints = u.new_empty((chunks if training else 0, states, channels), dtype=dtype)
    return torch.empty_like(u), last_state, checkpoints


def _pass_through(state: Tensor | None, result: Tensor, u: Tensor, packed: bool) -> None:
    """The kernels skip an empty sequence, which hands on its state unchanged."""
    if result.numel() and (packed or not u.numel()):
        result.zero_() if state is None else result.copy_(state)


_ARGUMENTS = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, "
    "Tensor? delta_bias, Tensor? initial_state, Tensor? cu_seqlens, bool softplus, bool reverse"
)
_INPUTS = len(ScanTensors._fields)


@torch.library.custom_op(
    "hopgt::selective_scan",
    mutates_args=(),
    schema=f"({_ARGUMENTS}, bool keep_last, bool training, str backend)"
    " -> (Tensor, Tensor, Tensor)",
)
def _forward_operator(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    u, *_, initial_state = given = arguments[:_INPUTS]
    cu_seqlens, softplus, reverse, keep_last, training, backend = arguments[_INPUTS:]
    check_offsets("selective_scan", cu_seqlens, u.shape[2])
    y, last_state, checkpoints = _new_outputs(*arguments)
    _pass_through(initial_state, last_state, y, cu_seqlens is not None)
    if y.numel():
        wanted = (y, last_state if keep_last else None, checkpoints if training else None)
        rest = (cu_seqlens, softplus, reverse, *wanted)
        if backend == "triton":
            import_module("hopgt.kernels.scans.selective_scan").forward(_for_triton(given), *rest)
        else:
            _native.cpu.selective_scan_forward(given, *rest, torch.get_num_threads())
    return y, last_state, checkpoints


@torch.library.custom_op(
    "hopgt::selective_scan_backward",
    mutates_args=(),
    schema=f"({_ARGUMENTS}, Tensor grad_y, Tensor? grad_last_state, Tensor checkpoints, "
    "str backend) -> Tensor[]",
)
def _backward_operator(*arguments: Any) -> list[Tensor]:
    """The gradients of those `ScanTensors` that are not None."""
    given = arguments[:_INPUTS]
    cu_seqlens, softplus, reverse, grad_y, grad_last, checkpoints, backend = arguments[_INPUTS:]
    allocate = torch.empty_like if grad_y.numel() else torch.zeros_like
    grads = [None if x is None else allocate(x) for x in given]
    if grads[-1] is not None:
        _pass_through(grad_last, grads[-1], grad_y, cu_seqlens is not None)
    if grad_y.numel():
        rest = (cu_seqlens, softplus, reverse, grad_y, grad_last, checkpoints)
        if backend == "triton":
            kernels = import_module("hopgt.kernels.scans.selective_scan")
            kernels.backward(_for_triton(given), *rest, _for_triton(grads))
        else:
            _native.cpu.selective_scan_backward(given, *rest, tuple(grads), torch.get_num_threads())
    return [grad for grad in grads if grad is not None]


_forward_operator.register_fake(_new_outputs)


@_backward_operator.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x in arguments[:_INPUTS] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[: _INPUTS + 1], output[2])
    ctx.options = inputs[_INPUTS + 1 :]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, grad_y: Tensor | None, grad_last_state: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    *tensors, cu_seqlens, checkpoints = ctx.saved_tensors
    softplus, reverse, keep_last, training, backend = ctx.options
    arguments = *tensors, cu_seqlens, softplus, reverse
    if not training:  # The caller could not see that gradients were wanted, as under vmap.
        with torch.no_grad():
            checkpoints = _forward(*arguments, False, True, backend)[2]
    if grad_y is None:
        grad_y = tensors[0].new_zeros(()).expand_as(tensors[0])
    upstream = grad_y, grad_last_state if keep_last else None
    grads = iter(_backward(*arguments, *upstream, checkpoints, backend))
    return *[None if x is None else next(grads) for x in tensors], *[None] * 6


_forward = differentiable(_forward_operator, _save, _differentiate)
_backward = direct(_backward_operator)
