"""One token through a Mamba or Mamba-2 block, fused for generation. It has no derivative."""

from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopgt import _native
from hopgt.checks import Checks, accumulation_dtype
from hopgt.ops.backend import backend_for
from hopgt.ops.registry import Operator, Tensors
from hopgt.reference import decode_step as reference
from hopgt.reference.decode_step import StepInputs


def decode_step(inputs: StepInputs, lowest: float, highest: float) -> Tensors:
    """See `hopgt.reference.decode_step`."""
    backend = backend_for("ssd_scan", inputs.x.device)
    if backend == "reference":
        return reference.decode_step(inputs, lowest, highest)
    return _operator(_Arguments(*inputs, float(lowest), float(highest), backend))


class _Arguments(NamedTuple):
    x: Tensor
    z: Tensor | None
    dt: Tensor | None
    conv_state: Tensor
    state: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    x_proj: Tensor | None
    dt_proj: Tensor | None
    dt_bias: Tensor | None
    A_log: Tensor
    D: Tensor
    lowest: float
    highest: float
    backend: str


def _check(a: _Arguments) -> None:
    """Checks every shape, since users can replace a block's parameters and caches."""
    check = Checks("decode_step")
    (batch, channels), (_, inner, states), heads = a.x.shape, a.state.shape, a.A_log.shape[0]
    width, rank = a.conv_weight.shape[-1], 0 if a.dt_proj is None else a.dt_proj.shape[-1]
    groups, rest = (1, channels - inner) if a.dt is None else divmod(channels - inner, 2 * states)
    if rest or groups < 1 or not width or inner % heads or heads % groups:
        raise ValueError(check.message("state", "to suit the block", a.state.shape))
    shapes = (
        *((batch, count) for count in (channels, inner, heads)),
        *((batch, channels, width), (batch, inner, states), (channels, width), (channels,)),
        *((rank + 2 * states, inner), (inner, rank), (heads,)),
        (inner, states) if a.dt is None else (heads,),
        (inner,) if a.D.shape[0] == inner else (heads,),
    )
    inputs: Any = a
    for name, x, shape in zip(a._fields, inputs, shapes, strict=False):
        if x is not None and x.shape != shape:
            expected = f"to have shape {list(shape)}"
            raise ValueError(check.message(name, expected, list(x.shape)))
        if x is not None:
            check.device(name, x.device)


def _step(a: _Arguments) -> Tensors:
    _check(a)
    dtype = accumulation_dtype(a.x.dtype) if a.backend == "native" else None
    inputs: Any = list(a[: len(StepInputs._fields)])
    for i, x in enumerate(inputs):
        if x is not None:
            x = x if dtype is None or x.dtype is dtype else x.to(dtype)
            inputs[i] = x if x.is_contiguous() or (i < 3 and x.stride(1) == 1) else x.contiguous()
    outputs = y, conv_state, state = _new_outputs(inputs := StepInputs(*inputs))
    if y.numel() and a.backend == "triton":
        import_module("hopgt.kernels.scans.decode_step").step(inputs, a.lowest, a.highest, *outputs)
    elif y.numel():
        threads = torch.get_num_threads()
        _native.cpu.decode_step(inputs, a.lowest, a.highest, y, conv_state, state, threads)
    pairs = zip(outputs, (a.x, a.conv_state, a.state), strict=True)
    return [x if x.dtype is like.dtype else x.to(like.dtype) for x, like in pairs]


def _new_outputs(a: Any) -> Tensors:
    y = a.x.new_empty(a.state.shape[:2])
    return y, a.conv_state.new_empty(a.conv_state.shape), a.state.new_empty(a.state.shape)


_operator = Operator(
    "decode_step",
    _Arguments,
    outputs=3,
    kernel=_step,
    fake=_new_outputs,
    flops=lambda a: 5 * a.state.numel(),
)
