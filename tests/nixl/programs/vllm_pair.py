"""vllm_pair.py [BACKEND]: a prefill and a decode server of vLLM's, started as docs/nixl.md says, on the CPU.

It prints the size of the KV cache, and exits with 0 only if the decoder, given that cache, writes the same tokens as
one engine alone. vLLM's own count of bytes would pass even if nothing moved.
"""

import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

MODEL = "distilbert/distilgpt2"
TEXT = "The secret number is 23757. " + "The grass is green and the sky is blue. " * 20 + "The secret number is"
BYTES = 2 * 128 * 6 * 2 * 12 * 64 * 4  # two blocks of 128 tokens, 6 layers, K and V, 12 heads of 64 floats
PREFILL, DECODE = 8100, 8200
ON_THE_CPU = (
    *("--enforce-eager", "--dtype=float32", "--max-model-len=1024", f"--kv-cache-memory-bytes={256 << 20}"),
    *("--no-enable-prefix-caching", '--compilation-config={"custom_ops": ["none"]}'),
)


def serve(role, port):
    config = {"kv_connector": "NixlConnector", "kv_role": role}
    if sys.argv[1:]:
        config["kv_connector_extra_config"] = {"backends": sys.argv[1:]}
    env = os.environ | {
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 1),
        "PYTHONPATH": str(Path(__file__).with_name("vllm-cpu-platform")),
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    command = ["vllm", "serve", MODEL, "--port", str(port), "--kv-transfer-config", json.dumps(config), *ON_THE_CPU]
    return subprocess.Popen(command, env=env, stdout=sys.stderr)


def ask(port, path, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=300) as response:
        return response.read().decode()


def complete(port, tokens, params=None):
    body = {"prompt": TEXT, "max_tokens": tokens, "temperature": 0, "return_token_ids": True}
    return json.loads(ask(port, "/v1/completions", body | {"kv_transfer_params": params}))


def metric(port, name, label=""):
    return sum(map(float, re.findall(rf"^vllm:{name}{{.*{label}.*}} (\S+)$", ask(port, "/metrics"), re.M)))


def is_up(port):
    assert all(server.poll() is None for server in servers), "a server has exited"
    with suppress(OSError):
        return ask(port, "/health") is not None


servers = [serve("kv_producer", PREFILL), serve("kv_consumer", DECODE)]
try:
    while not (is_up(PREFILL) and is_up(DECODE)):
        time.sleep(1)
    alone = complete(PREFILL, 8)["choices"][0]
    params = complete(PREFILL, 1, {"do_remote_decode": True})["kv_transfer_params"]
    assert metric(PREFILL, "kv_cache_usage_perc") > 0
    decoded = complete(DECODE, 8, params)["choices"][0]
    assert decoded["token_ids"] == alone["token_ids"] and "23757" in decoded["text"], (decoded, alone)
    assert metric(DECODE, "prompt_tokens_by_source_total", "external_kv_transfer") > 200
    assert metric(DECODE, "prompt_tokens_by_source_total", "local_compute") <= 1, "the decoder did its own prefill"

    complete(PREFILL, 2)  # it collects the notification, which frees the blocks, only in a step
    assert metric(PREFILL, "kv_cache_usage_perc") == metric(PREFILL, "nixl_num_kv_expired_reqs_total") == 0
    time.sleep(3)  # vLLM kills its engines, so their counters are those of the latest second
    print("moved", BYTES)
finally:
    for server in servers:
        server.terminate()
    for server in servers:
        server.wait()
