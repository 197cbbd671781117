"""The scan as a part of PyTorch: autograd, compilation, autocast and errors."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hopgt
from hopgt.ops.scans.selective_scan import ScanTensors
from tests.scans.scan_cases import assert_matches_reference, leaves, results, scan_inputs
from tests.support import assert_close


@pytest.mark.parametrize("sizes", [{"transposed": True}, {"lengths": [2, 0, 3], "optional": ()}])
def test_opcheck(sizes):
    arguments = leaves(scan_inputs(forms=(2, "constant"), **sizes), "cpu")
    tensors = [arguments.get(name) for name in (*ScanTensors._fields, "cu_seqlens")]
    torch.library.opcheck(
        torch.ops.hopgt.selective_scan, (*tensors, True, False, True, "native", True)
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("packed", [False, True])
def test_compiles_once_for_all_sizes(backend, packed):
    torch.compiler.reset()
    compiled = torch.compile(hopgt.selective_scan, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in [30, 40, 9], [50, 2, 0, 70]:
            arguments = scan_inputs(
                len(lengths), 6, lengths[0], lengths=lengths if packed else None
            )
            actual = results(compiled, arguments)
            for name, expected in results(hopgt.selective_scan, arguments).items():
                assert torch.equal(actual[name], expected), name


def test_autocast_changes_nothing(float_device):
    with torch.autocast(float_device.type, torch.bfloat16):
        arguments = scan_inputs()
        arguments["delta"], arguments["B"] = arguments["delta"].bfloat16(), arguments["B"].half()
        assert assert_matches_reference(arguments, float_device)["y"].dtype == torch.float32


@pytest.mark.parametrize("output", [0, 1], ids=["y", "last state"])
def test_gradient_of_one_output_alone(float_device, output):
    arguments = leaves(scan_inputs(channels=16), float_device)
    actual, expected = (
        torch.autograd.grad(scan(**arguments)[output].sum(), arguments["delta"])[0]
        for scan in (hopgt.selective_scan, hopgt.reference.selective_scan)
    )
    assert_close(actual, expected)


def test_first_backward_equals_the_second(float_device):
    arguments = scan_inputs()
    first, second = (results(hopgt.selective_scan, arguments, float_device) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_gradient_through_vmap():
    arguments = leaves(scan_inputs(return_last_state=False, length=40), "cpu")
    u = arguments.pop("u")
    fixed = {name: x.detach() if torch.is_tensor(x) else x for name, x in arguments.items()}
    actual, expected = (
        torch.autograd.grad(torch.vmap(scan)(torch.stack([u, -u]), **fixed).square().sum(), u)[0]
        for scan in (hopgt.selective_scan, hopgt.reference.selective_scan)
    )
    assert_close(actual, expected)


def test_no_tensor_has_a_state_per_step():
    sizes = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
            return result

    arguments = scan_inputs(2, 32, 200, 16)
    with Record():
        results(hopgt.selective_scan, arguments)
    assert max(sizes) == arguments["u"].numel()


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"u": torch.ones(6, 9)}, ValueError, r"u to have shape \[b, d, L\], got \[6, 9\]"),
        ({"u": torch.ones(1, 6, 9).long()}, TypeError, "u to have dtype"),
        ({"delta": torch.ones(1, 6, 8)}, ValueError, r"delta to have shape \[1, 6, 9\]"),
        ({"A": torch.ones(6, 5).cfloat()}, TypeError, "complex A"),
        ({"A": torch.ones(5, 5)}, ValueError, r"A to have shape \[6, n\]"),
        ({"A": torch.ones(6, 5).double()}, TypeError, "A to have dtype torch.float32"),
        ({"B": None}, TypeError, "B to be a tensor"),
        ({"B": torch.ones(5)}, ValueError, r"B to have shape \[d, n\], "),
        ({"B": torch.ones(1, 9, 5)}, ValueError, r"B to have shape \[1, 5, 9\]"),
        ({"C": torch.ones(1, 4, 5, 9)}, ValueError, "groups that divides d = 6, got 4"),
        ({"C": torch.ones(1, 0, 5, 9)}, ValueError, "groups that divides d = 6, got 0"),
        ({"D": torch.ones(6, device="meta")}, ValueError, "D to be on the device of u"),
        ({"z": torch.ones(1, 9, 6)}, ValueError, "z to have shape"),
        ({"delta_bias": torch.ones(1)}, ValueError, "delta_bias to have shape"),
        ({"initial_state": torch.ones(1, 6, 5)}, ValueError, r"state to have shape \[2, 6, 5\]"),
        ({"cu_seqlens": [0, 4, 9]}, TypeError, "cu_seqlens to be a tensor"),
        ({"cu_seqlens": torch.tensor([0.0, 4, 9])}, TypeError, "cu_seqlens to have dtype"),
        ({"cu_seqlens": torch.tensor([]).long()}, ValueError, "no entries"),
        ({"cu_seqlens": torch.tensor([1, 4, 9])}, ValueError, "length, 9, got 1 to 9"),
        ({"cu_seqlens": torch.tensor([0, 4, 8])}, ValueError, "length, 9, got 0 to 8"),
        ({"cu_seqlens": torch.tensor([0, 12, 9])}, ValueError, r"decrease, got \[12, 9\]"),
        (scan_inputs(batch=2), ValueError, "batch of 1 beside cu_seqlens, got 2"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    with hopgt.use_backend(backend), pytest.raises(error, match=message):
        hopgt.selective_scan(**scan_inputs(lengths=[4, 5]) | change)
