"""What cancelling an asyncio task does to the operations that it awaits."""

import asyncio
import contextlib
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from peers import (
    WORDS,
    attach_to_child,
    on_paths_that_need_the_owner,
    serve_words,
    stopped_sender,
    wait_for_disconnect,
)

import mcax

SIZE, PAGE, MESSAGES = (256 << 20, 32768, 2000) if os.environ.get("MCAX_TEST_FULL") else (64 << 20, 32768, 60)
without_cma = pytest.mark.parametrize("settings", [{"btl_smcuda_use_cma": False}], indirect=True)


def serve_sevens(ctx, parent, is_from_alloc):
    sevens = np.frombuffer(ctx.alloc(SIZE) if is_from_alloc else bytearray(SIZE), np.uint8)
    sevens[:] = 7
    ctx.send(parent, ctx.register(sevens).key.encode())
    wait_for_disconnect(ctx, parent)


@pytest.mark.parametrize(
    ("settings", "is_from_alloc"),
    [({"btl": "smcuda"}, True), ({"btl": "smcuda"}, False), ({"btl": "tcp"}, False), ({"btl": "ucx"}, False)],
    ids=["mapped", "cma", "tcp", "ucx"],
    indirect=["settings"],
)
def test_a_cancelled_get_writes_nothing_once_its_task_has_ended(ctx, start, is_from_alloc):
    remote, ids = attach_to_child(ctx, start(serve_sevens, is_from_alloc)), np.arange(SIZE // PAGE)

    async def cancel_halfway(pool):
        transfer = ctx.transfer().get_pages(remote, pool, ids, ids[::-1], PAGE)
        task = asyncio.ensure_future(transfer)
        await asyncio.sleep(0)
        while not pool[::PAGE].any():
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert transfer.done()
        was_cut_short = not pool[::PAGE].all()
        pool[::PAGE] = 99
        return was_cut_short

    # On a busy machine the get can finish before this thread cancels it.
    for _ in range(100):
        if asyncio.run(cancel_halfway(pool := np.zeros(SIZE, np.uint8))):
            break
    else:
        pytest.fail("the cancellation never cut the get short")
    remote.get(np.empty(SIZE, np.uint8))  # it takes as long as the rest of the first would have
    assert (pool[::PAGE] == 99).all()


async def by_await(ctx, remote, out):
    await ctx.transfer().get(remote, out).notify(remote.owner, tag=123456)


async def by_method(ctx, remote, out):
    await remote.get_async([out])


async def in_async_with(ctx, remote, out):
    async with ctx.transfer() as transfer:
        transfer.get(remote, out)
        await asyncio.sleep(600)


async def in_with(ctx, remote, out):
    with ctx.transfer() as transfer:
        await transfer.get(remote, out)


@on_paths_that_need_the_owner
def test_a_deadline_takes_a_get_back_from_a_stopped_owner(ctx, start):
    child, out = start(serve_words), np.zeros(WORDS, np.int64)
    remote = attach_to_child(ctx, child)
    child.stop()
    for read in by_await, by_method, in_async_with, in_with:
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(read(ctx, remote, out), 0.01))
    child.resume()
    remote.get(later := np.zeros_like(out))
    assert (later == np.arange(WORDS)).all() and not out.any()


@without_cma
@pytest.mark.parametrize("is_on_a_transfer", [False, True])
def test_a_receive_in_mid_message_keeps_its_task_but_not_the_loop(ctx, start, is_on_a_transfer):
    child, out = stopped_sender(ctx, start), np.zeros(WORDS, np.int64)

    async def main():
        transfer = ctx.transfer()
        task = asyncio.ensure_future(transfer.recv_into(out) if is_on_a_transfer else ctx.recv_into_async(out))
        for _ in range(3):
            await asyncio.sleep(0.01)
            assert task.cancel()
        child.resume()
        await asyncio.wait([task])
        assert task.cancelled()
        if is_on_a_transfer:
            return (await transfer)[0]
        out[:] = 0
        return await ctx.recv_into_async(out)

    assert asyncio.run(main()) == mcax.Message(child.peer, out.nbytes, 0) and (out == np.arange(WORDS)).all()
    assert ctx.recv(timeout=60).data == b"second"


@without_cma
def test_async_with_waits_for_a_transfer_that_gather_has_abandoned(ctx, start):
    child, out = stopped_sender(ctx, start), np.zeros(WORDS, np.int64)

    async def receive():
        async with ctx.transfer() as transfer:
            await asyncio.gather(transfer.recv_into(out), asyncio.sleep(600))

    async def main():
        asyncio.get_running_loop().call_later(0.1, child.resume)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receive(), 0.01)
        assert (out == np.arange(WORDS)).all()

    asyncio.run(main())


