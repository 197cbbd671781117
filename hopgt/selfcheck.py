"""`hopgt check`: runs each back end of this machine against the reference."""

import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

import hopgt
from hopgt import _native
from hopgt.ops import gpu
from hopgt.ops.backend import CUDA_OPERATORS, TRITON_OPERATORS, Backend, triton_obstacle

TOLERANCE = 1e-5  # On ‖out − ref‖ / ‖ref‖, against float64. Integers must be equal.


class Draw:
    """Random inputs, with the same values whatever the device and dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32)
        return values.to(self.device, self.dtype).requires_grad_()

    def eighths(self, *shape: int) -> Tensor:
        """Their sums are exact, so rounding cannot move one across the kink of a ReLU."""
        return (self.indices(33, *shape).to(self.dtype) / 8 - 2).requires_grad_()

    def indices(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator).to(self.device)

    def with_gradients(self, output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [output, *torch.autograd.grad(output, inputs, self.floats(*output.shape))]


def _hop_partition(draw: Draw) -> list[Tensor]:
    edge_index = draw.indices(2000, 2, 6000)  # Some targets reach few nodes, and some most.
    targets, edge_type = draw.indices(2000, 40), draw.indices(4, 6000)
    results: list[Tensor] = []
    for keep in None, 100:
        hops = hopgt.hop_partition(
            edge_index,
            6,
            targets=targets,
            edge_type=edge_type,
            max_per_hop=keep,
            generator=draw.generator,
        )
        results += hops._tensors.values()
    return results


def _hop_attention(draw: Draw) -> list[Tensor]:
    hops = hopgt.hop_partition(
        draw.indices(150, 2, 600),
        3,
        targets=draw.indices(150, 20),
        node_type=draw.indices(2, 150),
        edge_type=draw.indices(3, 600),
    )
    q, k = draw.eighths(20, 2, 16), draw.eighths(150, 2, 16)
    v, att = draw.floats(150, 2, 16), draw.floats(2, 16)
    types, relations = draw.eighths(2, 2, 2, 16), draw.eighths(3, 2, 16)
    z = hopgt.hop_attention(q, k, v, att, hops, type_emb=types, relation_emb=relations)
    return draw.with_gradients(z, [q, k, v, att, types, relations])


def _edge_attention(draw: Draw) -> list[Tensor]:
    q, k, edges = draw.eighths(30, 2, 16), draw.eighths(30, 2, 16), draw.eighths(200, 2, 16)
    v, att, edge_index = draw.floats(30, 2, 16), draw.floats(2, 16), draw.indices(30, 2, 200)
    z = hopgt.ops.edge_attention(q, k, v, att, edge_index, edge_emb=edges, negative_slope=0.2)
    return draw.with_gradients(z, [q, k, v, att, edges])


def _knn(draw: Draw) -> list[Tensor]:
    x, y = draw.floats(2100, 40), draw.floats(20, 40)
    return [*hopgt.knn(x, y, 5, return_distance=True), hopgt.knn(x, y, 40, cosine=True)]


def _knn_graph(draw: Draw) -> list[Tensor]:
    ties, batch = draw.indices(2, 300, 3).to(draw.dtype), draw.indices(2, 300)
    return [hopgt.knn_graph(ties, draw.indices(9, 300), batch)]


def _selective_scan(draw: Draw) -> list[Tensor]:
    x, delta, z = (draw.floats(1, 40, 100) for _ in range(3))
    log_decay, B, C = draw.floats(40, 16), draw.floats(1, 16, 100), draw.floats(1, 16, 100)
    weight, D, bias, first = (
        draw.floats(40, 4),
        draw.floats(40),
        draw.floats(40),
        draw.floats(3, 40, 16),
    )
    bounds = torch.tensor([0, 3, 80, 100], device=draw.device)
    u = hopgt.ops.causal_conv(x, weight, cu_seqlens=bounds)
    arguments = u, delta, -log_decay.exp(), B, C, D, z, bias
    y, last = hopgt.selective_scan(*arguments, True, True, initial_state=first, cu_seqlens=bounds)
    inputs = [x, weight, delta, log_decay, B, C, D, z, bias, first]
    return draw.with_gradients(torch.cat([y.flatten(), last.flatten()]), inputs)


# An operator's entry calls it on small inputs, and returns every output and gradient.
CASES: dict[str, Callable[[Draw], list[Tensor]]] = {
    "hop_partition": _hop_partition,
    "hop_attention": _hop_attention,
    "edge_attention": _edge_attention,
    "knn": _knn,
    "knn_graph": _knn_graph,
    "selective_scan": _selective_scan,
}


class Kernels(NamedTuple):
    """A back end on one device."""

    label: str
    operators: Sequence[str]
    device: torch.device
    backend: Backend = "native"
    instruction_set: str = _native.INSTRUCTION_SETS[-1]
    obstacle: str | None = None  # Why it cannot run.


def check() -> bool:
    """Prints a line for each back end and operator. Returns whether all that can run are right."""
    print(
        f"hopgt {hopgt.__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    )
    failures = 0
    for kernels in back_ends():
        print(kernels.label + (f": not used ({kernels.obstacle})" if kernels.obstacle else ""))
        for name in CASES:
            if name in kernels.operators and not kernels.obstacle:
                passed, verdict = _judge(name, kernels)
                failures += not passed
                print(f"  {name:16}{verdict}", flush=True)
    print(f"FAILED: {failures} of these" if failures else "All agree with the reference.")
    return not failures


def back_ends() -> Iterator[Kernels]:
    cpu = torch.device("cpu")
    for name in _native.INSTRUCTION_SETS:
        default = " (default)" if name == _native.INSTRUCTION_SETS[-1] else ""
        yield Kernels(f"C++, {name}{default}", list(CASES), cpu, instruction_set=name)
    if os.environ.get("TRITON_INTERPRET") == "1":
        reason = triton_obstacle(cpu)
        yield Kernels("Triton, interpreter", TRITON_OPERATORS, cpu, "triton", obstacle=reason)
    if not torch.cuda.is_available():
        built = "" if find_spec("hopgt._native.cuda") else "not "
        yield Kernels("GPU", [], cpu, obstacle=f"torch sees none; the CUDA module is {built}built")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        device = torch.device("cuda", index)
        where = f"{device}, {torch.cuda.get_device_name(device)}"
        yield Kernels(f"CUDA, {where}", CUDA_OPERATORS, device, obstacle=gpu.obstacle(device))
        reason = triton_obstacle(device)
        yield Kernels(f"Triton, {where}", TRITON_OPERATORS, device, "triton", obstacle=reason)


def largest_error(name: str, results: Sequence[Tensor]) -> float:
    """Of the `results` of a case: NaN or infinite where one is not even close."""
    with hopgt.use_backend("reference"):
        expected = CASES[name](Draw(torch.device("cpu"), torch.float64))
    errors = [_error(*pair) for pair in zip(results, expected, strict=True)]
    return float(torch.tensor(errors).max())  # Python's `max` can drop a NaN.


def _error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.detach().cpu(), expected.detach()
    if actual.shape != expected.shape or not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else float("inf")
    return float((actual - expected).norm() / expected.norm())


def _judge(name: str, kernels: Kernels) -> tuple[bool, str]:
    try:
        with hopgt.use_backend(kernels.backend), _instruction_set(kernels.instruction_set):
            results = CASES[name](Draw(kernels.device, torch.float32))
        error = largest_error(name, results)
    except Exception as failure:  # The other back ends may still work.
        return False, f"FAILED  {type(failure).__name__}: {failure}"
    if error <= TOLERANCE:
        return True, f"ok      relative error {error:.1e}" if error else "ok      equal"
    return False, f"FAILED  relative error {error:.1e}"


@contextmanager
def _instruction_set(name: str) -> Iterator[None]:
    previous, _native.cpu = _native.cpu, import_module(f"hopgt._native.{name}")
    try:
        yield
    finally:
        _native.cpu = previous
