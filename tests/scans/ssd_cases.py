"""Inputs for `ssd_scan`, and their comparison with the reference."""

import torch

import hopgt
from tests.scans.scan_cases import is_float, offsets
from tests.support import TOLERANCE, assert_close

OPTIONAL = ("D", "z", "dt_bias", "initial_states")


def ssd_inputs(
    batch=2, length=70, heads=4, p=5, groups=2, n=7, *, lengths=None, optional=OPTIONAL, **options
):
    batch, length = (1, sum(lengths)) if lengths else (batch, length)
    shapes = {
        "x": (batch, length, heads, p),
        "dt": (batch, length, heads),
        "B": (batch, length, groups, n),
        "C": (batch, length, groups, n),
        "D": (heads,),
        "z": (batch, length, heads, p),
        "dt_bias": (heads,),
        "initial_states": (len(lengths) if lengths else batch, heads, p, n),
    }
    drawn = {name: torch.randn(shape).double() for name, shape in shapes.items()}
    inputs = {name: x for name, x in drawn.items() if name in optional or name not in OPTIONAL}
    inputs["A"] = -(10 ** (-2 * torch.rand(heads))).double()  # Some states outlive a chunk.
    inputs["cu_seqlens"] = offsets(lengths) if lengths else None
    return inputs | {"dt_softplus": True, "return_final_states": True} | options


def results(scan, arguments, device="cpu", dtype=torch.float64):
    moved = {key: x.to(device) if torch.is_tensor(x) else x for key, x in arguments.items()}
    leaves = {key: x.to(dtype).detach().requires_grad_() for key, x in moved.items() if is_float(x)}
    outputs = scan(**moved | leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(2)
    upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outputs]
    grads = torch.autograd.grad(outputs, list(leaves.values()), upstream, materialize_grads=True)
    named = dict(zip(("y", "final"), outputs, strict=False))
    return named | {f"grad {key}": grad for key, grad in zip(leaves, grads, strict=True)}


def assert_matches_reference(arguments, device="cpu", dtype=torch.float32):
    arguments = {key: x.to(dtype) if is_float(x) else x for key, x in arguments.items()}
    expected = results(hopgt.reference.ssd_scan, arguments)
    for key, value in results(hopgt.ssd_scan, arguments, device, dtype).items():
        assert_close(value, expected[key], TOLERANCE[dtype], key)
