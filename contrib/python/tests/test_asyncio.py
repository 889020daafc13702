"""Awaiting transfers, receives, callbacks and revocations in an event loop, and cancelling their tasks."""

import asyncio
import contextlib
import selectors
import threading

import numpy as np
import pytest
from peers import WORDS, attach_and_wait, attach_to_child, echo, on_every_btl, serve_words

import mcax


@on_every_btl
def test_many_transfers_are_awaited_at_once(ctx, start):
    remote, out = attach_to_child(ctx, start(serve_words)), np.zeros((64, WORDS // 64), np.int64)

    async def main():
        await asyncio.gather(*(ctx.transfer().get(remote, row, i * row.nbytes) for i, row in enumerate(out)))

    asyncio.run(main())
    assert (out.ravel() == np.arange(WORDS)).all()


def test_no_wake_up_is_lost(ctx, start):
    async def converse(peer):
        for number in range(1000):
            data = bytes([number % 256]) * number * 20
            await ctx.transfer().send(peer, data)
            assert (await ctx.recv_async(source=peer)).data == data

    async def main(peers):
        await asyncio.gather(*map(converse, peers))

    asyncio.run(main([start(echo).peer for _ in range(3)]))


def test_waiting_is_no_busy_loop(ctx, me):
    polls = 0

    class CountingSelector(selectors.DefaultSelector):
        def select(self, timeout=None):
            nonlocal polls
            polls += 1
            return super().select(timeout)

    async def main():
        asyncio.get_running_loop().call_later(0.5, ctx.send, me, b"late")
        return await ctx.transfer().recv_into(bytearray(4))

    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(CountingSelector())) as runner:
        assert runner.run(main()) == [mcax.Message(me, 4, 0)]
    assert polls < 30


PAGES, PAGE_BYTES = 1024, 32768


def serve_pages_from_event_loop(ctx, parent):
    async def main():
        asyncio.get_running_loop().call_soon(ctx.send, parent, region.key.encode())
        await ctx.recv_async(source=parent)

    with ctx.register(np.arange(PAGES * PAGE_BYTES // 8)) as region:
        asyncio.run(main())
    ctx.send(parent, str(ctx.counters()["btl_smcuda_helped_bytes"]).encode())


# Without adaptive_spin, an owner that counted as waiting would take part in the copy however busy the machine is.
@pytest.mark.parametrize("settings", [{"btl": "smcuda", "adaptive_spin": "false"}], indirect=True)
def test_an_owner_in_an_event_loop_copies_nothing(ctx, start):
    child = start(serve_pages_from_event_loop)
    out, ids = np.zeros(PAGES * PAGE_BYTES // 8, np.int64), np.arange(PAGES) * 37 % PAGES
    with attach_to_child(ctx, child) as remote:
        if remote.path != "smcuda:cma":
            pytest.skip("the kernel does not allow CMA")
        remote.get_pages(out, ids, ids, PAGE_BYTES)
        assert (out == np.arange(out.size)).all()
        remote.get(out)

    counters = ctx.counters()
    assert counters["btl_smcuda_cma_bytes"] == counters["zero_copy_bytes"] == 2 * out.nbytes
    assert counters["packet_bytes"] == 0
    ctx.send(child.peer, b"")
    assert ctx.recv(source=child.peer).data == b"0"


def test_a_cancelled_task_cancels_its_receive(ctx, me):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.transfer().recv_into(bytearray(4)), 0.01)
        ctx.send(me, b"kept")
        return await ctx.recv_async()

    assert asyncio.run(main()).data == b"kept"


def test_callbacks_and_revocation(ctx, start):
    child, region, seen = start(attach_and_wait), ctx.register(ctx.alloc(4096)), []
    ctx.on_message(0, seen.append)

    async def main():
        ctx.send(child.peer, region.key.encode())
        await ctx.progress_async()
        child.stop()
        closing = asyncio.create_task(region.close_async())
        await asyncio.sleep(0.05)
        assert not closing.done()
        child.resume()
        await closing

    asyncio.run(main())
    assert seen == [mcax.Message(child.peer, 0, 0, b"")]


def test_closing_wakes_the_waiters(ctx):
    async def main():
        asyncio.get_running_loop().call_later(0.05, ctx.close)
        return await asyncio.gather(ctx.recv_async(), ctx.transfer().recv_into(bytearray(1)), return_exceptions=True)

    assert [type(error) for error in asyncio.run(main())] == [mcax.InvalidError, mcax.CancelledError]


def send_words(ctx, parent):
    transfer = ctx.transfer().send(parent, np.arange(WORDS))
    transfer.wait()


@pytest.mark.parametrize("settings", [{"btl_smcuda_use_cma": False}], indirect=True)
def test_a_cancelled_receive_leaves_its_message_to_the_next(ctx, start):
    child = start(send_words)
    ctx.probe(timeout=60)
    child.stop()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(ctx.recv_async(), 0.05))
    child.resume()
    assert ctx.recv(timeout=60).data == np.arange(WORDS).tobytes()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_cancelled_task_waits_for_its_revocation(ctx, start, is_async):
    child, region = start(attach_and_wait), ctx.register(ctx.alloc(4096), writable=True)
    ctx.send(child.peer, region.key.encode())
    ctx.recv()
    resumed = threading.Event()

    async def serve():
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(region) if is_async else stack.enter_context(region)
            child.stop()
            threading.Timer(0.2, lambda: (resumed.set(), child.resume())).start()
            await asyncio.sleep(60)

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(serve(), 0.01))
    assert resumed.is_set()


def test_one_task_at_a_time_awaits_a_transfer(ctx, me):
    async def main():
        transfer = ctx.transfer().recv_into(bytearray(1))
        first = asyncio.ensure_future(transfer)
        await asyncio.sleep(0)
        with pytest.raises(mcax.BusyError):
            await transfer
        ctx.send(me, b"x")
        return await first

    assert asyncio.run(main()) == [mcax.Message(me, 1, 0)]
