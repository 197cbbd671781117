"""The private names of torch that hopgt uses, each with its reason."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def eager(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler, which doubles `import hopgt`."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return torch.compiler.disable(function)
    vars(function)["_torchdynamo_disable"] = True
    return function


def constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without that import."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def has_hooks(module: torch.nn.Module) -> bool:
    """Torch has no public way to ask. Without these names, every module counts as hooked."""
    return any(len(getattr(module, name, [None])) for name in _HOOKS)
