import pytest
import torch
import torch.nn.functional as F

import hopgt
from hopgt.checks import FLOAT_DTYPES
from tests.scans.scan_cases import assert_matches_reference, channels_last, offsets
from tests.support import assert_close


def conv_inputs(batch, channels, length, width, dtype=torch.float32):
    shapes = {"x": (batch, channels, length), "weight": (channels, width), "bias": (channels,)}
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize("reverse", [False, True])
def test_reference_is_conv1d_on_each_sequence(reverse):
    lengths, flip = [1, 6, 3], [2] if reverse else []
    x, weight, bias = conv_inputs(1, 3, 10, 4).values()
    parts = [F.pad(part.flip(flip), (3, 0)) for part in x.split(lengths, 2)]
    parts = [F.conv1d(part, weight[:, None], bias, groups=3).flip(flip) for part in parts]
    y = hopgt.reference.causal_conv(x, weight, bias, cu_seqlens=offsets(lengths), reverse=reverse)
    assert_close(y, F.silu(torch.cat(parts, 2)))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_dtypes(float_device, dtype):
    assert_matches_reference(conv_inputs(2, 17, 35, 4, dtype), float_device, "causal_conv")


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 16, 65, 1),
        (33, 3, 2, 4),
        (27, 17, 5, 4),
        (1, 2, 67, 34),
        (0, 2, 3, 2),
        (2, 0, 3, 2),
        (2, 3, 0, 2),
    ],
    ids=str,
)
def test_sizes(float_device, sizes, reverse):
    arguments = conv_inputs(*sizes) | {"reverse": reverse, "bias": None}
    assert_matches_reference(arguments, float_device, "causal_conv")


@pytest.mark.parametrize("reverse", [False, True])
def test_packed_sequences(float_device, threads, reverse):
    lengths = [0, 1, 62, 2, 0, 63, 3, 70]
    arguments = conv_inputs(1, 5, sum(lengths), 4)
    arguments |= {"x": channels_last(arguments["x"]), "cu_seqlens": offsets(lengths)}
    assert_matches_reference(arguments | {"reverse": reverse}, float_device, "causal_conv")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(2, 2)}, r"weight to have shape \[3, width\]"),
        ({"weight": torch.ones(3, 0)}, "width of at least 1"),
        ({"bias": torch.ones(2)}, r"bias to have shape \[3\]"),
        ({"cu_seqlens": offsets([2, 9])}, "length, 5, got 0 to 11"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        hopgt.ops.causal_conv(**conv_inputs(1, 3, 5, 2) | change)