@without_cma
def test_a_stopped_sender_does_not_hold_up_a_server(ctx, me, start):
    child = stopped_sender(ctx, start)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.recv_async(), 0.01)
        asyncio.get_running_loop().call_later(0.01, ctx.send, me, b"other")
        assert (await ctx.recv_async()).data == b"other"
        asyncio.get_running_loop().call_later(0.01, child.resume)
        return [(await ctx.recv_async()).data for _ in range(2)]

    assert asyncio.run(main()) == [np.arange(WORDS).tobytes(), b"second"]


def test_a_cancelled_send_of_bytes_does_not_wait_for_a_stopped_peer(ctx, start):
    child = start(wait_for_disconnect)
    child.stop()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(ctx.send_async(child.peer, bytes(8 << 20)), 0.01))
    child.resume()


def test_a_message_that_a_cancelled_task_had_goes_to_the_task_that_waits(ctx, me):
    async def main():
        for wait in ctx.recv_async, lambda: ctx.recv_into_async(bytearray(9)):
            first = asyncio.create_task(ctx.recv_into_async(bytearray(9)))
            second = asyncio.create_task(wait())
            await asyncio.sleep(0)
            ctx.send(me, b"abc")
            ctx.send(me, b"", 1)
            ctx.recv(1)
            first.cancel()
            assert (await second).size == 3 and first.cancelled()

    asyncio.run(main())


async def cancel_after_arrival(ctx, me, messages, capacity=9, meanwhile=lambda: None):
    """Has a recv_into_async receive each message, and cancels their tasks, the last first, before they learn of it."""
    tasks = [asyncio.create_task(ctx.recv_into_async(bytearray(capacity))) for _ in messages]
    await asyncio.sleep(0)
    result = meanwhile()
    for message in messages:
        ctx.send(me, message)
    ctx.send(me, b"", 1)
    ctx.recv(1)
    for task in tasks[::-1]:
        task.cancel()
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)
    return result


def test_messages_that_are_set_aside_keep_their_order(ctx, me):
    asyncio.run(cancel_after_arrival(ctx, me, [b"1", b"", b"33"]))
    assert [ctx.recv(timeout=60).data for _ in range(3)] == [b"1", b"", b"33"]


def test_a_truncated_message_of_a_cancelled_task_is_reported(ctx, me):
    asyncio.run(cancel_after_arrival(ctx, me, [b"12"], capacity=1))
    with pytest.raises(mcax.TruncatedError, match="2 bytes was lost.*room for only 1"):
        ctx.recv(timeout=60)


def test_a_message_that_is_set_aside_is_copied_once(ctx, me):
    message = bytes(range(256)) * (32 << 10)
    tracemalloc.start()
    try:
        asyncio.run(cancel_after_arrival(ctx, me, [message], capacity=len(message)))
        assert tracemalloc.get_traced_memory()[1] < 2.5 * len(message)  # the task's buffer, and the copy
    finally:
        tracemalloc.stop()
    assert ctx.recv(timeout=60).data == message


def test_a_thread_that_waits_in_recv_into_gets_a_message_that_is_set_aside(ctx, me):
    def start_thread():
        receiving = threads.submit(ctx.recv_into, out, timeout=30)
        with pytest.raises(TimeoutError):
            receiving.result(0.1)
        return receiving

    with ThreadPoolExecutor(1) as threads:
        out = bytearray(3)
        receiving = asyncio.run(cancel_after_arrival(ctx, me, [b"abc"], meanwhile=start_thread))
        assert receiving.result() == mcax.Message(me, 3, 0) and out == b"abc"


def test_a_callback_gets_a_message_that_is_set_aside(ctx, me):
    async def main():
        waiting = asyncio.create_task(ctx.progress_async())
        await cancel_after_arrival(ctx, me, [b"abc"])
        await asyncio.sleep(0.01)
        ctx.on_message(0, seen.append)
        await asyncio.wait_for(waiting, 30)

    seen = []
    asyncio.run(main())
    assert seen == [mcax.Message(me, 3, 0, b"abc")] and ctx.probe() is None


def send_numbers(ctx, parent, count, as_objects):
    for number in range(count):
        words = np.full(1 + number % 5 * 30_000, number)
        (ctx.send_object if as_objects else ctx.send)(parent, words)
    wait_for_disconnect(ctx, parent)


@pytest.mark.parametrize("form", ["recv", "recv_into", "recv_object"])
def test_no_message_is_lost_or_reordered_by_deadlines(ctx, start, form):
    start(send_numbers, MESSAGES, form == "recv_object")
    out, random, numbers = np.zeros(200_000, np.int64), np.random.default_rng(1), []

    async def receive():
        if form == "recv_object":
            words = (await ctx.recv_object_async()).value
        elif form == "recv":
            words = np.frombuffer((await ctx.recv_async()).data, np.int64)
        else:
            words = out[: (await ctx.recv_into_async(out)).size // 8]
        assert (words == words[0]).all()
        numbers.append(words[0])

    async def main():
        while MESSAGES - 1 not in numbers[-1:]:
            task = asyncio.create_task(receive())
            for _ in range(random.integers(1, 6)):
                await asyncio.sleep(0)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    asyncio.run(main())
    assert numbers == list(range(MESSAGES))
