"""Inputs for the scan and its convolution, and their comparison with the float64 reference."""

from itertools import accumulate

import torch

import hopgt
from hopgt.checks import accumulation_dtype
from tests.support import TOLERANCE, assert_close

OPTIONAL = ("D", "z", "delta_bias", "initial_state")
PER_STEP = ("u", "delta", "B", "C", "z")


def offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)])


def channels_last(tensor):
    return tensor.movedim(-1, 1).contiguous().movedim(1, -1)


def scan_inputs(
    batch=2,
    channels=6,
    length=9,
    states=5,
    *,
    lengths=None,
    forms=("shared", "shared"),
    optional=OPTIONAL,
    dtype=torch.float32,
    transposed=False,
    **options,
):
    """`lengths` packs sequences. A form of B or C is "constant", "shared" or a number of groups."""
    if lengths is not None:
        batch, length, options["cu_seqlens"] = 1, sum(lengths), offsets(lengths)

    def steps(*middle):
        values = torch.randn(batch, *middle, length).to(dtype)
        return channels_last(values) if transposed else values

    def parameter(*shape):
        return torch.randn(shape, dtype=accumulation_dtype(dtype))

    def coefficients(form):
        if form == "constant":
            return parameter(channels, states)
        return steps(states) if form == "shared" else steps(form, states)

    extras = {
        "D": parameter(channels),
        "z": steps(channels),
        "delta_bias": parameter(channels).abs() / 2,
        "initial_state": parameter(batch if lengths is None else len(lengths), channels, states),
    }
    options = {"delta_softplus": True, "return_last_state": True} | options
    return {
        "u": steps(channels),
        "delta": steps(channels) - 2 if options["delta_softplus"] else steps(channels).abs() / 4,
        "A": -parameter(channels, states).exp() / 2,
        "B": coefficients(forms[0]),
        "C": coefficients(forms[1]),
        **{name: extras[name] for name in optional},
        **options,
    }


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def leaves(arguments, device, dtype=None):
    """The arguments on `device`, with the floating ones ready for gradients."""
    moved = {name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()}
    return {
        name: x.detach().to(dtype).requires_grad_() if is_float(x) else x
        for name, x in moved.items()
    }


def results(operator, arguments, device="cpu", dtype=None):
    """Outputs and all gradients by name, for upstream gradients that bfloat16 holds exactly."""
    arguments = leaves(arguments, device, dtype)
    outputs = operator(**arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outputs]
    inputs = {f"grad {name}": x for name, x in arguments.items() if is_float(x)}
    grads = torch.autograd.grad(outputs, list(inputs.values()), upstream, materialize_grads=True)
    named = dict(zip(("y", "last state"), outputs, strict=False))
    return named | dict(zip(inputs, grads, strict=True))


def assert_matches_reference(arguments, device, name="selective_scan"):
    actual = results(getattr(hopgt.ops, name), arguments, device)
    expected = results(getattr(hopgt.reference, name), arguments, dtype=torch.float64)
    for key, value in actual.items():
        assert_close(value, expected[key], TOLERANCE[value.dtype], key)
    return actual
