"""Awaiting transfers, receives, callbacks and revocations in an event loop, and cancelling their tasks."""

import asyncio
import contextlib
import inspect
import selectors
import sys
import threading

import numpy as np
import pytest
from peers import WORDS, attach_and_wait, attach_to_child, echo, on_every_btl, serve_words, stopped_sender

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


@pytest.mark.parametrize("settings", [{"btl_smcuda_use_cma": False}], indirect=True)
def test_a_cancelled_receive_leaves_its_message_to_the_next(ctx, start):
    child = stopped_sender(ctx, start)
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


def test_an_event_wakes_only_its_own_task(ctx, me):
    """It counts Python's calls, so idle tasks that woke, or were merely looked at, would show."""

    async def calls_per_round_trip(idle_count):
        idle = [asyncio.create_task(ctx.recv_async(100 + i % 7 if i % 2 else 200 + i)) for i in range(idle_count)]
        idle += [asyncio.ensure_future(ctx.transfer().recv_into(bytearray(1), 99)) for _ in range(idle_count)]
        await asyncio.sleep(0)
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        for _ in range(50):
            asyncio.get_running_loop().call_soon(ctx.send, me, b"x")
            await ctx.recv_async()
        sys.setprofile(None)
        for task in idle:
            task.cancel()
        await asyncio.gather(*idle, return_exceptions=True)
        return len(calls) / 50

    assert asyncio.run(calls_per_round_trip(512)) < asyncio.run(calls_per_round_trip(0)) + 512


def test_tasks_that_want_the_same_messages_take_them_in_turn(ctx, me):
    async def main():
        tasks = [asyncio.create_task(ctx.recv_async()) for _ in range(100)]
        await asyncio.sleep(0)
        tasks.pop(0).cancel()
        for number in range(99):
            await ctx.send_async(me, bytes([number]))
        return [message.data[0] for message in await asyncio.gather(*tasks)]

    assert asyncio.run(main()) == list(range(99))


def test_every_method_with_a_timeout_has_a_coroutine():
    for kind in mcax.Context, mcax.Region, mcax.Remote, mcax.TransferQueue:
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            parameters = inspect.signature(method).parameters
            if "timeout" in parameters and not name.startswith("_"):
                coroutine = getattr(kind, f"{name}_async")
                assert inspect.iscoroutinefunction(coroutine)
                assert list(inspect.signature(coroutine).parameters) == [
                    each for each in parameters if not each.endswith("timeout")
                ]


def test_the_coroutines_do_what_their_blocking_forms_do():
    async def main():
        async with mcax.Context() as ctx:
            me, words, out = await ctx.connect_async(ctx.address), np.arange(8), np.zeros(8, int)
            region = await ctx.register_async(words, writable=True)
            async with region, await ctx.attach_async(region.key) as remote:
                signal = asyncio.create_task(region.wait_signal_async(0, 0))
                await remote.put_async(np.array([10]), 8)
                await remote.put_pages_async(np.array([20]), [0], [2], 8)
                await remote.put_spans_async(np.array([30]), [0], [24], 8)
                assert await remote.atomic_async(32, "add", 36) == 4 and await remote.compare_swap_async(40, 5, 50) == 5
                assert not signal.done()
                await remote.put_signal_async(np.array([60]), 48, 0, "swap", 9)
                assert await signal == 9
                await remote.get_async(out[:5])
                await remote.get_pages_async(out, [5], [5], 8)
                await remote.get_spans_async(out, [48], [48], 16)
            assert list(out) == [9, 10, 20, 30, 40, 50, 60, 7]

            probes = asyncio.gather(ctx.probe_async(7), ctx.probe_async(mask=0))
            await asyncio.sleep(0)
            await ctx.send_async(me, words[:1], 7)
            assert await probes == [await ctx.recv_into_async(out[1:], 7)] * 2 and out[1] == 9

            queue, transfer = ctx.transfer_queue(), ctx.transfer().recv_into(out)
            queue.add(transfer)
            asyncio.get_running_loop().call_later(0.01, ctx.send, me, b"")
            assert await queue.take_async() == [transfer]
        with pytest.raises(mcax.InvalidError, match="closed"):
            ctx.transfer()

    asyncio.run(main())


def test_work_that_the_application_leaves_does_not_hold_up_other_tasks(ctx, me):
    """While a queue has finished transfers or callbacks are due, the library refuses to arm its descriptor."""
    queue = ctx.transfer_queue()
    queue.add(ctx.transfer().send(me, b"", 1).send(me, b"", 1))
    ctx.on_message(1, lambda _: None)

    async def main():
        await ctx.progress_async(limit=1)
        asyncio.get_running_loop().call_later(0.05, ctx.send, me, b"late")
        return await ctx.recv_async()

    assert asyncio.run(main()).data == b"late" and len(queue.take()) == 1 and ctx.progress(60)


