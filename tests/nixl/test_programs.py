"""Real programs, unpatched, under the launcher. This needs an interpreter that also has PyTorch, Ray and Transformers.

The tests that are marked `full` need vLLM, LMCache and SGLang too.
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from agents import FULL

PROGRAMS = Path(__file__).with_name("programs")
EXAMPLES = Path(__file__).parents[2] / "contrib/nixl/examples"
OFFLINE = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # or actors starve on a busy machine
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
}


def run(*command, **env):
    """Returns what it prints. It leaves no process behind."""
    process = subprocess.Popen(
        command, env=os.environ | OFFLINE | env, stdout=subprocess.PIPE, text=True, process_group=0
    )
    try:
        output = process.communicate(timeout=1200)[0]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    print(output)
    assert process.returncode == 0
    return output


def launch(folder, *arguments, **env):
    return run("mcax", "nixl", "--counters", folder, "python", *arguments, **env)


def total(folder, name):
    return sum(json.loads(file.read_text())[name] for file in folder.glob("*.json"))


def moved(output):
    return int(re.search(r"^moved (\d+)$", output, re.M)[1])


@pytest.mark.parametrize(("env", "btl"), [({}, "smcuda"), ({"MCAX_BTL": "^smcuda"}, "tcp")], ids=["smcuda", "tcp"])
def test_the_prefill_and_decode_example(tmp_path, env, btl):
    output = launch(tmp_path, EXAMPLES / "kv_cache.py", "--model", "distilbert/distilgpt2", **env)
    paths = [path for file in tmp_path.glob("*.json") for path in json.loads(file.read_text())["bytes_by_path"]]
    assert {path.partition(":")[0] for path in paths} == {btl}
    assert "is called Marlowe" in output.partition("The cat ")[2] and "writes the same tokens" in output
    assert total(tmp_path, "bytes_read") == int(re.search(r"Read (\d+) bytes", output)[1]) > 0


def test_the_ray_example(tmp_path):
    steps = re.findall(r"each worker read (\d+) bytes, .* weights (\w+)", launch(tmp_path, EXAMPLES / "ray_weights.py"))
    (size, first), (_, second) = steps
    assert first != second
    # Ray kills its actors, which may not have written the counts of their last second.
    assert total(tmp_path, "bytes_read") in [reads * int(size) for reads in (2, 3, 4)]


def test_many_ray_objects_leave_memory_and_descriptors_flat(tmp_path):
    environment = run("mcax", "nixl", "--counters", tmp_path, "--env", "ray")
    output = run("python", PROGRAMS / "ray_objects.py", "2000" if FULL else "500", environment)
    assert total(tmp_path, "bytes_read") == moved(output)


@pytest.mark.full
@pytest.mark.parametrize("backend", [(), ("MCAX",)], ids=["alias", "by_name"])
def test_vllm(tmp_path, backend):
    output = launch(tmp_path, PROGRAMS / "vllm_pair.py", *backend)
    assert total(tmp_path, "bytes_read") == moved(output)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["UCX", "MCAX"])
def test_lmcache(tmp_path, backend):
    output = launch(tmp_path, PROGRAMS / "lmcache_pair.py", backend)
    assert total(tmp_path, "bytes_written") == moved(output)


@pytest.mark.full
@pytest.mark.parametrize("env", [{}, {"SGLANG_DISAGGREGATION_NIXL_BACKEND": "MCAX"}], ids=["alias", "by_name"])
def test_sglang(tmp_path, env):
    output = launch(tmp_path, PROGRAMS / "sglang_pair.py", **env)
    assert total(tmp_path, "bytes_written") == moved(output)


# ---- Releases of NIXL that import PyTorch ----


def with_release(release):
    return os.environ | {"PYTHONPATH": f"{os.environ['MCAX_TEST_NIXL_RELEASES']}/{release}"}


def test_a_nixl_with_another_layout_is_refused_by_name(tmp_path, launched):
    command = [sys.executable, "-m", "mcax", "nixl", "touch", tmp_path / "ran"]
    refused = subprocess.run(command, env=with_release("0.10.1"), capture_output=True, text=True)
    assert refused.returncode == 1 and not (tmp_path / "ran").exists()
    assert re.search(r"NIXL 0\.10\.1 .* has another layout.*pip install", refused.stderr)

    # The environment of another NIXL, as after a downgrade: the plugin itself refuses, and the program lives.
    program = "from nixl._api import nixl_agent; print('backends:', list(nixl_agent('a').backends))"
    env = with_release("0.10.1") | launched
    refused = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert refused.returncode in (0, 1) and "backends: ['UCX']" not in refused.stdout
    assert re.search(r"refusing to load the plugin: NIXL 0\.10\.1 .*`mcax nixl`", refused.stderr)
