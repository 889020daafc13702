"""One trial of nixl_beside_ucx.py: two processes write and read scattered blocks of their tensors through NIXL.

Usage: nixl_trial.py TRIAL RESULTS, where TRIAL is a JSON object with the fields of Trial, and RESULTS is a file.
"""

import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import gpu_memory
import numpy as np

DIRECTIONS = "WRITE", "READ"


class Trial(NamedTuple):
    backend: str
    parameters: dict[str, str]
    has_thread: bool  # whether the initiator has NIXL's progress thread; the target always has
    is_expandable: bool
    has_torch: bool
    tensors: int
    blocks: int  # moved from each tensor in a round; a tensor holds twice as many
    block_bytes: int
    rounds: int


class Side:
    """One process's tensors and agent. Each block of the two sides has a number, from which its words follow."""

    def __init__(self, name: str, trial: Trial) -> None:
        self.trial, self.tensors = trial, []
        self.numbers = np.arange(trial.tensors * 2 * trial.blocks, dtype=np.uint64).reshape(trial.tensors, -1)
        self.numbers += np.uint64(self.numbers.size if name == "target" else 0)
        size = 2 * trial.blocks * trial.block_bytes
        allocate = self.choose_allocator()
        self.bases = [allocate(size) for _ in range(trial.tensors)]
        for base, numbers in zip(self.bases, self.numbers, strict=True):
            gpu_memory.write(base, self.words_of(numbers))

        from nixl._api import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(
            name, nixl_agent_config(backends=[], enable_prog_thread=trial.has_thread or name == "target")
        )
        self.agent.create_backend(trial.backend, trial.parameters)
        self.agent.register_memory([(base, size, 0, "") for base in self.bases], "VRAM")

    def choose_allocator(self) -> Callable[[int], int]:
        gpu_memory.start_cuda()
        if not self.trial.has_torch:
            return gpu_memory.ExpandableSegment().allocate if self.trial.is_expandable else gpu_memory.allocate
        import torch

        def allocate(size: int) -> int:
            self.tensors.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
            return self.tensors[-1].data_ptr()

        return allocate

    def words_of(self, numbers: np.ndarray) -> np.ndarray:
        words = self.trial.block_bytes // 8
        return numbers[:, None] * np.uint64(words) + np.arange(words, dtype=np.uint64)

    def holds(self, numbers: np.ndarray) -> bool:
        expected = zip(self.bases, map(self.words_of, numbers), strict=True)
        return all((gpu_memory.read(base, words) == words).all() for base, words in expected)

    def prepare_list(self, agent_name: str, bases: list[int]) -> Any:
        trial = self.trial
        offsets = np.arange(2 * trial.blocks, dtype=np.uint64) * np.uint64(trial.block_bytes)
        starts = (np.array(bases, np.uint64)[:, None] + offsets).ravel()
        rows = np.stack([starts, np.full_like(starts, trial.block_bytes), np.zeros_like(starts)], axis=1)
        return self.agent.prep_xfer_dlist(agent_name, rows, "VRAM")


def run_target(pipe: Connection, trial: Trial) -> None:
    side = Side("target", trial)
    pipe.send((side.agent.get_agent_metadata(), side.bases, side.numbers))
    for _ in DIRECTIONS:
        while not pipe.poll(0.001):
            side.agent.get_new_notifs()
        pipe.send(side.holds(pipe.recv()))


def run_initiator(trial: Trial, results: Path) -> None:
    """Adds each direction's median seconds to `results`, once the bytes have been checked."""
    spawn = multiprocessing.get_context("spawn")
    pipe, target_pipe = spawn.Pipe()
    target = spawn.Process(target=run_target, args=(target_pipe, trial), daemon=True)
    target.start()
    target_pipe.close()
    side = Side("initiator", trial)
    metadata, bases, their_numbers = pipe.recv()
    agent, our_numbers = side.agent, side.numbers
    ours = side.prepare_list("NIXL_INIT_AGENT", side.bases)
    theirs = side.prepare_list(agent.add_remote_agent(metadata), bases)
    random, firsts = np.random.default_rng(1), np.arange(trial.tensors)[:, None] * 2 * trial.blocks
    medians: dict[str, float] = {}

    for direction in DIRECTIONS:
        times: list[float] = []
        # The first round connects and imports, and is not counted.
        while len(times) < 2 or (len(times) < trial.rounds and sum(times[1:]) < 2):
            near, far = (random.permutation(2 * trial.blocks)[: trial.blocks] for _ in range(2))
            near_indices, far_indices = ((firsts + ids).ravel().astype(np.int32) for ids in (near, far))
            begun = time.perf_counter()
            handle = agent.make_prepped_xfer(direction, ours, near_indices, theirs, far_indices, notif_msg=b"done")
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            agent.release_xfer_handle(handle)
            times.append(time.perf_counter() - begun)
            assert state == "DONE", f"the transfer ended as {state}"
            if direction == "READ":
                our_numbers[:, near] = their_numbers[:, far]
            else:
                their_numbers[:, far] = our_numbers[:, near]
        pipe.send(their_numbers)
        assert side.holds(our_numbers) and pipe.recv(), f"wrong bytes after a {direction}"
        medians[direction] = median(times[1:])
        results.write_text(json.dumps(medians))

    if trial.backend == "UCX":
        target.kill()
        os._exit(0)  # that backend can crash in its teardown
    target.join()
    assert target.exitcode == 0, f"the target ended with status {target.exitcode}"


if __name__ == "__main__":
    run_initiator(Trial(**json.loads(sys.argv[1])), Path(sys.argv[2]))
