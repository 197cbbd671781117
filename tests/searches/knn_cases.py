"""Point clouds that are hard for a neighbour search, and the comparison with the reference."""

import torch

import hopgt


def _clusters(rows, width):
    centres = torch.randn(3, width, generator=torch.Generator().manual_seed(1)) * 1e4 + 1e5
    return centres[torch.randint(3, (rows,))] + torch.randn(rows, width)


def _outlier(rows, width):
    points = torch.randn(rows, width)
    points[::97] *= 1e30
    return points


def _words(rows, width):
    return (torch.rand(rows, width) < 0.3 / torch.arange(1, width + 1) ** 0.7).float()


def _scaled(scale, dtype):
    return lambda rows, width: torch.randn(rows, width, dtype=dtype) * scale


CLOUDS = {
    "gaussian": torch.randn,
    "float64": _scaled(1, torch.float64),
    "grid": lambda rows, width: torch.randint(-1, 2, (rows, width)).float(),
    "tenths": lambda rows, width: torch.randint(3, (rows, width)).double() / 10,
    "duplicates": lambda rows, width: torch.randn(5, width)[torch.randint(5, (rows,))],
    "zeros": torch.zeros,
    "far clusters": _clusters,
    "outliers": _outlier,
    "sorted line": lambda rows, width: torch.linspace(9, -9, rows)[:, None] * torch.rand(width),
    "all scales": lambda rows, width: (
        torch.randn(rows, width) * 10 ** torch.randint(-40, 37, (rows, 1)).float()
    ),
    "huge float32": lambda rows, width: (torch.rand(rows, width) * 2 - 1) * 3.4e38,
    "subnormal float32": _scaled(1e-43, torch.float32),
    "huge float64": _scaled(1e140, torch.float64),
    "overflowing float64": _scaled(1e154, torch.float64),
    "tiny float64": _scaled(1e-110, torch.float64),
    "underflowing float64": _scaled(1e-162, torch.float64),
    "subnormal float64": _scaled(1e-320, torch.float64),
    "finer than float32": lambda rows, width: 1 + _scaled(1e-12, torch.float64)(rows, width),
    "words": _words,
    "word shares": lambda rows, width: torch.nn.functional.normalize(_words(rows, width), p=1),
    "weighted words": lambda rows, width: _words(rows, width) * torch.randn(rows, width).double(),
}


def assert_exact(name, device, *arguments, **options):
    """`hopgt.NAME` on `device` gives the reference's edges and, bit for bit, its distances."""
    moved = {id(value): value.to(device) for value in arguments if torch.is_tensor(value)}
    assert hopgt.backend_for(name, device) == "native"
    operator, on_device = getattr(hopgt, name), [moved.get(id(value), value) for value in arguments]
    expected = getattr(hopgt.reference, name)(*arguments, **options, return_distance=True)
    edges, distances = operator(*on_device, **options, return_distance=True)
    assert edges.device.type == distances.device.type == torch.device(device).type
    assert edges.is_contiguous()
    torch.testing.assert_close((edges.cpu(), distances.cpu()), expected, rtol=0, atol=0)
    assert torch.equal(operator(*on_device, **options), edges)
