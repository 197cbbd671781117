"""What the Mamba and Mamba-2 blocks share: packing, padding, the convolution and the caches."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from hopgt.checks import FLOAT_DTYPES, INDEX_DTYPES, Checks, accumulation_dtype
from hopgt.nn.submodules import is_plain, project
from hopgt.ops.registry import is_transformed
from hopgt.ops.scans.causal_conv import causal_conv
from hopgt.ops.scans.packing import checked_offsets, count_sequences

States = tuple[Tensor, Tensor]


class StateSpaceBlock(nn.Module):
    """`out_proj(mix(in_proj(h)))`. A subclass defines `_mix`, `_decode` and `_state_shapes`.

    The classes add no attributes to those of `mamba_ssm`, so that `accelerate` can swap them.
    """

    d_model: int
    d_conv: int
    layer_idx: int | None
    in_proj: nn.Linear
    conv1d: nn.Conv1d
    out_proj: nn.Linear
    D: nn.Parameter

    def _mix(self, projected: Tensor, states: States | None, **order: Any) -> tuple[Tensor, Any]:
        """Returns the input of `out_proj`, and the new states if `states` are given."""
        raise NotImplementedError

    def _decode(self, projected: Tensor, states: States) -> tuple[Tensor, Any] | None:
        """`_mix` for one token in one fused call, or None if a submodule cannot be fused."""
        raise NotImplementedError

    def _state_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        raise NotImplementedError

    def step(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        ssm_state: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Continues by the tokens `[b, L, d_model]`, usually one. Returns output and states.

        The states come from `allocate_inference_cache`, with a row for each sequence. They are
        updated in place, and carry no gradient from one call to the next.
        """
        out = self._run(hidden_states, (conv_state, ssm_state), cu_seqlens, attention_mask)
        return out, conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Zero states for `step`. By default the second is at least float32."""
        own, (of_conv, of_scan) = self.conv1d.weight.dtype, self._state_shapes()
        conv_state = self.D.new_zeros((batch_size, *of_conv), dtype=dtype or own)
        return conv_state, self.D.new_zeros(
            (batch_size, *of_scan), dtype=dtype or accumulation_dtype(own)
        )

    def _cached_states(
        self, params: Any, hidden_states: Tensor, cu_seqlens: Tensor | None
    ) -> States | None:
        if params is None:
            return None
        check = self._check(hidden_states)
        if self.layer_idx is None:
            raise ValueError(check.message("a layer_idx", "beside inference_params", None))
        _refuse_recomputation(check)
        caches = params.key_value_memory_dict
        if self.layer_idx not in caches:
            sequences = count_sequences(check, cu_seqlens, len(hidden_states))
            caches[self.layer_idx] = self.allocate_inference_cache(sequences, 0)
        if params.seqlen_offset == 0:
            for state in caches[self.layer_idx]:
                state.zero_()
        return caches[self.layer_idx]

    def _check(self, hidden_states: Tensor) -> Checks:
        check = Checks(type(self).__name__)
        check.floats("hidden_states", hidden_states, ["b", "L", self.d_model])
        return check

    def _run(
        self,
        hidden_states: Tensor,
        states: States | None,
        cu_seqlens: Tensor | None,
        mask: Tensor | None,
        **order: Any,
    ) -> Tensor:
        check = self._check(hidden_states)
        if mask is not None:
            places, cu_seqlens = _unpadded(check, hidden_states, mask, cu_seqlens)
            tokens = hidden_states.flatten(0, 1)
            out = self._run(
                tokens.index_select(0, places)[None], states, cu_seqlens, None, **order
            )[0]
            return out.new_zeros(tokens.shape).index_copy_(0, places, out).view(hidden_states.shape)
        if states is not None:
            _refuse_recomputation(check)
            sequences = count_sequences(check, cu_seqlens, hidden_states.size(0))
            for name, state, shape in zip(
                ("conv_state", "ssm_state"), states, self._state_shapes(), strict=True
            ):
                check.floats(name, state, [sequences, *shape])
        projected, mixed = project(self.in_proj, hidden_states), None
        if states is not None and cu_seqlens is None and is_decoding(projected, self.conv1d):
            mixed = self._decode(projected, states)
        y, new_states = mixed or self._mix(projected, states, cu_seqlens=cu_seqlens, **order)
        for index, state in enumerate(states or ()):
            state.copy_(new_states[index].detach())
        return project(self.out_proj, y)

    def _convolve(
        self, x: Tensor, states: States | None = None, **order: Any
    ) -> tuple[Tensor, Any]:
        """Convolves `x` [b, L, channels]. With `states`, also returns the new `conv_state`."""
        if states is None:
            return self._convolve_rows(x, **order), None
        width, before, cu_seqlens = self.d_conv, states[0].mT.to(x.dtype), order.get("cu_seqlens")
        if cu_seqlens is None:
            window = torch.cat([before, x], dim=1)
            return self._convolve_rows(window)[:, width:], window[:, -width:].mT
        # Each sequence's cached tokens go in front of it.
        places = _spread(type(self).__name__, cu_seqlens, x.size(1), width) + width
        shifts = width * torch.arange(len(cu_seqlens), device=x.device)
        fronts = (cu_seqlens + shifts)[:, None] + torch.arange(width, device=x.device)
        window = x.new_empty((1, x.size(1) + width * len(before), x.size(2)))
        window = window.index_copy(1, places, x).index_copy(
            1, fronts[:-1].flatten(), before.flatten(0, 1)[None]
        )
        return self._convolve_rows(window).index_select(1, places), window[0, fronts[1:] - width].mT

    def _convolve_rows(self, x: Tensor, **order: Any) -> Tensor:
        if is_plain(self.conv1d, nn.Conv1d):
            return causal_conv(x.mT, self.conv1d.weight.squeeze(1), self.conv1d.bias, **order).mT
        return F.silu(_call_convolution(self, x.mT, **order)).mT


def is_decoding(projected: Tensor, conv: nn.Module) -> bool:
    """Whether `decode_step` can take these tokens."""
    return (
        projected.size(1) == 1
        and not torch.is_grad_enabled()
        and is_plain(conv, nn.Conv1d)
        and (torch.compiler.is_compiling() or not is_transformed([projected]))
    )


def first_state(state: Tensor, like: Tensor) -> Tensor:
    """A cached state as the scan's initial one. It is copied if backward will need it."""
    return state.to(accumulation_dtype(like.dtype), copy=torch.is_grad_enabled())


