"""An asyncio decode server, which reads the KV pages of many requests at once and gives each read a deadline.

One request meets a prefill process that has frozen. Its deadline cancels the task, which aborts the read. The task ends
only when its pages are free, so they can go to the next request at once: no late byte will land in them.
"""

import asyncio
import multiprocessing
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np

import mcax

LAYERS, SLOTS, SLOT_PAGES, PAGE_BYTES = 80, 4, 4, 4096
# A request's reply has the tag TAG_REPLY + its number.
TAG_HELLO, TAG_REQUEST, TAG_RELEASE, TAG_REPLY = range(4)


class Cache:
    """A tensor for each layer, and an allocator that gives each request a few pages in all of them."""

    def __init__(self, ctx: mcax.Context) -> None:
        self.layers = [np.zeros((SLOTS * SLOT_PAGES, PAGE_BYTES // 4), np.uint32) for _ in range(LAYERS)]
        self.region = ctx.register(self.layers)
        self.free: asyncio.LifoQueue[Any] = asyncio.LifoQueue()
        for pages in np.random.default_rng().permutation(SLOTS * SLOT_PAGES).reshape(SLOTS, -1):
            self.free.put_nowait(pages)

    @asynccontextmanager
    async def allocate(self) -> AsyncIterator[Any]:
        pages = await self.free.get()
        try:
            yield pages
        finally:
            self.free.put_nowait(pages)

    def fill(self, pages: Any, request: int) -> None:
        """Stands in for the model."""
        for index, layer in enumerate(self.layers):
            layer[pages] = request * LAYERS + index

    def holds(self, pages: Any, request: int) -> bool:
        return all((layer[pages] == request * LAYERS + index).all() for index, layer in enumerate(self.layers))


async def serve_prefill(decoder_address: str) -> None:
    async with mcax.Context() as ctx:
        cache, released = Cache(ctx), dict[bytes | None, asyncio.Event]()

        async def handle_request(message: mcax.Message) -> None:
            """An async callback runs as a task of its own, so requests overlap."""
            request, released[message.data] = int(message.data or b""), asyncio.Event()
            async with cache.allocate() as pages:
                cache.fill(pages, request)
                # The key is revoked before the pages are freed, so no reader can see the next request's data.
                async with await ctx.register_async(cache.region) as region:
                    await ctx.send_object_async(message.source, (region.key, pages), TAG_REPLY + request)
                    await released[message.data].wait()

        ctx.on_message(TAG_REQUEST, handle_request)
        ctx.on_message(TAG_RELEASE, lambda message: released.pop(message.data).set())
        ctx.on_peer_lost(lambda _: None)  # so that the loss ends a wait for callbacks
        decoder = await ctx.connect_async(decoder_address)
        await ctx.send_async(decoder, b"", TAG_HELLO)
        while ctx.transport(decoder):
            await ctx.progress_async()


def run_prefill(decoder_address: str) -> None:
    asyncio.run(serve_prefill(decoder_address))


class Decoder:
    def __init__(self, ctx: mcax.Context, prefill: mcax.Peer) -> None:
        self.ctx, self.prefill, self.cache = ctx, prefill, Cache(ctx)

    async def request_prefill(self, request: int) -> Any:
        await self.ctx.send_async(self.prefill, b"%d" % request, TAG_REQUEST)
        return (await self.ctx.recv_object_async(TAG_REPLY + request, self.prefill)).value

    async def read(self, request: int, remote: mcax.Remote, their_pages: Any, seconds: float) -> bool:
        """Returns whether the pages came in time."""
        try:
            async with self.cache.allocate() as pages, asyncio.timeout(seconds):
                await remote.get_pages_async(self.cache.region, pages, their_pages, PAGE_BYTES)
                if not self.cache.holds(pages, request):
                    raise SystemExit(f"request {request}: wrong bytes")
                return True
        except TimeoutError:
            return False
        finally:
            await self.ctx.send_async(self.prefill, b"%d" % request, TAG_RELEASE)

    async def serve(self, request: int) -> bool:
        key, pages = await self.request_prefill(request)
        return await self.read(request, self.ctx.attach_later(key), pages, 60)


async def main() -> None:
    # Without CMA a read needs the owner to run, as it does over TCP. With it, even a frozen process can be read.
    async with mcax.Context({"btl_smcuda_use_cma": False}) as ctx:
        process = multiprocessing.get_context("spawn").Process(target=run_prefill, args=(ctx.address,))
        process.start()
        decoder = Decoder(ctx, (await asyncio.wait_for(ctx.recv_async(TAG_HELLO), 60)).source)
        print(f"{sum(await asyncio.gather(*map(decoder.serve, range(32))))} of 32 requests were read")

        key, their_pages = await decoder.request_prefill(32)
        remote = await ctx.attach_async(key)
        assert process.pid
        os.kill(process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        try:
            was_read = await decoder.read(32, remote, their_pages, 0.1)
            print(f"request 32, by {remote.path}:", "read" if was_read else "aborted at its deadline")
        finally:
            os.kill(process.pid, signal.SIGCONT)

        async with decoder.cache.allocate() as pages:  # those of the aborted request
            decoder.cache.fill(pages, 99)
            print(f"{sum(await asyncio.gather(*map(decoder.serve, range(33, 41))))} of 8 later requests were read")
            print("the aborted request's pages were", "left alone" if decoder.cache.holds(pages, 99) else "OVERWRITTEN")
    process.join()


if __name__ == "__main__":
    asyncio.run(main())
