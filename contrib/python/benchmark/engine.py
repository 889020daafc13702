"""What an inference engine pays for a tensor for each layer, and for many idle asyncio tasks.

The variants of a case alternate between the same two processes, so that a change in the machine's load affects all
alike. Each figure is a median. The tensors are PyTorch's if it is installed, and otherwise NumPy's.

By default a layer has 2 MiB, the least for which `alloc` uses huge pages. With fewer --layer-pages only the pool gets
them, and the comparison then includes the cost of page walks.
"""

import argparse
import asyncio
import importlib
import importlib.util
import mmap
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from timing import time_alternately

import mcax

LAYERS, PAGE_BYTES, REQUEST_PAGES = 80, 32 << 10, 4
IDLE_TASKS, PINGS = 1024, 50
MEMORIES = "alloc", "ordinary"
TAG_OPEN, TAG_CLOSE, TAG_PING, TAG_IDLE = range(4)


def make_tensor(ctx: mcax.Context, memory: str, pages: int) -> Any:
    """Ordinary memory is not NumPy's own, since NumPy would ask for huge pages for the pool but not for the layers."""
    size = pages * PAGE_BYTES
    block = ctx.alloc(size) if memory == "alloc" else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    words = np.frombuffer(block, np.int32).reshape(pages, -1)
    return importlib.import_module("torch").from_numpy(words) if importlib.util.find_spec("torch") else words


