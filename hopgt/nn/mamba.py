"""The Mamba block (Gu and Dao, 2023), with the interface and the weights of `mamba_ssm.Mamba`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from hopgt.checks import Checks, accumulation_dtype
from hopgt.nn.submodules import is_plain, is_plain_linear, project
from hopgt.ops.scans.causal_conv import causal_conv
from hopgt.ops.scans.packing import checked_offsets, count_sequences
from hopgt.ops.scans.selective_scan import selective_scan


class Mamba(nn.Module):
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
        step = torch.empty(inner, **place).uniform_(math.log(dt_min), math.log(dt_max)).exp()
        step = step.clamp(min=dt_init_floor)
        with torch.no_grad():
            self.dt_proj.weight.uniform_(-bound if dt_init == "random" else bound, bound)
            self.dt_proj.bias.copy_(step + step.neg().expm1().neg().log())  # Softplus undoes this.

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
    ) -> Tensor:
        """Maps `[b, L, d_model]` to the same shape.

        `cu_seqlens` and `reverse` are those of `selective_scan`, and bind the convolution too.
        `inference_params` has a `key_value_memory_dict`, where the block keeps its cache under
        `layer_idx`, and a `seqlen_offset`: 0 starts new sequences, and more continues them.
        """
        if inference_params is None:
            x, z = self._project(hidden_states)
            order: dict[str, Any] = {"cu_seqlens": cu_seqlens, "reverse": reverse}
            y = self._scan(self._convolve(x, **order), z, **order)
            return project(self.out_proj, y.mT)

        if cu_seqlens is not None or reverse:
            raise ValueError("Mamba: inference_params goes with neither cu_seqlens nor reverse")
        if self.layer_idx is None:
            raise ValueError("Mamba: inference_params needs a layer_idx, got None")
        _refuse_recomputation()
        caches = inference_params.key_value_memory_dict
        if self.layer_idx not in caches:
            caches[self.layer_idx] = self.allocate_inference_cache(len(hidden_states), 0)
        if inference_params.seqlen_offset == 0:
            for state in caches[self.layer_idx]:
                state.zero_()
        return self.step(hidden_states, *caches[self.layer_idx])[0]

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Continues by the tokens `[b, L, d_model]`, usually one. Returns output and states.

        The states come from `allocate_inference_cache`. They are updated in place, and carry no
        gradient from one call to the next.
        """
        _refuse_recomputation()
        x, z = self._project(hidden_states)
        checks = Checks("Mamba")
        checks.device("hidden_states", x.device)
        checks.floats("conv_state", conv_state, [len(x), self.d_inner, self.d_conv])
        checks.floats("ssm_state", ssm_state, [len(x), self.d_inner, self.d_state])
        window = torch.cat([conv_state.mT.to(x.dtype), x.mT], dim=1).mT
        x = self._convolve(window)[..., self.d_conv :]
        # Backward would read the state, which is about to be overwritten.
        state = ssm_state.to(accumulation_dtype(x.dtype), copy=torch.is_grad_enabled())
        y, state = self._scan(x, z, initial_state=state, return_last_state=True)
        conv_state.copy_(window[..., -self.d_conv :].detach())
        ssm_state.copy_(state.detach())
        return project(self.out_proj, y.mT), conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Zero states for `step`: `[b, d_inner, d_conv]` and `[b, d_inner, d_state]`.

        By default the second is at least float32. Neither depends on `max_seqlen`.
        """
        own, new_zeros = self.conv1d.weight.dtype, self.D.new_zeros
        conv_state = new_zeros(batch_size, self.d_inner, self.d_conv, dtype=dtype or own)
        dtype = dtype or accumulation_dtype(own)
        return conv_state, new_zeros(batch_size, self.d_inner, self.d_state, dtype=dtype)

    # The tensors below are [b, d_inner, L] with channels adjacent, so nothing is ever transposed.

    def _project(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        Checks("Mamba").floats("hidden_states", hidden_states, ["b", "L", self.d_model])
        x, z = project(self.in_proj, hidden_states).chunk(2, dim=2)
        return x.mT, z.mT

    def _convolve(self, x: Tensor, **order: Any) -> Tensor:
        if is_plain(self.conv1d, nn.Conv1d):
            return causal_conv(x, self.conv1d.weight.squeeze(1), self.conv1d.bias, **order)
        return F.silu(_call_convolution(self.conv1d, self.d_conv, x, **order))

    def _scan(self, x: Tensor, z: Tensor, **options: Any) -> Any:
        step, B, C = project(self.x_proj, x.mT).split(
            [self.dt_rank, self.d_state, self.d_state], dim=2
        )
        if is_plain_linear(self.dt_proj):  # The scan adds the bias, in at least float32.
            delta, bias = F.linear(step, self.dt_proj.weight), self.dt_proj.bias
        else:
            delta, bias = self.dt_proj(step), None
        A = -self.A_log.to(accumulation_dtype(x.dtype)).exp()
        return selective_scan(
            x, delta.mT, A, B.mT, C.mT, self.D, z, bias, delta_softplus=True, **options
        )


def _call_convolution(
    conv: nn.Module, width: int, x: Tensor, cu_seqlens: Tensor | None = None, reverse: bool = False
) -> Tensor:
    """Calls a convolution that pads by `width − 1`, on each sequence of `x` [b, d, L]."""
    length, places = x.shape[2], None
    if cu_seqlens is not None:  # Zeros between the sequences keep them apart.
        gaps = count_sequences(Checks("Mamba"), cu_seqlens, x.shape[0]) * (width - 1)
        checked_offsets("Mamba", cu_seqlens, length)
        time = torch.arange(length, device=x.device)
        sequence = torch.searchsorted(cu_seqlens.contiguous(), time, right=True) - 1
        places = time + sequence * (width - 1)
        x = x.new_zeros(*x.shape[:2], length + gaps).index_copy(2, places, x)
    y = conv(x.flip(2) if reverse else x)[..., : x.shape[2]] if length else x
    y = y.flip(2) if reverse else y
    return y if places is None else y.index_select(2, places)


def _refuse_recomputation() -> None:
    if not torch.compiler.is_compiling() and ModuleTracker().is_bw:
        raise RuntimeError(
            "Mamba: checkpointing would advance the cached states a second time in backward. "
            "Call the block without checkpointing, or without a cache"
        )
