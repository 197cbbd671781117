"""One token of generation in Triton: the back end of hopgt/ops/scans/decode_step.py.

Every channel of the state reads B and C, so the convolution that produces them is launched first.
"""

import triton.language as tl
from torch import Tensor

from hopgt.checks import accumulation_dtype
from hopgt.kernels.launch import ceil_div, kernel, launch, power_of_2
from hopgt.kernels.scans.packed_sequences import Strided, sigmoid, strided
from hopgt.kernels.scans.selective_scan_chunks import softplus
from hopgt.reference.decode_step import StepInputs, coefficients

_CHANNELS, _STATE_CHANNELS = tl.constexpr(128), tl.constexpr(16)


def step(
    a: StepInputs, lowest: float, highest: float, y: Tensor, conv_state: Tensor, state: Tensor
) -> None:
    (batch, channels, width), (_, inner, n) = conv_state.shape, state.shape
    u = a.x.new_empty(a.x.shape, dtype=accumulation_dtype(a.x.dtype))
    tensors = strided(a.x), a.conv_state, a.conv_weight, a.conv_bias, conv_state, u
    launch(
        _convolve, (batch, ceil_div(channels, _CHANNELS.value)), y.device, *tensors, channels, width
    )
    dt, B, C = coefficients(a, u)
    views = map(strided, (u, a.z, dt, B, C))
    sizes = inner, n, min(power_of_2(n), 128), len(a.A_log), B.size(1), len(a.D), a.A_log.dim() == 1
    rest = a.dt_bias, a.A_log, a.D, a.state, state, y, lowest, highest, *sizes
    launch(_advance, (batch, ceil_div(inner, _STATE_CHANNELS.value)), y.device, *views, *rest)


@kernel
def _convolve(
    x: Strided,
    before: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    after: tl.tensor,
    u: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    real: tl.constexpr = u.dtype.element_ty
    row, channel = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS),
    )
    inside, window = channel < CHANNELS, (row * CHANNELS + channel) * WIDTH
    total = tl.full([_CHANNELS], 0, real)
    if bias is not None:
        total += tl.load(bias + channel, inside, 0).to(real)
    for tap in tl.static_range(WIDTH):
        if tap < WIDTH - 1:
            value = tl.load(before + window + tap + 1, inside, 0).to(real)
        else:
            value = tl.load(x.pointer + row * x.stride0 + channel, inside, 0).to(real)
        tl.store(after + window + tap, value, inside)
        total += value * tl.load(weight + channel * WIDTH + tap, inside, 0).to(real)
    tl.store(u + row * CHANNELS + channel, total * sigmoid(total), inside)


@kernel
def _advance(
    u: Strided,
    z: Strided,
    dt: Strided,
    B: Strided,
    C: Strided,
    dt_bias: tl.tensor,
    A_log: tl.tensor,
    D: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    y: tl.tensor,
    lowest: tl.float64,
    highest: tl.float64,
    INNER: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SKIPS: tl.constexpr,
    SHARED_DECAY: tl.constexpr,
) -> None:
    real: tl.constexpr = u.pointer.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * _STATE_CHANNELS + tl.arange(0, _STATE_CHANNELS)[:, None]
    exists, head = channel < INNER, channel // (INNER // HEADS)
    size = tl.load(dt.pointer + row * dt.stride0 + head, exists, 0).to(real)
    if dt_bias is not None:
        size += tl.load(dt_bias + head, exists, 0).to(real)
    size, low, high = softplus(size)[0], tl.full([], lowest, real), tl.full([], highest, real)
    size = tl.where(size < low, low, tl.where(size > high, high, size))
    x = tl.load(u.pointer + row * u.stride0 + channel, exists, 0)
    out = tl.load(D + channel // (INNER // SKIPS), exists, 0).to(real) * x
    for first in range(0, N, BLOCK):
        state = first + tl.arange(0, BLOCK)[None, :]
        inside, group = exists & (state < N), channel // (INNER // GROUPS)
        if SHARED_DECAY:
            rate = tl.exp(tl.load(A_log + head, exists, 0).to(real))
        else:
            rate = tl.exp(tl.load(A_log + channel * N + state, inside, 0).to(real))
        b = tl.load(B.pointer + row * B.stride0 + group * B.stride1 + state, inside, 0)
        c = tl.load(C.pointer + row * C.stride0 + group * C.stride1 + state, inside, 0)
        at = (row * INNER + channel) * N + state
        h = tl.exp(-size * rate) * tl.load(before + at, inside, 0).to(real) + size * x * b
        tl.store(after + at, h, inside)
        out += tl.sum(h * c, 1, keep_dims=True)
    if z is not None:
        gate = tl.load(z.pointer + row * z.stride0 + channel, exists, 0).to(real)
        out *= gate * sigmoid(gate)
    tl.store(y + row * INNER + channel, out, exists)
