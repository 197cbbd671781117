"""The Mamba block (Gu and Dao, 2023), with the interface and the weights of `mamba_ssm.Mamba`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from hopgt.checks import Checks, accumulation_dtype
from hopgt.nn.state_space import States, StateSpaceBlock, first_state, initial_step_bias
from hopgt.nn.submodules import is_plain_linear, project
from hopgt.ops.linear import linear
from hopgt.ops.scans.decode_step import decode_step
from hopgt.ops.scans.selective_scan import selective_scan
from hopgt.reference.decode_step import StepInputs


class Mamba(StateSpaceBlock):
    """`x, z = in_proj(h)`; `x = silu(conv1d(x))`; `out_proj(selective_scan(x, Δ, A, B, C, D, z))`.

    `x_proj` and `dt_proj` make `Δ`, `B` and `C` from `x`. The inner width is `expand * d_model`.
    `Δ` starts log-uniform in `[dt_min, dt_max]`. `use_fast_path` is accepted and ignored.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks = Checks("Mamba")
        if dt_init not in ("random", "constant"):
            raise ValueError(checks.message("dt_init", "to be 'random' or 'constant'", dt_init))
        self.d_model = checks.integer("d_model", d_model, 1)
        self.d_state = checks.integer("d_state", d_state, 1)
        self.d_conv = checks.integer("d_conv", d_conv, 1)
        self.d_inner = inner = checks.integer("expand * d_model", int(expand * d_model), 1)
        rank = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        self.dt_rank = checks.integer("dt_rank", rank, 1)
        self.expand, self.use_fast_path, self.layer_idx = expand, use_fast_path, layer_idx

        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * inner, bias, **place)
        self.conv1d = nn.Conv1d(
            inner, inner, d_conv, padding=d_conv - 1, groups=inner, bias=conv_bias, **place
        )
        self.x_proj = nn.Linear(inner, self.dt_rank + 2 * d_state, bias=False, **place)
        self.dt_proj = nn.Linear(self.dt_rank, inner, **place)
        self.out_proj = nn.Linear(inner, d_model, bias, **place)

        place["dtype"] = accumulation_dtype(self.in_proj.weight.dtype)
        self.A_log = nn.Parameter(torch.arange(1, d_state + 1, **place).log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner, **place))
        bound = dt_scale / math.sqrt(self.dt_rank)
        step_bias = initial_step_bias(inner, dt_min, dt_max, dt_init_floor, **place)
        with torch.no_grad():
            self.dt_proj.weight.uniform_(-bound if dt_init == "random" else bound, bound)
            self.dt_proj.bias.copy_(step_bias)

        # Training code written for mamba_ssm looks for these marks.
        vars(self.dt_proj.bias)["_no_reinit"] = True
        vars(self.A_log)["_no_weight_decay"] = vars(self.D)["_no_weight_decay"] = True

    def forward(
        self,
        hidden_states: Tensor,
        inference_params: Any = None,
        *,
        cu_seqlens: Tensor | None = None,
        reverse: bool = False,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Maps `[b, L, d_model]` to the same shape.

        `cu_seqlens` and `reverse` are those of `selective_scan`, and apply to the convolution too.
        Tokens where `attention_mask` `[b, L]` is 0 are skipped, and give zeros.
        `inference_params` has a `key_value_memory_dict`, where the block keeps its cache under
        `layer_idx`, and a `seqlen_offset`: 0 starts new sequences, and more continues them.
        """
        if inference_params is not None and reverse:
            raise ValueError("Mamba: inference_params does not go with reverse")
        states = self._cached_states(inference_params, hidden_states, cu_seqlens)
        return self._run(hidden_states, states, cu_seqlens, attention_mask, reverse=reverse)

    def _state_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (self.d_inner, self.d_conv), (self.d_inner, self.d_state)

    def _mix(self, projected: Tensor, states: States | None, **order: Any) -> tuple[Tensor, Any]:
        x, z = projected.chunk(2, dim=2)
        x, conv_state = self._convolve(x, states, **order)
        step, B, C = project(self.x_proj, x).split([self.dt_rank, self.d_state, self.d_state], 2)
        state = None if states is None else first_state(states[1], x)
        y, state = scan_mamba(self, x, z, step, B, C, state, states is not None, **order)
        return y, (conv_state, state)

    def _decode(self, projected: Tensor, states: States) -> tuple[Tensor, Any] | None:
        return decode_mamba(self, projected, states)


# The next two functions take any block with the submodules and parameters of `Mamba`.


def scan_mamba(
    block: Any,
    x: Tensor,
    z: Tensor,
    step: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor | None,
    keep_state: bool,
    **order: Any,
) -> tuple[Tensor, Any]:
    """Applies `dt_proj` to `step` and scans. Returns [b, L, channels] and any last state."""
    if is_plain_linear(block.dt_proj):  # The scan adds the bias, in at least float32.
        delta, bias = linear(step, block.dt_proj.weight), block.dt_proj.bias
    else:
        delta, bias = block.dt_proj(step), None
    A = -block.A_log.to(accumulation_dtype(x.dtype)).exp()
    # The scan takes any strides, so these transposes copy nothing.
    inputs = x.mT, delta.mT, A, B.mT, C.mT, block.D, z.mT, bias, True
    result = selective_scan(*inputs, keep_state, initial_state=state, **order)
    y, state = result if keep_state else (result, None)
    return y.mT, state


def decode_mamba(block: Any, projected: Tensor, states: States) -> tuple[Tensor, Any] | None:
    """One token in one fused call, or None if a submodule cannot be fused."""
    conv, x_proj, dt_proj = block.conv1d, block.x_proj, block.dt_proj
    if not (is_plain_linear(x_proj) and is_plain_linear(dt_proj)) or x_proj.bias is not None:
        return None
    x, z = projected[:, 0].chunk(2, 1)
    weights = conv.weight[:, 0], conv.bias, x_proj.weight, dt_proj.weight, dt_proj.bias
    y, *new_states = decode_step(
        StepInputs(x, z, None, *states, *weights, block.A_log, block.D), 0, math.inf
    )
    return y[:, None], new_states
