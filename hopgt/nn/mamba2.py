"""The Mamba-2 block (Dao and Gu, 2024), with the interface and weights of `mamba_ssm.Mamba2`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopgt.checks import Checks, accumulation_dtype
from hopgt.nn.state_space import States, StateSpaceBlock, first_state, initial_step_bias
from hopgt.ops.scans.decode_step import decode_step
from hopgt.ops.scans.ssd_scan import ssd_scan
from hopgt.reference.decode_step import StepInputs


class Mamba2(StateSpaceBlock):
    """`z, xBC, Δ = in_proj(h)`; `out_proj(norm(ssd_scan(silu(conv1d(xBC)), Δ), z))`.

    The scan has `d_ssm` of the `expand * d_model` inner channels, and the others are a gated MLP.
    `chunk_size`, `use_mem_eff_path` and `sequence_parallel` are accepted and ignored.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: Any = None,
        sequence_parallel: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check = Checks("Mamba2")
        if process_group is not None:
            raise ValueError(check.message("process_group", "to be None", "tensor parallelism"))
        self.d_model = check.integer("d_model", d_model, 1)
        self.d_state = check.integer("d_state", d_state, 1)
        self.d_conv = check.integer("d_conv", d_conv, 1)
        self.d_inner = inner = check.integer("expand * d_model", int(expand * d_model), 1)
        self.d_ssm = check.integer("d_ssm", inner if d_ssm is None else d_ssm, 1, inner)
        self.headdim = check.integer("headdim", headdim, 1)
        self.ngroups = check.integer("ngroups", ngroups, 1)
        if self.d_ssm % (headdim * ngroups):
            expected = f"to divide the scan's {self.d_ssm} channels"
            raise ValueError(check.message("headdim * ngroups", expected, headdim * ngroups))
        if not 0 < A_init_range[0] <= A_init_range[1]:
            raise ValueError(
                check.message("A_init_range", "to be positive and ascend", A_init_range)
            )
        self.nheads = heads = self.d_ssm // headdim
        self.expand, self.dt_limit, self.layer_idx = expand, dt_limit, layer_idx
        self.D_has_hdim, self.rmsnorm, self.norm_before_gate = D_has_hdim, rmsnorm, norm_before_gate
        self.chunk_size, self.use_mem_eff_path = chunk_size, use_mem_eff_path

        place: dict[str, Any] = {"device": device, "dtype": dtype}
        coefficients = 2 * ngroups * d_state
        width = self.d_ssm + coefficients
        self.in_proj = nn.Linear(d_model, 2 * inner + coefficients + heads, bias, **place)
        self.conv1d = nn.Conv1d(
            width, width, d_conv, padding=d_conv - 1, groups=width, bias=conv_bias, **place
        )
        if conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -conv_init, conv_init)
        if rmsnorm:
            self.norm = GatedRMSNorm(self.d_ssm, ngroups, norm_before_gate, **place)
        self.out_proj = nn.Linear(inner, d_model, bias, **place)

        place["dtype"] = accumulation_dtype(self.in_proj.weight.dtype)
        self.dt_bias = nn.Parameter(
            initial_step_bias(heads, dt_min, dt_max, dt_init_floor, **place)
        )
        self.A_log = nn.Parameter(torch.empty(heads, **place).uniform_(*A_init_range).log())
        self.D = nn.Parameter(torch.ones(self.d_ssm if D_has_hdim else heads, **place))
        for parameter in self.dt_bias, self.A_log, self.D:  # Code for mamba_ssm looks for this.
            vars(parameter)["_no_weight_decay"] = True

    def forward(
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
        *,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Maps `[b, L, d_model]`, or with `seqlen` `[b · L, d_model]`, to the same shape.

        A new sequence begins wherever `seq_idx` `[b, L]` changes. The rest is as in `Mamba`.
        """
        tokens = u if seqlen is None else u.unflatten(0, (-1, seqlen))
        if seq_idx is not None and cu_seqlens is None:
            check = self._check(tokens)
            check.indices("seq_idx", seq_idx, tokens.shape[:2])
            begins = (seq_idx.diff(prepend=seq_idx[:, :1] - 1) != 0).flatten()
            cu_seqlens = F.pad(begins, [0, 1], value=True).nonzero()[:, 0]
            tokens = tokens.flatten(0, 1)[None]
            attention_mask = None if attention_mask is None else attention_mask.flatten()[None]
        states = self._cached_states(inference_params, tokens, cu_seqlens)
        return self._run(tokens, states, cu_seqlens, attention_mask).view(u.shape)

    def _state_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        width = self.d_ssm + 2 * self.ngroups * self.d_state
        return (width, self.d_conv), (self.nheads, self.headdim, self.d_state)

    def _split(self, projected: Tensor) -> Sequence[Tensor]:
        """The MLP's two inputs, the gate, the convolution's input and the step sizes."""
        mlp, width = self.d_inner - self.d_ssm, self._state_shapes()[0][0]
        return projected.split([mlp, mlp, self.d_ssm, width, self.nheads], 2)

    def _mix(self, projected: Tensor, states: States | None, **order: Any) -> tuple[Tensor, Any]:
        *mlp, z, xBC, dt = self._split(projected)
        xBC, conv_state = self._convolve(xBC, states, **order)
        state = None if states is None else first_state(states[1], xBC)
        y, state = scan_mamba2(
            self,
            xBC,
            dt,
            self.ngroups,
            self.d_state,
            state,
            states is not None,
            self.dt_limit,
            **order,
        )
        y = self.norm(y, z) if self.rmsnorm else y * F.silu(z)
        return _beside(mlp, y), (conv_state, state)

    def _decode(self, projected: Tensor, states: States) -> tuple[Tensor, Any]:
        *mlp, z, xBC, dt = self._split(projected)
        is_late = self.rmsnorm and self.norm_before_gate
        y, new_states = decode_mamba2(self, xBC, None if is_late else z, dt, states, self.dt_limit)
        return _beside(mlp, self.norm(y, z if is_late else None) if self.rmsnorm else y), new_states


def _beside(mlp: Sequence[Tensor], y: Tensor) -> Tensor:
    return torch.cat([F.silu(mlp[0]) * mlp[1], y], 2) if mlp[0].size(2) else y


# The next two functions take any block with the convolution and the parameters of `Mamba2`.


def scan_mamba2(
    block: Any,
    xBC: Tensor,
    dt: Tensor,
    groups: int,
    n: int,
    state: Tensor | None,
    keep_state: bool,
    dt_limit: Any,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """From the convolution's result to [b, L, channels], and the last state if it is kept."""
    heads, D = dt.size(2), block.D
    x, B, C = xBC.split([xBC.size(2) - 2 * groups * n, groups * n, groups * n], 2)
    result = ssd_scan(
        x.unflatten(2, (heads, -1)),
        dt,
        -block.A_log.to(accumulation_dtype(x.dtype)).exp(),
        B.unflatten(2, (groups, n)),
        C.unflatten(2, (groups, n)),
        D=D if D.size(0) == block.A_log.size(0) else D.unflatten(0, (heads, -1)),
        dt_bias=block.dt_bias,
        initial_states=state,
        cu_seqlens=cu_seqlens,
        dt_softplus=True,
        dt_limit=dt_limit,
        return_final_states=keep_state,
    )
    y, state = result if keep_state else (result, None)
    return y.flatten(2), state


def decode_mamba2(
    block: Any, xBC: Tensor, z: Tensor | None, dt: Tensor, states: States, dt_limit: Any
) -> tuple[Tensor, States]:
    conv, tokens = block.conv1d, (xBC[:, 0], None if z is None else z[:, 0], dt[:, 0])
    weights: Any = conv.weight[:, 0], conv.bias, None, None, block.dt_bias, block.A_log, block.D
    inputs = StepInputs(*tokens, states[0], states[1].flatten(1, 2), *weights)
    y, conv_state, state = decode_step(inputs, *dt_limit)
    return y[:, None], (conv_state, state.view(states[1].shape))


class GatedRMSNorm(nn.Module):
    """The RMS norm of each group of channels, with the gate `silu(z)` before or after it."""

    def __init__(self, width: int, groups: int, norm_before_gate: bool, **place: Any) -> None:
        super().__init__()
        self.group_size, self.norm_before_gate, self.eps = width // groups, norm_before_gate, 1e-5
        self.weight = nn.Parameter(torch.ones(width, **place))

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        y = x.to(accumulation_dtype(x.dtype))
        gate = None if z is None else F.silu(z.to(y.dtype))
        y = y if gate is None or self.norm_before_gate else y * gate
        y = F.rms_norm(y.unflatten(-1, (-1, self.group_size)), [self.group_size], eps=self.eps)
        y = y.flatten(-2) * self.weight
        return (y * gate if gate is not None and self.norm_before_gate else y).to(x.dtype)
