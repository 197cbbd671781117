"""Makes Triton's interpreter faster, and makes it notice what its serial order would hide."""

import dataclasses
from collections import defaultdict

import numpy as np
import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter


def speed_up(monkeypatch):
    """Three times faster, by dropping work that changes no result."""
    builder, patch_language, patched = interpreter.interpreter_builder, interpreter._patch_lang, {}
    launch = interpreter.GridExecutor.__call__

    def patch_once(function):  # The interpreter does it at every call of a device function.
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **options):
        patched.clear()
        with np.errstate(all="ignore"):  # Masked lanes compute with garbage.
            launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    unchecked = dataclasses.replace(builder.options, sanitize_overflow=False)  # Only for `debug`.
    monkeypatch.setattr(builder, "options", unchecked)


def fuse_fma(monkeypatch):
    """As a GPU does. Triton 3.6's interpreter rounds the product first."""

    def fma(x, y, z):
        exact = x.data.astype(np.float64) * y.data + z.data
        return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    if triton.__version__.startswith("3.6."):
        monkeypatch.setattr(interpreter.interpreter_builder, "create_fma", fma)


def watch_memory(monkeypatch):
    """Fails a launch that strays outside its tensors, or whose result could depend on the order of
    its programs: one in which a program touches an address that another writes, even atomically.
    """
    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    touched, written = defaultdict(list), defaultdict(list)

    def record(method, pointer_at, mask_at, logs):
        access = getattr(builder, method)

        def recorded(*arguments):
            addresses = arguments[pointer_at].data
            mask = np.broadcast_to(arguments[mask_at].data.astype(bool), addresses.shape)
            for log in logs:
                log[builder.grid_idx].append(addresses[mask])
            return access(*arguments)

        monkeypatch.setattr(builder, method, recorded)

    def watched_launch(executor, *arguments, **options):
        touched.clear()
        written.clear()
        launch(executor, *arguments, **options)
        name = executor.fn.__name__
        addresses, programs = np.unique(_once_per_program(touched), return_counts=True)
        raced = np.intersect1d(addresses[programs > 1], _once_per_program(written))
        assert not len(raced), f"{name}: programs race on {len(raced)} addresses"
        for tensor in tree_leaves([arguments, options]):
            if torch.is_tensor(tensor) and tensor.numel():
                last = tensor[(-1,) * tensor.dim()].data_ptr()
                addresses = addresses[(addresses < tensor.data_ptr()) | (addresses > last)]
        assert not len(addresses), f"{name}: {len(addresses)} addresses are out of bounds"

    record("create_masked_load", 0, 1, [touched])
    record("create_masked_store", 0, 2, [touched, written])
    record("create_atomic_rmw", 1, 3, [touched, written])
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", watched_launch)


def _once_per_program(log):
    distinct = [np.unique(np.concatenate(accesses)) for accesses in log.values()]
    return np.concatenate([np.empty(0, np.uint64), *distinct])
