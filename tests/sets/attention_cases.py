"""Inputs for the attention tests, and their comparison with the reference."""

import os

import torch

import hopgt
from tests.support import TOLERANCE, assert_close


def interpreted():
    """Whether attention now runs in Triton's interpreter, which needs small cases."""
    enabled = os.environ.get("TRITON_INTERPRET") == "1"
    return enabled and hopgt.backend_for("hop_attention", "cpu") == "triton"


def off_the_kink(*shape, offset=0.0):
    """Multiples of 1/8. With one term offset by 1/16, no sum of them is near zero, in any dtype."""
    return (torch.randn(*shape, dtype=torch.float64) * 8).round().clamp(-40, 40) / 8 + offset


def make_inputs(rows, nodes, heads, width, value_width, **table_rows):
    return {
        "q": off_the_kink(rows, heads, width, offset=1 / 16),
        "k": off_the_kink(nodes, heads, width),
        "v": off_the_kink(nodes, heads, value_width),
        "att": (torch.randn(heads, width) / max(width, 1) ** 0.5).double(),
        **{name: off_the_kink(*size, heads, width) for name, size in table_rows.items() if size},
    }


def for_score(name, inputs):
    """`make_inputs`, for `dot_attention` or `gat_attention`."""
    narrowed = ("q", "k", "edge_emb") if name == "gat_attention" else ()
    return {key: x[..., 0] if key in narrowed else x for key, x in inputs.items() if key != "att"}


def dense_hops():
    """Of 70 nodes, with lists, bitmaps and empty sets."""
    options = {"num_nodes": 70, "targets": torch.arange(9), "edge_type": torch.randint(3, [300])}
    hops = hopgt.hop_partition(torch.randint(70, (2, 300)), 5, **options)
    assert len(hops._bitmaps)
    return hops


def with_gradients(operator, inputs, dtype, device, **options):
    """The output and each input's gradient, with one dropout mask for every caller."""
    leaves = {name: x.to(device, dtype).detach().requires_grad_() for name, x in inputs.items()}
    options = {name: x.to(device) if hasattr(x, "to") else x for name, x in options.items()}
    torch.manual_seed(1)
    z = operator(**leaves, **options)
    upstream = torch.randn(z.shape, generator=torch.Generator().manual_seed(2)).bfloat16()
    grads = torch.autograd.grad(z, list(leaves.values()), upstream.to(z), materialize_grads=True)
    return {"z": z, **dict(zip(leaves, grads, strict=True))}


def assert_equals_reference(name, inputs, device, dtype=torch.float32, **options):
    assert hopgt.backend_for(name, device) != "reference"
    inputs = {key: x.to(dtype) for key, x in inputs.items()}
    actual = with_gradients(getattr(hopgt.ops, name), inputs, dtype, device, **options)
    reference = getattr(hopgt.reference, name)
    expected = with_gradients(reference, inputs, torch.float64, device, **options)
    # A gradient that cancels to nothing, as q's does when no member crosses the kink, has no
    # relative error, so it is held to the size of the terms that cancel.
    floor = 0.1 * float(expected["z"].detach().norm()) / max(1, len(expected["z"])) ** 0.5 + 1e-30
    for key, value in actual.items():
        assert value.dtype == dtype
        assert_close(value, expected[key], TOLERANCE[dtype], key, floor)
