"""Calls a `torch.library` operator without the dispatcher, wherever nothing could tell.

The way through the dispatcher takes longer than a small call's kernel does. Knowing that nothing
could tell takes some of torch's private names. Where one is missing, every call takes that way.
"""

from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, NoneType, bool, int, float, str})


def _is_transformed() -> bool:
    """Tracers, dispatch modes, `vmap` and the other transforms each add a key to a thread's set."""
    return bool(torch._C._dispatch_tls_local_include_set().raw_repr() & ~_PLAIN_KEYS)


def _is_watched(arguments: tuple[Any, ...]) -> bool:
    return has_torch_function(arguments) or torch.autograd._profiler_enabled()


def _needs_gradient(arguments: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def _may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


try:
    _PLAIN_KEYS = (
        torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
        | torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
    ).raw_repr()
    with torch.enable_grad():
        _is_transformed(), _is_watched(()), _needs_gradient(()), _may_have_tangents()
    _CAN_TELL = True
except (AttributeError, TypeError):
    _CAN_TELL = False


def _is_plain(arguments: tuple[Any, ...]) -> bool:
    return (
        not torch.compiler.is_compiling()
        and _CAN_TELL
        and _PLAIN_TYPES.issuperset(map(type, arguments))
        and not _is_transformed()
    )


def _needs_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """The last argument is the back end. Triton relies on the dispatcher to read lazy tensors."""
    return arguments[-1] != "native" or not _is_plain(arguments) or _is_watched(arguments)


def allows_own_derivative(*arguments: Any) -> bool:
    """Whether a bare `autograd.Function` will do, with a backward and nothing else."""
    return _is_plain(arguments) and not _may_have_tangents()


def direct(operator: Any) -> Callable[..., Any]:
    """For a `custom_op` that has no derivative, and whose last argument is the back end."""
    if (body := getattr(operator, "_init_fn", None)) is None:
        return operator

    def call(*arguments: Any) -> Any:
        if _needs_dispatcher(arguments) or _needs_gradient(arguments):
            return operator(*arguments)
        return body(*arguments)

    return call


def differentiable(
    operator: Any, save: Callable[..., None], differentiate: Callable[..., Any]
) -> Callable[..., Any]:
    """Like `direct`, and registers the derivative."""
    operator.register_autograd(differentiate, setup_context=save)
    if (body := getattr(operator, "_init_fn", None)) is None:
        return operator

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = body(*arguments)
        save(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type(body.__module__.rpartition(".")[2], (torch.autograd.Function,), methods)
    # Its own `apply` adds only the transforms.
    apply = getattr(super(torch.autograd.Function, function), "apply", function.apply)

    def call(*arguments: Any) -> Any:
        if _needs_dispatcher(arguments):
            return operator(*arguments)
        # The function refuses a forward-mode tangent, which `body` would drop.
        if _needs_gradient(arguments) or _may_have_tangents():
            return apply(*arguments)
        return body(*arguments)

    return call
