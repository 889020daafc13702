"""Whole programs: the examples, the GPU cases on the mock CUDA driver, the benchmark and the command."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def run(*arguments, **variables):
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | variables, text=True, timeout=240)


def test_prefill_and_decode():
    assert run(HERE.parent / "examples/prefill_decode.py").splitlines() == [
        "request 1: 1280 pages by smcuda:mapped",
        "request 2: RevokedError",
        "the prefill process is lost",
        "request 3: PeerLostError",
        "request 3: 2560 pages by smcuda:mapped",
    ]


def test_publish_weights():
    assert run(HERE.parent / "examples/publish_weights.py").count("2 of 2 workers") == 3


@pytest.mark.parametrize(
    "case",
    [
        "pages_and_messages",
        "after_a_stream",
        "after_the_interfaces_stream",
        "refusals",
        "without_accelerator",
        "by_dlpack",
    ],
)
def test_gpu_buffers(case):
    run(HERE / "on_gpu.py", case, LD_LIBRARY_PATH=os.environ["MCAX_TEST_DRIVER"])


def test_benchmark():
    assert len(re.findall(r"^.+: [\d.]+ .s, and [\d.]+ .s ", run(HERE.parent / "benchmark/compare.py"), re.M)) == 3


def test_command():
    assert "smcuda" in run("-m", "mcax", "info")
