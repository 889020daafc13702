"""Compares the package's speed with the C API and with multiprocessing.Pipe. It needs a C compiler, `cc`.

The variants of a case alternate between the same two processes, so that a change in the machine's load affects all
alike. With the argument --quick, each runs only once, which shows that the benchmark works but measures nothing.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from timing import time_alternately

import mcax

POOL_BYTES, PAGE_BYTES, PAGES, PINGS = 256 << 20, 4096, 8192, 2000
TAG_PING, TAG_CASE = range(2)


class Side:
    def __init__(self, library: str, pipe: Connection, core: int) -> None:
        os.sched_setaffinity(0, {core})
        self.pipe, self.ctx, self.c = pipe, mcax.Context(), ctypes.CDLL(library)
        self.c.start.restype = ctypes.c_char_p
        self.pool = np.frombuffer(self.ctx.alloc(POOL_BYTES), np.uint8)
        self.array = np.full(POOL_BYTES, core + 1, np.uint8)
        self.pool[:] = core + 1
        pipe.send((self.ctx.register(self.pool).key, self.c.start()))
        key, c_address = pipe.recv()
        self.remote = self.ctx.attach(key)
        self.c.attach(key.encode())
        self.c.connect_to(c_address)

    def request_case(self, case: str) -> None:
        self.ctx.send(self.remote.owner, case.encode(), TAG_CASE)

    def ping_pong(self, begins: bool) -> None:
        ctx, peer, word = self.ctx, self.remote.owner, bytearray(8)
        for _ in range(PINGS):
            if begins:
                ctx.send(peer, word)
            ctx.recv_into(word, TAG_PING, peer)
            if not begins:
                ctx.send(peer, word)


def follow(library: str, pipe: Connection, core: int) -> None:
    side = Side(library, pipe, core)
    cases: dict[bytes, Callable[[], object]] = {
        b"ping": partial(side.ping_pong, False),
        b"ping in C": partial(side.c.ping_pong, False, PINGS),
        b"array": partial(side.ctx.send, side.remote.owner, side.array),
        b"array by pipe": partial(pipe.send_bytes, side.array),
    }
    while case := side.ctx.recv(TAG_CASE).data:
        cases[case]()


def lead(side: Side, is_quick: bool) -> None:
    def with_follower(case: str, work: Callable[[], object]) -> Callable[[], object]:
        def run() -> None:
            side.request_case(case)
            work()

        return run

    ours, theirs = (np.random.default_rng(seed).permutation(POOL_BYTES // PAGE_BYTES)[:PAGES] for seed in (1, 2))
    spans = np.stack([ours, theirs, np.ones_like(ours)], axis=1) * PAGE_BYTES
    python, c = time_alternately(
        1 if is_quick else 400,
        partial(side.remote.get_pages, side.pool, ours, theirs, PAGE_BYTES),
        partial(side.c.get_pages, side.pool.ctypes, spans.ctypes, ctypes.c_size_t(PAGES)),
    )
    print(f"{PAGES} pages of 4 KiB: {python:.0f} us, and {c:.0f} us in C: {100 * (python / c - 1):+.1f}%")

    times = time_alternately(
        1 if is_quick else 40,
        with_follower("ping", partial(side.ping_pong, True)),
        with_follower("ping in C", partial(side.c.ping_pong, True, PINGS)),
    )
    python, c = (spent / PINGS / 2 for spent in times)
    print(f"8 bytes, each way: {python:.2f} us, and {c:.2f} us in C: {python - c:+.2f} us")

    python, pipe = time_alternately(
        1 if is_quick else 3,
        with_follower("array", partial(side.ctx.recv_into, side.array)),
        with_follower("array by pipe", partial(side.pipe.recv_bytes_into, side.array)),
    )
    print(
        f"256 MiB: {python / 1000:.0f} ms, and {pipe / 1000:.0f} ms by multiprocessing.Pipe: {pipe / python:.1f} times"
    )
    side.request_case("")


def main() -> None:
    native, cores = Path(mcax.__file__).parent / "_native", sorted(os.sched_getaffinity(0))
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        sources = [Path(__file__).with_name("in_c.c"), native / "lib/libmcax.so.0"]
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", f"-I{native}/include", *sources, "-o", library.name], check=True
        )
        spawn = multiprocessing.get_context("spawn")
        here, there = spawn.Pipe()
        follower = spawn.Process(target=follow, args=(library.name, there, cores[-1]), daemon=True)
        follower.start()
        there.close()
        lead(Side(library.name, here, cores[0]), sys.argv[1:] == ["--quick"])
        follower.join()


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--quick"]):
        sys.exit("usage: compare.py [--quick]")
    main()
