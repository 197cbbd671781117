"""hopgt works with a torch that has dropped a private name, and keeps all of them in one file."""

import re
from pathlib import Path

import pytest
import torch

import hopgt
from hopgt import private


def test_no_other_file_uses_one():
    package = Path(hopgt.__file__).parent
    uses = [
        x.name
        for x in package.rglob("*.py")
        if re.search(r"torch(\.\w+)*\._[a-zA-Z]", x.read_text())
    ]
    assert uses == ["private.py"]


@pytest.mark.parametrize("has_strategies", [True, False])
def test_compiling_leaves_an_eager_function_and_its_callees_alone(monkeypatch, has_strategies):
    if not has_strategies:
        monkeypatch.delattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy")
    traced = []

    def callee(x):
        traced.append(torch.compiler.is_compiling())
        return x.cos()

    operator = private.eager(lambda x: callee(x.sin()))
    torch.compiler.reset()
    x = torch.ones(2)
    assert torch.equal(torch.compile(lambda: operator(x + 0) + 0, backend="eager")(), x.sin().cos())
    assert traced == [False]


def test_a_module_without_the_tables_of_hooks_counts_as_hooked():
    module = torch.nn.Identity()
    assert not private.has_hooks(module)
    del module._forward_hooks
    assert private.has_hooks(module)
