"""Runs the state-space layers (mixers) of `transformers` on hopgt's kernels.

Each model there has its own copy of the Mamba or the Mamba-2 mixer. We recognise a copy by the
attribute and function names in its `forward`, and leave it alone if it uses an unknown one.
"""

import inspect
import math
import sys
from functools import cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from hopgt.nn.mamba import decode_mamba, scan_mamba
from hopgt.nn.mamba2 import decode_mamba2, scan_mamba2
from hopgt.nn.state_space import States, first_state, is_decoding
from hopgt.nn.submodules import is_plain, is_plain_linear, project
from hopgt.ops.scans.causal_conv import causal_conv

OLDEST, NEXT_MAJOR = "5.27", "6"

_SHARED_NAMES = """A_log D activation apply_mask_to_padding_states bias causal_conv1d_forward conv1d
    dtype exp float in_proj layer_idx out_proj shape split ssm_state_size to torch training
    transpose weight"""


class Mixer(nn.Module):
    """A mixin placed before the original class, which still handles calls that are not fused."""

    names: str  # Those that the original's `forward` may use. It must use the first.
    original: type

    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        if (
            (cache is not None and cache.is_recording_past(self.layer_idx))
            or any(kwargs.get(name) is not None for name in ("cache_params", "seq_idx"))
            or not self._can_fuse()
        ):
            given = {} if cache is None else {"cache": cache}
            return super().forward(hidden_states, attention_mask=attention_mask, **given, **kwargs)
        y = self._mix(_masked(hidden_states, attention_mask), cache, attention_mask)
        return project(self.out_proj, y.to(hidden_states.dtype))

    def _can_fuse(self: Any) -> bool:
        return self.activation in ("silu", "swish") and is_plain(self.conv1d, nn.Conv1d)

    def _decoding_states(self: Any, projected: Tensor, cache: Any, mask: Any) -> States | None:
        if cache is None or mask is not None or not is_decoding(projected, self.conv1d):
            return None
        states = cache.get_conv_state(self.layer_idx), cache.get_recurrent_state(self.layer_idx)
        return None if states[0] is None else states

    def _keep(self: Any, cache: Any, states: States, new_states: States) -> None:
        cache.increase_count(self.layer_idx, 0)
        states[0].copy_(new_states[0])
        cache.update_recurrent_state(new_states[1], self.layer_idx)

    def _convolve(self: Any, x: Tensor, cache: Any, mask: Any) -> tuple[Tensor, Tensor | None]:
        """Convolves `x` [b, L, channels]. Also returns the scan's initial state from the cache."""
        conv, window, state = self.conv1d, x.mT, None
        if cache is not None:
            # The convolution's update marks the cache as started, so this is read first.
            state = cache.get_recurrent_state(self.layer_idx)
            window = cache.update_conv_state(
                window, self.layer_idx, conv_kernel_size=conv.kernel_size[0]
            )
        y = causal_conv(window, conv.weight[:, 0], conv.bias).mT
        y = y if cache is None else y[:, y.size(1) - x.size(1) :]
        return _masked(y, mask), None if state is None else first_state(state, x)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new, (self.original,), self.__getstate__()


class MambaMixer(Mixer):
    """FalconMamba and Jamba also normalise Δ, B and C."""

    names = """mamba_scan_forward mamba_inner_fn chunk x_proj dt_proj time_step_rank use_bias
        use_conv_bias dt_layernorm b_layernorm c_layernorm hasattr config"""

    def _can_fuse(self: Any) -> bool:
        return super()._can_fuse() and is_plain_linear(self.dt_proj)

    def _mix(self: Any, hidden_states: Tensor, cache: Any, mask: Any) -> Tensor:
        projected, has_norms = project(self.in_proj, hidden_states), "dt_layernorm" in self._modules
        states = None if has_norms else self._decoding_states(projected, cache, mask)
        if states is not None and (decoded := decode_mamba(self, projected, states)):
            self._keep(cache, states, decoded[1])
            return decoded[0]
        x, z = projected.chunk(2, 2)
        x, state = self._convolve(x, cache, mask)
        step, B, C = project(self.x_proj, x).split(
            [self.time_step_rank, *[self.ssm_state_size] * 2], 2
        )
        if has_norms:
            step, B, C = self.dt_layernorm(step), self.b_layernorm(B), self.c_layernorm(C)
        y, state = scan_mamba(self, x, z, step, B, C, state, cache is not None)
        if cache is not None:
            cache.update_recurrent_state(state, self.layer_idx)
        return y


class Mamba2Mixer(Mixer):
    """Falcon-H1 also scales before and after `in_proj`, and may have no norm."""

    names = """mamba2_scan_forward mamba2_split_conv1d_scan_combined chunk_size conv_dim dt_bias
        head_dim intermediate_size n_groups norm num_heads squeeze time_step_limit variance_epsilon
        ssm_in_multiplier mup_vector mamba_rms_norm nn functional silu"""

    def _mix(self: Any, hidden_states: Tensor, cache: Any, mask: Any) -> Tensor:
        if "ssm_in_multiplier" in vars(self):
            projected = (
                project(self.in_proj, hidden_states * self.ssm_in_multiplier) * self.mup_vector
            )
        else:
            projected = project(self.in_proj, hidden_states)
        z, xBC, dt = projected.split([self.intermediate_size, self.conv_dim, self.num_heads], 2)
        # The original leaves out its limit on Δ when it continues by one token.
        if (states := self._decoding_states(projected, cache, mask)) is not None:
            y, new_states = decode_mamba2(self, xBC, None, dt, states, (0, math.inf))
            self._keep(cache, states, new_states)
            return self._gate(y, z)
        xBC, state = self._convolve(xBC, cache, mask)
        limit = (0, math.inf) if state is not None and dt.size(1) == 1 else self.time_step_limit
        y, state = scan_mamba2(
            self, xBC, dt, self.n_groups, self.ssm_state_size, state, cache is not None, limit
        )
        if cache is not None:
            cache.update_recurrent_state(state, self.layer_idx)
        return self._gate(y, z)

    def _gate(self: Any, y: Tensor, z: Tensor) -> Tensor:
        return self.norm(y, z) if vars(self).get("mamba_rms_norm", True) else y * F.silu(z)


def is_mixer(module: nn.Module) -> bool:
    """Whether it is a state-space mixer of `transformers`, in any version."""
    kind = type(module)
    return (
        kind.__module__.startswith("transformers.models.")
        and hasattr(module, "A_log")
        and hasattr(module, "D")
    )


@cache
def drop_in_for(original: Any) -> type | None:
    version = TorchVersion(sys.modules["transformers"].__version__.partition(".dev")[0])
    used = set(inspect.unwrap(original.forward).__code__.co_names)
    for kind in MambaMixer, Mamba2Mixer:
        known = kind.names.split()
        if (
            OLDEST <= version < NEXT_MAJOR
            and known[0] in used
            and used <= {*known, *_SHARED_NAMES.split()}
        ):
            # Models find their layers by class and by the class's name.
            return type(
                original.__name__, (kind, original), {"original": original, "__module__": __name__}
            )
    return None


def _new(original: Any) -> nn.Module:
    kind = drop_in_for(original) or original
    return object.__new__(kind)


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask[:, :, None].to(x.dtype)
