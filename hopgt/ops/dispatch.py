"""Calls a `torch.library` operator without the dispatcher, wherever nothing could tell.

The way through the dispatcher takes longer than a small call's kernel does.
"""

from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, NoneType, bool, int, float, str})
# Tracers, dispatch modes, `vmap` and the other transforms each add a key to a thread's set.
_PLAIN_KEYS = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    | torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
).raw_repr()


def _needs_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """The last argument is the back end. Triton relies on the dispatcher to read lazy tensors."""
    return (
        torch.compiler.is_compiling()
        or arguments[-1] != "native"
        or not _PLAIN_TYPES.issuperset(map(type, arguments))
        or bool(torch._C._dispatch_tls_local_include_set().raw_repr() & ~_PLAIN_KEYS)
        or torch._C._is_torch_function_mode_enabled()
        or torch.autograd._profiler_enabled()
    )


def _needs_gradient(arguments: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def direct(operator: Any) -> Callable[..., Any]:
    """For a `custom_op` that has no derivative, and whose last argument is the back end."""
    overload, body = operator._opoverload, operator._init_fn

    def call(*arguments: Any) -> Any:
        if _needs_dispatcher(arguments) or _needs_gradient(arguments):
            return overload(*arguments)
        return body(*arguments)

    return call


def differentiable(
    operator: Any, save: Callable[..., None], differentiate: Callable[..., Any]
) -> Callable[..., Any]:
    """Like `direct`, and registers the derivative."""
    operator.register_autograd(differentiate, setup_context=save)
    overload, body = operator._opoverload, operator._init_fn

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = body(*arguments)
        save(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type(operator._name, (torch.autograd.Function,), methods)
    apply = super(torch.autograd.Function, function).apply  # Its own adds only the transforms.

    def call(*arguments: Any) -> Any:
        if _needs_dispatcher(arguments):
            return overload(*arguments)
        # The function refuses a forward-mode tangent, which `body` would drop.
        if _needs_gradient(arguments) or forward_ad._current_level >= 0:
            return apply(*arguments)
        return body(*arguments)

    return call
