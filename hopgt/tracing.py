"""Tells whether a call is being recorded as a program, to run later on other input."""

import sys

import torch


def is_traced() -> bool:
    """Under `jit.trace`, `make_fx` or `export`. `torch.compile` runs what it cannot record."""
    if torch.compiler.is_dynamo_compiling():
        return False
    # `make_fx` and `export` need this module, which is slow to import.
    proxy = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return torch.jit.is_tracing() or (proxy is not None and proxy.get_proxy_mode() is not None)


def is_recorded() -> bool:
    """Traced or compiled."""
    return torch.compiler.is_compiling() or is_traced()


def refuse_tracing(name: str) -> None:
    """For code that turns a tensor's values into Python numbers, which a trace would freeze."""
    if is_traced():
        raise RuntimeError(
            f"{name} cannot be traced or exported, because its sizes depend on the values of its "
            "input. Call it outside the traced code"
        )