def test_async_callbacks_run_side_by_side_and_report_their_errors(ctx, me):
    async def main():
        released, errors = asyncio.Event(), asyncio.Queue()
        asyncio.get_running_loop().set_exception_handler(lambda _, report: errors.put_nowait(report["exception"]))

        async def handle(message):
            if message.data == b"first":
                await released.wait()
                raise KeyError("after the second")
            released.set()

        async def serve():
            while True:
                await ctx.progress_async()

        ctx.on_message(1, handle)
        server = asyncio.create_task(serve())
        for data in b"first", b"second":
            await ctx.send_async(me, data, 1)
        assert (await errors.get()).args == ("after the second",)
        server.cancel()

    asyncio.run(main())


def test_an_async_callback_runs_without_an_event_loop(ctx, me):
    async def answer(message):
        await asyncio.sleep(0)
        await ctx.send_async(me, message.data.upper(), 2)

    ctx.on_message(1, answer)
    ctx.send(me, b"hello", 1)
    assert ctx.progress(60) and ctx.recv(2, timeout=60).data == b"HELLO"


def test_a_flood_of_callbacks_leaves_the_loop_running(ctx, me):
    ctx.on_message(1, lambda message: ctx.send(me, b"", 1))
    ctx.send(me, b"", 1)

    async def serve():
        while True:
            await ctx.progress_async()

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(serve(), 0.02))


def test_two_tasks_close_one_region(ctx, start):
    child, region = start(attach_and_wait), ctx.register(ctx.alloc(4096))
    ctx.send(child.peer, region.key.encode())
    ctx.recv()
    child.stop()

    async def main():
        asyncio.get_running_loop().call_later(0.05, child.resume)
        await asyncio.gather(region.close_async(), region.close_async())

    asyncio.run(main())
    with pytest.raises(mcax.RevokedError):
        ctx.attach(region.key)


def test_a_second_event_loop_waits_beside_the_first(ctx, me):
    """The second is the one in which progress runs an async callback."""
    out = bytearray(5)

    async def receive(_):
        loop = asyncio.get_running_loop()
        loop.call_later(0.01, ctx.send, me, b"hello", 3)
        await ctx.recv_into_async(out, 3)
        loop.call_later(0.01, ctx.send, me, b"", 4)
        await ctx.probe_async(4, mask=4)
        await ctx.send_async(me, out, 2)

    async def main():
        first = asyncio.create_task(ctx.recv_async(2))
        await asyncio.sleep(0)
        assert await asyncio.to_thread(ctx.progress, 60)
        return await first

    ctx.on_message(1, receive)
    ctx.send(me, b"", 1)
    assert asyncio.run(main()).data == b"hello"


def test_a_loop_that_cannot_watch_the_descriptor_leaves_no_receive_behind(ctx, me):
    class WithoutReaders(asyncio.SelectorEventLoop):
        def add_reader(self, *_):
            raise NotImplementedError

    with asyncio.Runner(loop_factory=WithoutReaders) as runner, pytest.raises(NotImplementedError):
        runner.run(ctx.recv_into_async(bytearray(5)))
    ctx.send(me, b"hello")
    assert ctx.recv(timeout=60).data == b"hello"


def test_unfinished_async_callbacks_are_bounded(ctx, me):
    async def main():
        released, started = asyncio.Event(), []

        async def handle(message):
            started.append(int(message.data))
            await released.wait()

        async def serve(count):
            while len(started) < count:
                await ctx.progress_async()
                await asyncio.sleep(0)

        ctx.on_message(1, handle)
        for number in range(1100):
            ctx.send(me, b"%d" % number, 1)
        await serve(1024)
        server = asyncio.create_task(serve(1100))
        await asyncio.sleep(0.05)
        assert len(started) == 1024 and not ctx.progress()
        with pytest.raises(mcax.BusyError, match="use progress_async"):
            ctx.progress(None)
        released.set()
        await server
        assert started == list(range(1100))

    asyncio.run(main())


def test_a_transfer_can_be_used_after_its_async_with_block_has_raised(ctx, me):
    async def main():
        transfer = ctx.transfer()
        with pytest.raises(KeyError):
            async with transfer:
                transfer.recv_into(bytearray(1), 77)
                raise KeyError
        assert await transfer.send(me, b"x") == []

    asyncio.run(main())
