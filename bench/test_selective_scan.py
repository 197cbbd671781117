"""The scan and the Mamba block, forward and backward, beside their peers."""

import pytest
import torch
import torch.nn.functional as F

import hopgt
from bench.floor import Work
from tests.scan_cases import leaves, scan_inputs
from tests.support import assert_close

STATES = 16
SIZES = {"batched": (4, 256, 2048), "long": (1, 128, 26128), "short": (4057, 128, 5)}  # b, d, L
GPU_SIZES = SIZES | {"language model": (4, 1536, 2048), "a million short": (2**20, 16, 5)}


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

    return associative_scan(combine, (decay, drive), dim=1)[1]


SCANS = {
    "hopgt": lambda: hopgt.selective_scan,
    "loop": lambda: loop,
    "compiled loop": lambda: torch.compile(loop, dynamic=False),
    "mambapy": lambda: parallel(pytest.importorskip("mambapy.pscan").pscan),
    "compiled associative_scan": lambda: torch.compile(parallel(associative_states), dynamic=False),
    "mamba-ssm": lambda: pytest.importorskip("mamba_ssm").selective_scan_fn,
}


def training_step(function, arguments, tensors, upstream):
    def step():
        y = function(**arguments)
        return y, *torch.autograd.grad(y, tensors, upstream)

    return step


def scan_problem(sizes, transposed, device, dtype):
    """The values do not depend on the memory order."""
    torch.manual_seed(0)
    options = {"optional": ("D", "z", "delta_bias"), "dtype": dtype, "transposed": transposed}
    arguments = leaves(scan_inputs(*sizes, STATES, **options), device)
    del arguments["return_last_state"]
    tensors = [x for x in arguments.values() if torch.is_tensor(x)]
    return arguments, tensors, arguments["z"].detach().clone()


def time_scan(measure, case, contender, sizes, transposed, device="cpu", dtype=torch.float32):
    case = f"scan, {case}, {'channels' if transposed else 'time'} adjacent"
    # The peers in PyTorch always get their own memory order, in which they are fastest.
    order = transposed or contender not in ("hopgt", "mamba-ssm")
    arguments, tensors, _ = problem = scan_problem(sizes, order, device, dtype)
    # Forward reads the inputs and writes y. Backward reads as much, and writes their gradients.
    # A state's step takes 7 operations forward and 13 backward, with an exponential counted as one.
    nbytes = 3 * sum(x.nbytes for x in tensors) + 2 * arguments["u"].nbytes
    work = None if device == "cpu" else Work(nbytes, 20 * arguments["u"].numel() * STATES)
    results = measure(case, contender, training_step(SCANS[contender](), *problem), work)
    if contender != "hopgt":
        ours = training_step(
            hopgt.selective_scan, *scan_problem(sizes, transposed, device, dtype)
        )()
        for actual, expected in zip(ours, results, strict=True):
            assert_close(actual, expected, 1e-4 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("contender", ["hopgt", "loop", "compiled loop", "mambapy"])
@pytest.mark.parametrize("transposed", [False, True], ids=["time", "channels"])
@pytest.mark.parametrize("case", SIZES)
def test_scan(measure, case, transposed, contender):
    if contender == "compiled loop" and case != "short":
        pytest.skip("the compiler unrolls every step")
    time_scan(measure, case, contender, SIZES[case], transposed)


@pytest.mark.parametrize(
    "contender", ["hopgt", "mambapy", "compiled associative_scan", "mamba-ssm"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", GPU_SIZES)
def test_scan_on_gpu(measure, gpu, case, dtype, contender):
    time_scan(measure, f"{case}, {dtype}, GPU", contender, GPU_SIZES[case], False, gpu, dtype)


def transformers_block(width):
    mamba = pytest.importorskip("transformers.models.mamba.modeling_mamba")
    # Its default, a loop that indexes each step, takes time quadratic in L in backward.
    return mamba.MambaMixer(mamba.MambaConfig(hidden_size=width, use_mambapy=True), 0)


def mambapy_block(width):
    mamba = pytest.importorskip("mambapy.mamba")
    return mamba.MambaBlock(mamba.MambaConfig(d_model=width, n_layers=1))


BLOCKS = {"hopgt": hopgt.nn.Mamba, "transformers": transformers_block, "mambapy": mambapy_block}


def time_block(measure, case, contender, device):
    batch, channels, length = SIZES[case]
    ours = hopgt.nn.Mamba(channels // 2, device=device)
    block = BLOCKS[contender](channels // 2).to(device)
    block.load_state_dict(ours.state_dict())
    x = torch.randn(batch, length, channels // 2, device=device, requires_grad=True)
    upstream = torch.randn_like(x)

    def step(module):
        return training_step(lambda: module(x), {}, [x, *module.parameters()], upstream)

    # Each matrix is in one product forward and two backward.
    weights = sum(w.numel() for name, w in ours.named_parameters() if name.endswith("proj.weight"))
    flops = batch * length * (6 * weights + 20 * channels * STATES)
    work = None if device == "cpu" else Work(5 * x.nbytes, flops)
    results = measure(f"Mamba block, {case}, {device}", contender, step(block), work)
    for actual, expected in zip(step(ours)()[:2], results[:2], strict=True):
        assert_close(actual, expected, 1e-4 if device == "cpu" else 2e-3)  # cuDNN uses TF32.


@pytest.mark.parametrize("contender", BLOCKS)
@pytest.mark.parametrize("case", SIZES)
def test_block(measure, case, contender):
    time_block(measure, case, contender, "cpu")


@pytest.mark.parametrize("contender", BLOCKS)
@pytest.mark.parametrize("case", SIZES)
def test_block_on_gpu(measure, gpu, case, contender):
    time_block(measure, case, contender, gpu)
