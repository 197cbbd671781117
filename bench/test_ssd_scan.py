"""Mamba-2's scan, beside chunked matrix products in torch, and on a GPU beside mamba-ssm."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import hopgt
from bench import cases
from bench.cases import GPU_TYPES, OURS, assert_all_close, step, sweep
from bench.floor import Work

CHUNKED, MAMBA_SSM = "chunked torch", "mamba-ssm"


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    peers: tuple[str, ...] = (CHUNKED,)
    shape: tuple[int, ...] = (1, 1024, 24, 64, 128)  # Batch, length, heads, p and n.


CASES = {
    "1 × 1,024, 24 × 64, 128 states": Case(headline=True),
    "4 × 2,048, 4 × 64, 64 states": Case(shape=(4, 2048, 4, 64, 64), headline=True),
    "1 × 26,000, 2 × 32, 16 states": Case(shape=(1, 26_000, 2, 32, 16)),
    "2,000 × 5, 4 × 16, 16 states": Case(shape=(2000, 5, 4, 16, 16)),
    "3 × 333, 5 × 24, 40 states": Case(shape=(3, 333, 5, 24, 40)),
    "2 × 512, 4 × 128, 256 states": Case(shape=(2, 512, 4, 128, 256)),
    "bfloat16": Case(dtype=torch.bfloat16),
    "forward alone": Case(backward=False),
    **{
        f"GPU, {batch} × 2,048, 24 × 64, 128 states, {name}": Case(
            shape=(batch, 2048, 24, 64, 128), device="cuda", dtype=dtype, peers=(CHUNKED, MAMBA_SSM)
        )
        for batch in (1, 8)
        for name, dtype in GPU_TYPES.items()
    },
}


def chunked(x, dt, A, B, C):
    """For one group, in float32. All heads share the products with B and C."""
    length, size = x.size(1), min(x.size(1), 64)

    def cut(x):
        padding = [0, 0] * (x.dim() - 2) + [0, -length % size]
        return F.pad(x.float(), padding).unflatten(1, (-1, size))

    drive, B, C, total = (
        cut(x * dt[..., None]),
        cut(B[:, :, 0]),
        cut(C[:, :, 0]),
        cut(dt * A).cumsum(2),
    )
    gaps = total.mT[..., :, None] - total.mT[..., None, :]
    future = torch.ones(size, size, dtype=torch.bool, device=x.device).triu(1)
    y = ((C @ B.mT)[:, :, None] * gaps.masked_fill(future, -torch.inf).exp()) @ drive.transpose(
        2, 3
    )
    sent = B.mT @ (drive * (total[:, :, -1:] - total).exp()[..., None]).flatten(3)
    decays = total[:, :, -1].exp().repeat_interleave(x.size(3), 2)[:, :, None]
    states = [torch.zeros_like(sent[:, 0])]
    for decay, added in list(zip(decays.unbind(1), sent.unbind(1), strict=True))[:-1]:
        states.append(torch.addcmul(added, decay, states[-1]))
    carried = (C @ torch.stack(states, 1)).view_as(drive)
    return torch.addcmul(y.transpose(2, 3), carried, total.exp()[..., None]).flatten(1, 2)[
        :, :length
    ]


@sweep("SSD scan", CASES)
def test_scan(case, contender, measure):
    batch, length, heads, p, n = case.shape
    with torch.device(case.device):
        x, (B, C) = torch.randn(batch, length, heads, p), torch.randn(2, batch, length, 1, n)
        dt, A = torch.rand(batch, length, heads) / 10, -torch.rand(heads) - 0.5
    inputs = [
        part.clone().requires_grad_()
        for part in (x.to(case.dtype), dt, A, B.to(case.dtype), C.to(case.dtype))
    ]
    scan = hopgt.ssd_scan if contender == OURS else chunked
    if contender == MAMBA_SSM:
        module = pytest.importorskip("mamba_ssm.ops.triton.ssd_combined")
        scan = partial(module.mamba_chunk_scan_combined, chunk_size=256)
    products = (1 + 2 * case.backward) * 4 * n * x.numel()
    work = Work((2 + 3 * case.backward) * inputs[0].nbytes, *[0] * (case.device != "cpu"), products)
    results = measure(step(lambda: scan(*inputs), inputs, case.backward), work)
    is_exact = case.dtype == torch.float32 and contender != MAMBA_SSM
    assert_all_close(
        results, step(lambda: chunked(*inputs), inputs, case.backward)(), 1e-4 if is_exact else 2e-2
    )
