"""Whole programs: the examples, the GPU cases on the mock CUDA driver, the benchmark and the command."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# The folder of gpu_memory.py
GPU_HELPERS = HERE.parents[2] / "tests/cuda/bundle"


def run(*arguments, **variables):
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | variables, text=True, timeout=240)


def run_on_mock_driver(*arguments):
    path = os.pathsep.join([str(GPU_HELPERS), *filter(None, [os.environ.get("PYTHONPATH")])])
    run(*arguments, LD_LIBRARY_PATH=os.environ["MCAX_TEST_DRIVER"], PYTHONPATH=path)


def test_prefill_and_decode():
    assert run(HERE.parent / "examples/prefill_decode.py").splitlines() == [
        "request 1: 1280 pages by smcuda:mapped",
        "request 2: RevokedError",
        "the prefill process is lost",
        "request 3: PeerLostError",
        "request 3: 2560 pages by smcuda:mapped",
    ]


def test_publish_weights():
    assert run(HERE.parent / "examples/publish_weights.py").count("answer matches") == 3


def test_unequal_tensor_parallelism():
    assert run(HERE.parent / "examples/tensor_parallel.py", "2", "3").splitlines() == [
        "heads 0 to 1: right, from 1 of the ranks",
        "heads 2 to 4: right, from 2 of the ranks",
        "heads 5 to 7: right, from 1 of the ranks",
    ]


def test_asyncio_and_aborts():
    assert run(HERE.parent / "examples/async_decode.py").splitlines() == [
        "32 of 32 requests were read",
        "request 32, by smcuda:copy: aborted at its deadline",
        "8 of 8 later requests were read",
        "the aborted request's pages were left alone",
    ]


@pytest.mark.parametrize(
    "case",
    [
        "pages_and_messages",
        "after_a_stream",
        "after_the_interfaces_stream",
        "refusals",
        "without_accelerator",
        "by_dlpack",
        "unclaimed_memory",
        "pinned_memory",
        "eighty_layers_in_one_launch",
        "dlpack_producers_stream",
        "torch_current_stream",
        "after_another_gpus_default_stream",
    ],
)
def test_gpu_buffers(case):
    run_on_mock_driver(HERE / "on_gpu.py", case)


def test_torch_allocators():
    run_on_mock_driver(HERE / "torch_allocators.py")


def test_benchmark():
    assert (
        len(re.findall(r"^.+: [\d.]+ .s, and [\d.]+ .s ", run(HERE.parent / "benchmark/compare.py", "--quick"), re.M))
        == 3
    )


def test_engine_benchmark():
    output = run(HERE.parent / "benchmark/engine.py", "--rounds=2", "--layer-pages=8")
    assert len(re.findall(r"^.+: [\d.]+ times$", output, re.M)) == 8


def test_command():
    assert "smcuda" in run("-m", "mcax", "info")
