"""Moves a KV cache's blocks between two processes' GPU tensors through NIXL, by mcax's backend and by NIXL's UCX one.

Usage: nixl_beside_ucx.py [--untimed]

Each trial is a pair of fresh processes that write and read scattered blocks, and then check every byte of both sides.
The tensors are PyTorch's where it sees a GPU, and otherwise come from the driver. Only a failure of mcax's backend
fails the program. With --untimed, as on the mock driver, the counts are small and no time is printed.
"""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

TENSORS, BLOCK_BYTES = 160, 4096
PLAIN, EXPANDABLE = MEMORIES = "cudaMalloc", "expandable segments"
AIM = 5
TRIAL_SECONDS, TOTAL_SECONDS = 40, 180


class Contender(NamedTuple):
    name: str
    backend: str
    parameters: dict[str, str]
    variables: dict[str, str]
    has_thread: bool = False


MCAX = Contender("mcax", "MCAX", {}, {}, has_thread=True)
# UCX reads by CUDA IPC only where it finds NVLink, unless told to, and error handling rules out some of its transports.
_LEAN, _IPC = {"ucx_error_handling_mode": "none"}, {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
_LISTS = _IPC | {"NIXL_UCX_SGL_ENABLE": "true"}  # hands UCX all descriptors at once, for one cuMemcpyBatchAsync
UCX_SETTINGS = (
    Contender("UCX with lists", "UCX", _LEAN, _LISTS),
    Contender("UCX with IPC reads", "UCX", _LEAN, _IPC),
    Contender("UCX with lists and 4 threads", "UCX", _LEAN | {"num_threads": "4"}, _LISTS),
    Contender("UCX by default", "UCX", {}, {}, has_thread=True),
)


def report(text: str) -> None:
    print(f"result: {text}", flush=True)


def run_python(code: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


class Trials:
    def __init__(self, is_timed: bool) -> None:
        self.is_timed, self.deadline = is_timed, time.monotonic() + TOTAL_SECONDS
        self.blocks, self.rounds = (625, 11) if is_timed else (2, 2)
        # PyTorch cannot run on the mock driver.
        self.has_torch = is_timed and run_python("import torch; torch.zeros(1, device='cuda')").returncode == 0
        launcher = ["mcax", "nixl", "--no-alias", "--python", sys.executable, "--env", "ray"]
        self.plugin_variables = json.loads(subprocess.check_output(launcher))["env_vars"]

    def run(self, contender: Contender, memory: str) -> dict[str, float]:
        """Returns the seconds for each direction that worked, and reports the outcome."""
        title, seconds = f"{memory}, {contender.name}", min(TRIAL_SECONDS, self.deadline - time.monotonic())
        if seconds < 10:
            report(f"{title}: not run, since the earlier trials used up the {TOTAL_SECONDS} s")
            return {}
        trial = {
            "backend": contender.backend,
            "parameters": contender.parameters,
            "has_thread": contender.has_thread,
            "is_expandable": memory == EXPANDABLE,
            "has_torch": self.has_torch,
            "tensors": TENSORS,
            "blocks": self.blocks,
            "block_bytes": BLOCK_BYTES,
            "rounds": self.rounds,
        }
        variables = contender.variables | {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{memory == EXPANDABLE}"}
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "results")
            results.write_text("{}")
            if contender is MCAX:
                variables |= self.plugin_variables | {"NIXL_MCAX_COUNTERS": folder, "MCAX_REQUIRE_DIRECT": "true"}
            failure = self.run_processes([json.dumps(trial), str(results)], variables, seconds)
            times = json.loads(results.read_text())
            counters = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]

        parts = [f"{key} {f'{1e3 * value:.2f} ms' if self.is_timed else 'done'}" for key, value in times.items()]
        parts += [f"by {path}" for agent in counters for path in agent["bytes_by_path"]]
        report(f"{title}: {', '.join([*parts, f'FAILED: {failure}' if failure else 'every byte is right'])}")
        if failure and contender is MCAX:
            return {}
        return times

    @staticmethod
    def run_processes(arguments: list[str], variables: dict[str, str], seconds: float) -> str | None:
        """Returns why the trial failed, or None. Its processes are a group of their own, which ends with it."""
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            command = [sys.executable, Path(__file__).with_name("nixl_trial.py"), *arguments]
            child = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log, process_group=0)
            status = None
            try:
                with suppress(subprocess.TimeoutExpired):
                    status = child.wait(seconds)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            log.seek(0)
            output = log.read()
        print(output[:5000])  # UCX can repeat a message without end
        if status is None:
            return f"it did not finish in {seconds:.0f} s"
        if status == 0:
            return None
        # The first error of NIXL, UCX or Python is the cause. A crash in the teardown often follows it.
        cause = re.search(r"(?:^E\d{4} .*?\] |UCX +ERROR |^(?=[\w.]+Error))(.+)", output, re.MULTILINE)
        return cause[1] if cause else f"it ended with status {status}"


def compare(trials: Trials) -> bool:
    """Returns whether mcax's backend worked. Its trials come first, and then UCX's most promising settings."""
    source = "PyTorch" if trials.has_torch else "the driver"
    report(f"NIXL, {TENSORS * trials.blocks:,} blocks of {BLOCK_BYTES} bytes over {TENSORS} tensors from {source}:")
    ours = {memory: trials.run(MCAX, memory) for memory in MEMORIES}
    theirs: dict[str, dict[str, dict[str, float]]] = {memory: {} for memory in MEMORIES}
    for memory in MEMORIES:
        for contender in UCX_SETTINGS if trials.is_timed or memory == PLAIN else UCX_SETTINGS[1:2]:
            theirs[memory][contender.name] = trials.run(contender, memory)

    for memory in MEMORIES:
        for direction, seconds in ours[memory].items():
            rivals = [(times[direction], name) for name, times in theirs[memory].items() if direction in times]
            if not rivals:
                report(f"{memory}, {direction}: no comparison, since UCX worked with none of its settings")
            elif trials.is_timed:
                best, name = min(rivals)
                report(f"{memory}, {direction}: mcax is {best / seconds:.1f} times as fast as {name} (aim: {AIM})")
    return all(ours.values())


def main() -> int:
    version = "{}.{}".format(*sys.version_info)
    if sys.version_info < (3, 11):  # noqa: UP036
        print(f"skipped: python3 is Python {version}, and this needs 3.11")
    elif not importlib.util.find_spec("nixl"):
        print(f"skipped: there is no NIXL for Python {version}; build the bundle with --python {version}")
    elif (imported := run_python("import nixl._api")).returncode:
        print(f"skipped: NIXL cannot be imported: {imported.stderr.strip().rpartition(os.linesep)[2]}")
    else:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("out of time"))  # ends the trial's processes too
        return 0 if compare(Trials(is_timed=sys.argv[1:] != ["--untimed"])) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
