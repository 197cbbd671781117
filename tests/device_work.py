"""Counts what a call would ask of a GPU, by running its Triton route on CPU tensors."""

from collections import Counter
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hopgt

# These give the host a value, or a size that depends on values.
_WAITS = {"_local_scalar_dense", "nonzero", "_unique2", "bincount", "equal", "masked_select"}
_FREE = {
    "empty",
    "new_empty",
    "empty_like",
    "empty_strided",
    "detach",
    "_unsafe_view",
    "promote_types",
}
_ATOMIC = {"index_add", "scatter_add"}
_KERNEL = torch.DispatchKey.CompositeExplicitAutograd


class _Count(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name, counts = kwargs or {}, function.overloadpacket.__name__, self.counts
        if function.namespace == "hopgt":
            with _Count(counts):
                return function._op_dk(_KERNEL, *args, **kwargs)
        result = function(*args, **kwargs)
        has_mask = name.startswith("index") and any(
            torch.is_tensor(x) and x.dtype == torch.bool for x in tree_leaves(args[1])
        )
        is_unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
        counts["waits"] += name in _WAITS or has_mask or is_unsized
        counts["sorts"] += name == "sort"
        if name.rstrip("_") in _ATOMIC and result.is_floating_point():
            index = args[2]
            counts["sums in any order"] += index.dim() == 1 and len(index.unique()) < len(index)
        if not function.is_view:
            counts["launches"] += name not in _FREE
            fresh = [] if function._schema.is_mutable else tree_leaves(result)
            counts["bytes"] += sum(x.nbytes for x in fresh if torch.is_tensor(x))
        return result


@contextmanager
def device_work():
    """Gives a `Counter`, in which "bytes" are all that were allocated. Results are garbage."""
    counts, tolist = Counter(), torch.Tensor.tolist

    def launch(*_, **__):
        counts["launches"] += 1

    def read(x):
        counts["waits"] += 1
        return tolist(x)

    interpreted = import_module("triton.runtime.interpreter").InterpretedFunction
    with (
        patch.object(interpreted, "run", launch),
        patch.object(torch.Tensor, "tolist", read),
        hopgt.use_backend("triton"),
        _Count(counts),
    ):
        yield counts