def make_caches(ctx: mcax.Context, memory: str, layer_pages: int) -> dict[str, Any]:
    """Returns a cache of each shape, in which each page's words hold its number.

    The two are filled in turns, so that they get physical memory of the same quality. Otherwise the one that is made
    first can be a fifth slower by CMA, even if both are pools.
    """
    layers = [make_tensor(ctx, memory, layer_pages) for _ in range(LAYERS)]
    pool = make_tensor(ctx, memory, LAYERS * layer_pages)
    for number, page in enumerate(np.asarray(pool)):
        page[:] = np.asarray(layers[number // layer_pages])[number % layer_pages] = number
    return {"layers": layers, "pool": pool}


def own(address: str, layer_pages: int) -> None:
    """Opens a region over the cache that a request names, closes it at the reader's word, and answers pings."""
    with mcax.Context() as ctx, suppress(mcax.PeerLostError):
        caches = {}
        for memory in MEMORIES:
            for shape, tensors in make_caches(ctx, memory, layer_pages).items():
                caches[f"{memory} {shape} tensors".encode()] = tensors
                caches[f"{memory} {shape} region".encode()] = ctx.register(tensors)
        reader, regions = ctx.connect(address), []

        def open_region(message: mcax.Message) -> None:
            regions.append(ctx.register(caches[message.data or b""]))
            ctx.send(reader, regions[-1].key.encode(), TAG_OPEN)

        def close_region(_: mcax.Message) -> None:
            regions.pop().close()
            ctx.send(reader, b"", TAG_CLOSE)

        ctx.on_message(TAG_OPEN, open_region)
        ctx.on_message(TAG_CLOSE, close_region)
        ctx.on_message(TAG_PING, lambda message: ctx.send(reader, message.data, TAG_PING))
        ctx.send(reader, b"", TAG_OPEN)
        while ctx.transport(reader):
            ctx.progress(0.1)


class Reader:
    """Reads requests from one of the owner's caches into a cache of the same kind."""

    def __init__(
        self, ctx: mcax.Context, owner: mcax.Peer, memory: str, shape: str, tensors: Any, layer_pages: int
    ) -> None:
        self.ctx, self.owner, self.name = ctx, owner, f"{memory} {shape}"
        self.layer_pages, self.tensors = layer_pages, tensors
        self.cache, self.remote = ctx.register(self.tensors, readable=False), self.open("region")
        # Both shapes read the same pages in the same order. A pool's ids are worked out beforehand, and not timed.
        random = np.random.default_rng(1)
        offsets = np.arange(LAYERS if shape == "pool" else 1)[:, None] * layer_pages
        self.requests = [
            [(offsets + random.permutation(layer_pages)[:REQUEST_PAGES]).ravel() for _ in range(2)] for _ in range(64)
        ]
        self.count = 0

    def open(self, made_from: str) -> mcax.Remote:
        """The owner passes its "tensors" to register, or a "region" that it has made of them beforehand."""
        self.ctx.send(self.owner, f"{self.name} {made_from}".encode(), TAG_OPEN)
        return self.ctx.attach(self.ctx.recv(TAG_OPEN, self.owner).data or b"")

    def read(self, remote: mcax.Remote) -> None:
        self.count += 1
        ours, theirs = self.requests[self.count % len(self.requests)]
        remote.get_pages(self.cache, ours, theirs, PAGE_BYTES)

    def read_with_a_region_of_its_own(self, made_from: str) -> None:
        """Covers the owner's register and close, the messages that ask for them, and the attach."""
        with self.open(made_from) as remote:
            self.read(remote)
        self.ctx.send(self.owner, b"", TAG_CLOSE)
        self.ctx.recv(TAG_CLOSE, self.owner)

    def check_last_request(self) -> None:
        ours, theirs = (ids[:REQUEST_PAGES] for ids in self.requests[self.count % len(self.requests)])
        layers = self.tensors if isinstance(self.tensors, list) else self.tensors.reshape(LAYERS, self.layer_pages, -1)
        for index, layer in enumerate(layers):
            if not (np.asarray(layer)[ours] == index * self.layer_pages + theirs[:, None]).all():
                sys.exit(f"wrong bytes in layer {index} of {self.name}")


def compare_shapes(ctx: mcax.Context, owner: mcax.Peer, memory: str, rounds: int, layer_pages: int) -> None:
    caches = make_caches(ctx, memory, layer_pages)
    readers = [Reader(ctx, owner, memory, shape, tensors, layer_pages) for shape, tensors in caches.items()]
    variants: dict[str, list[Callable[[], None]]] = {
        "one region": [partial(reader.read, reader.remote) for reader in readers],
    }
    for made_from in "region", "tensors":
        cases: list[Callable[[], None]] = [partial(each.read_with_a_region_of_its_own, made_from) for each in readers]
        variants[f"register({made_from}) for each request"] = cases
    for regions, cases in variants.items():
        layers, pool = time_alternately(rounds, *cases)
        for reader in readers:
            reader.check_last_request()
        print(
            f"{REQUEST_PAGES} pages of {PAGE_BYTES >> 10} KiB in {LAYERS} layers, {readers[0].remote.path}, {regions}: "
            f"{layers:.0f} us from separate tensors, and {pool:.0f} us from one pool: {layers / pool:.2f} times"
        )


async def time_round_trips(ctx: mcax.Context, owner: mcax.Peer, idle_count: int) -> list[tuple[float, float]]:
    """Returns each round trip's elapsed time and this process's CPU time, in microseconds."""
    idle = [asyncio.create_task(ctx.recv_async(TAG_IDLE + index)) for index in range(idle_count)]
    await asyncio.sleep(0)
    times = []
    for _ in range(PINGS):
        began = time.perf_counter(), time.process_time()
        # Sending from the loop makes sure that this task is asleep before the answer can come.
        asyncio.get_running_loop().call_soon(ctx.send, owner, bytes(8), TAG_PING)
        await ctx.recv_async(TAG_PING, owner)
        times.append((1e6 * (time.perf_counter() - began[0]), 1e6 * (time.process_time() - began[1])))
    for task in idle:
        task.cancel()
    await asyncio.gather(*idle, return_exceptions=True)
    return times


async def compare_idle_tasks(ctx: mcax.Context, owner: mcax.Peer, rounds: int) -> None:
    crowded, alone = [], []
    for _ in range(max(rounds // 10, 1)):
        crowded += await time_round_trips(ctx, owner, IDLE_TASKS)
        alone += await time_round_trips(ctx, owner, 0)
    for column, measure in enumerate(("elapsed", "CPU")):
        many, none = (statistics.median(each[column] for each in times) for times in (crowded, alone))
        print(
            f"an asyncio round trip, {measure} time: {many:.0f} us with {IDLE_TASKS} idle tasks, and {none:.0f} us "
            f"with none: {many / none:.2f} times"
        )


def main(rounds: int, layer_pages: int) -> None:
    with mcax.Context() as ctx:
        process = multiprocessing.get_context("spawn").Process(target=own, args=(ctx.address, layer_pages), daemon=True)
        process.start()
        owner = ctx.recv(TAG_OPEN, timeout=120).source
        for memory in MEMORIES:
            compare_shapes(ctx, owner, memory, rounds, layer_pages)
        asyncio.run(compare_idle_tasks(ctx, owner, rounds))
    process.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=400, help="how often each variant runs (%(default)s)")
    parser.add_argument("--layer-pages", type=int, default=64, help="the pages of 32 KiB in each layer (%(default)s)")
    options = parser.parse_args()
    if options.rounds < 1 or options.layer_pages < REQUEST_PAGES:
        parser.error(f"--rounds must be 1 or more, and --layer-pages {REQUEST_PAGES} or more")
    main(options.rounds, options.layer_pages)
