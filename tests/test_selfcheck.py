import re

import pytest
import torch

from hopgt import _native, selfcheck
from hopgt._native import baseline
from hopgt.cli import main
from hopgt.ops.backend import CUDA_OPERATORS


@pytest.fixture(autouse=True)
def _without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def test_every_instruction_set_and_operator_is_reported(capsys):
    default = _native.cpu
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert re.findall(r"C\+\+, (\w+)", output) == _native.INSTRUCTION_SETS
    for name in selfcheck.CASES:
        assert len(re.findall(f"{name} +ok", output)) >= len(_native.INSTRUCTION_SETS)
    assert _native.cpu is default


def test_search_cases_pass_on_the_cuda_kernels(cuda_device):
    for name in selfcheck.CASES.keys() & CUDA_OPERATORS:
        results = selfcheck.CASES[name](selfcheck.Draw(cuda_device, torch.float32))
        assert selfcheck.largest_error(name, results) <= selfcheck.TOLERANCE


def _wrong_relation(kernel):
    return lambda *arguments: (kernel(*arguments), arguments[3][:1].add_(1))


def _nan(kernel):
    return lambda *arguments: (kernel(*arguments), arguments[1][-1][:1].fill_(torch.nan))


def _crash(kernel):
    return lambda *arguments: 1 / 0


@pytest.mark.parametrize(
    ("kernel", "damage", "line"),
    [
        ("fill_relations", _wrong_relation, "hop_partition +FAILED +relative error inf"),
        ("sets_forward", _nan, "edge_attention +FAILED +relative error nan"),
        ("count_hops", _crash, "hop_partition +FAILED +ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_fails_its_own_back_end_only(monkeypatch, capsys, kernel, damage, line):
    monkeypatch.setattr(baseline, kernel, damage(getattr(baseline, kernel)))
    assert main(["check"]) == 1
    assert len(re.findall(line, capsys.readouterr().out)) == 1