def initial_step_bias(
    count: int, lowest: float, highest: float, floor: float, **place: Any
) -> Tensor:
    """A bias whose softplus is log-uniform in [lowest, highest]."""
    step = torch.empty(count, **place).uniform_(math.log(lowest), math.log(highest)).exp()
    step = step.clamp(min=floor)
    return step + step.neg().expm1().neg().log()


def _unpadded(
    check: Checks, hidden_states: Tensor, mask: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The places of the real tokens, and the offsets that pack them."""
    batch, length, _ = hidden_states.shape
    check.tensor(
        "attention_mask",
        mask,
        [batch, length],
        (torch.bool, torch.uint8, *INDEX_DTYPES, *FLOAT_DTYPES),
    )
    count_sequences(check, cu_seqlens, batch)
    bounds = checked_offsets(check.operator_name, cu_seqlens, length)
    if bounds is None:
        bounds = torch.arange(batch + 1, device=mask.device) * length
    places = mask.flatten().nonzero()[:, 0]
    return places, torch.searchsorted(places, bounds.long())


def _spread(block_name: str, cu_seqlens: Tensor, length: int, gap: int) -> Tensor:
    """Each token's position once `gap` empty positions follow each sequence."""
    offsets = checked_offsets(block_name, cu_seqlens, length)
    assert offsets is not None
    time = torch.arange(length, device=offsets.device)
    return time + gap * (torch.searchsorted(offsets, time, right=True) - 1)


def _call_convolution(
    block: StateSpaceBlock, x: Tensor, cu_seqlens: Tensor | None = None, reverse: bool = False
) -> Tensor:
    """Calls `conv1d`, which pads by `d_conv − 1`, on each sequence of `x` [b, d, L]."""
    name, conv, width = type(block).__name__, block.conv1d, block.d_conv
    length, places = x.shape[2], None
    if cu_seqlens is not None:  # Zeros between the sequences keep them apart.
        gaps = count_sequences(Checks(name), cu_seqlens, x.shape[0]) * (width - 1)
        places = _spread(name, cu_seqlens, length, width - 1)
        x = x.new_zeros(*x.shape[:2], length + gaps).index_copy(2, places, x)
    y = conv(x.flip(2) if reverse else x)[..., : x.shape[2]] if length else x
    y = y.flip(2) if reverse else y
    return y if places is None else y.index_select(2, places)


def _refuse_recomputation(check: Checks) -> None:
    if not torch.compiler.is_compiling() and ModuleTracker().is_bw:
        raise RuntimeError(
            f"{check.operator_name}: checkpointing would advance the cached states a second time "
            "in backward. Call the block without checkpointing, or without a cache"
        )
