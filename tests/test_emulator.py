"""The emulator computes what a GPU would, and notices what a GPU would not forgive."""

import os
import subprocess
import sys

import pytest
import torch

from tests import emulator
from tests.support import ROOT

THREAD = torch.arange(64)
# Its fake stacks cannot follow the emulator's fibers, and Python frees little at exit.
SANITIZER = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}


def run_sample(name, variant="plain"):
    program = emulator.build(f"samples_{variant}")
    return subprocess.run([program, name], capture_output=True, text=True, env=SANITIZER)


def output_of(name):
    return torch.tensor([int(word) for word in run_sample(name).stdout.split()]).view(4, 64)


def test_shuffles():
    picked, up, down, flipped = output_of("shuffles")
    assert picked.equal(THREAD // 8 * 8 + 3)
    assert up.equal(THREAD - 3 * (THREAD % 16 >= 3))
    assert down.equal(THREAD + 3 * (THREAD % 16 < 13))
    assert flipped.equal(THREAD ^ 5)


def test_votes_leave_out_other_masks_and_finished_threads():
    ballots, sums, counts, _ = output_of("votes")[:, :40].tolist()
    assert ballots == [0b1000000100] * 32 + [0b100] * 8
    assert sums == [240, 256] * 16 + [140, 144] * 4
    assert counts == [10] * 40


def test_a_missing_barrier_gives_a_wrong_result():
    assert output_of("barrier")[0].equal(63 - THREAD)
    assert (output_of("no_barrier")[0] == -1).sum() == 32


@pytest.mark.parametrize(
    ("name", "variant", "message"),
    [
        ("deadlock", "plain", "deadlock"),
        ("wrong_mask", "plain", "missing from its own mask"),
        ("mixed_operations", "plain", "different operations"),
        ("tall_grid", "plain", "invalid grid size"),
        ("large_block", "plain", "invalid block size"),
        ("large_shared", "plain", "too much shared memory"),
        ("default_stream", "plain", "not the current stream"),
        ("past_global", "sanitized", "heap-buffer-overflow"),
        ("past_shared", "sanitized", "heap-buffer-overflow"),
        ("misaligned", "sanitized", "misaligned address"),
    ],
)
def test_faults_are_reported(name, variant, message):
    result = run_sample(name, variant)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.slow
def test_cuda_kernels_pass_their_tests_under_the_sanitizers():
    emulator.build("sanitized")
    # The sanitizer must load first, and find the C++ runtime already there.
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-k=emulated", "-m=not slow"],
        check=True,
        cwd=ROOT,
        env={**os.environ, **SANITIZER, "LD_PRELOAD": " ".join(libraries)},
    )
