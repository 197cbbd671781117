"""The scan and its convolution, beside a loop over time and parallel scans."""

from dataclasses import dataclass, replace
from functools import lru_cache

import pytest
import torch
import torch.nn.functional as F

import hopgt
from bench import cases
from bench.cases import GPU_TYPES, HALF_TYPES, WIDTHS, assert_all_close, compiled, step, sweep
from bench.floor import Work
from tests.scans.scan_cases import channels_last, is_float, leaves, scan_inputs

LOOP, COMPILED_LOOP, PARALLEL = "loop", "compiled loop", "mambapy"


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    """The compiler unrolls every step of the loop, so it takes short sequences only."""

    peers: tuple[str, ...] = (LOOP, PARALLEL)
    batch: int = 6
    channels: int = 64
    length: int = 500
    states: int = 16
    channels_adjacent: bool = False


BATCHED = Case(batch=4, channels=256, length=2048, peers=(LOOP,))
LONG = Case(batch=1, channels=128, length=26_128, peers=(PARALLEL,))
SHORT = Case(batch=4057, channels=128, length=5, peers=(LOOP, COMPILED_LOOP))
CASES = {
    "batched: 4 × 256 × 2,048": replace(BATCHED, headline=True),
    "long: 1 × 128 × 26,128": replace(LONG, headline=True),
    "short: 4,057 × 128 × 5": replace(SHORT, headline=True),
    "base: 6 × 64 × 500": Case(),
    "tiny: 2 × 8 × 4, 4 states": Case(
        batch=2, channels=8, length=4, states=4, peers=(LOOP, COMPILED_LOOP, PARALLEL)
    ),
    "20,000 × 48 × 2, 4 states": replace(SHORT, batch=20_000, channels=48, length=2, states=4),
    **{f"{width} channels": Case(channels=width) for width in WIDTHS},
    **{f"{states} states": Case(states=states) for states in (1, 7, 64)},
    **{name: Case(dtype=dtype) for name, dtype in HALF_TYPES.items()},
    "strided: channels adjacent": Case(channels_adjacent=True),
    "one thread": Case(threads=1),
    "forward alone": Case(backward=False),
}
ON_A_GPU = {
    "batched": BATCHED,
    "long": LONG,
    "short": SHORT,
    "language model": replace(BATCHED, channels=1536),
    "a million short": replace(SHORT, batch=2**20, channels=16),
}
GPU_PEERS = (PARALLEL, "compiled associative_scan", "mamba-ssm")
CASES |= {
    f"GPU, {name}, {type_name}": replace(case, device="cuda", dtype=dtype, peers=GPU_PEERS)
    for name, case in ON_A_GPU.items()
    for type_name, dtype in GPU_TYPES.items()
}
CONV_CASES = {
    "causal_conv, base": Case(peers=("conv1d",)),
    "causal_conv, tiny": Case(batch=2, channels=8, length=4, peers=("conv1d",)),
    "causal_conv, short, channels adjacent": replace(
        SHORT, channels_adjacent=True, peers=("conv1d",)
    ),
}


def around(recurrence):
    """The scan of a peer that gives `C · h` from tensors of shape [b, L, ...]."""

    def scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus):
        x, delta, B, C, z = (tensor.mT.float() for tensor in (u, delta, B, C, z))
        y = recurrence(x, F.softplus(delta + delta_bias), A, B, C)
        return ((y + D * x) * F.silu(z)).mT.to(u.dtype)

    return scan


@around
def loop(x, delta, A, B, C):
    h, outputs = 0, []
    for x_t, delta_t, B_t, C_t in zip(*(v.unbind(1) for v in (x, delta, B, C)), strict=True):
        h = torch.exp(delta_t[..., None] * A) * h + (delta_t * x_t)[..., None] * B_t[:, None]
        outputs.append((h * C_t[:, None]).sum(-1))
    return torch.stack(outputs, 1)


def parallel(states_from):
    @around
    def scan(x, delta, A, B, C):
        h = states_from(torch.exp(delta[..., None] * A), (delta * x)[..., None] * B[:, :, None])
        return (h @ C[..., None]).squeeze(3)

    return scan


def associative_states(decay, drive):
    from torch._higher_order_ops import associative_scan

    def combine(first, second):
        return first[0] * second[0], second[0] * first[1] + second[1]

    # The default mode has a wrong gradient (PyTorch issue 172568).
    return associative_scan(combine, (decay, drive), dim=1, combine_mode="generic")[1]


SCANS = {
    "hopgt": lambda: hopgt.selective_scan,
    LOOP: lambda: loop,
    COMPILED_LOOP: lambda: compiled(loop),
    PARALLEL: lambda: parallel(pytest.importorskip("mambapy.pscan").pscan),
    "compiled associative_scan": lambda: compiled(parallel(associative_states)),
    "mamba-ssm": lambda: pytest.importorskip("mamba_ssm").selective_scan_fn,
}


@lru_cache(1)
def problem(case):
    sizes = case.batch, case.channels, case.length, case.states
    arguments = scan_inputs(*sizes, optional=("D", "z", "delta_bias"), dtype=case.dtype)
    del arguments["return_last_state"]
    return arguments


def scan_step(case, contender, dtype=None):
    arguments = problem(case)
    # The peers in PyTorch always get their own memory order, in which they are fastest.
    if case.channels_adjacent or contender not in ("hopgt", "mamba-ssm"):
        arguments = {
            name: channels_last(x) if is_float(x) and x.dim() == 3 else x
            for name, x in arguments.items()
        }
    arguments, scan = leaves(arguments, case.device, dtype), SCANS[contender]()
    return step(lambda: scan(**arguments), [*filter(is_float, arguments.values())], case.backward)


@lru_cache(1)
def expected(case):
    return scan_step(case, "hopgt", torch.float64 if case.device == "cpu" else torch.float32)()


def work(case):
    """Forward reads the inputs and writes y. Backward reads as much, and writes their gradients.

    A state's step takes 7 operations forward and 13 backward, with an exponential counted as one.
    """
    u, inputs = problem(case)["u"], sum(x.nbytes for x in filter(is_float, problem(case).values()))
    nbytes = 3 * inputs + 2 * u.nbytes if case.backward else inputs + u.nbytes
    return Work(nbytes, (20 if case.backward else 7) * u.numel() * case.states)


@sweep("selective scan", CASES)
def test_scan(case, contender, measure):
    results = measure(scan_step(case, contender), work(case))
    assert_all_close(results, expected(case), 1e-4 if case.dtype == torch.float32 else 2e-2)


def conv1d(x, weight, bias):
    y = F.conv1d(x, weight[:, None], bias, padding=weight.size(1) - 1, groups=len(weight))
    return F.silu(y[..., : x.size(2)])


@sweep("selective scan", CONV_CASES)
def test_convolution(case, contender, measure):
    x = torch.randn(case.batch, case.channels, case.length)
    x = channels_last(x) if case.channels_adjacent else x
    inputs = [x, torch.randn(case.channels, 4), torch.randn(case.channels)]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    convolve = hopgt.ops.causal_conv if contender == "hopgt" else conv1d
    results = measure(step(lambda: convolve(*inputs), inputs), Work(5 * x.nbytes))
    assert_all_close(results, step(lambda: hopgt.reference.causal_conv(*inputs), inputs)(), 1e-4)
