"""send_object and recv_object. test_tensors.py has the cases with PyTorch's tensors."""

import asyncio
import contextlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from peers import WORDS, on_every_btl, wait_for_disconnect

import mcax


def echo_objects(ctx, parent):
    with contextlib.suppress(mcax.PeerLostError):
        while True:
            ctx.send_object(parent, ctx.recv_object(source=parent).value)


@on_every_btl
def test_nested_objects_go_there_and_back(ctx, start):
    peer, big = start(echo_objects).peer, np.arange(WORDS).reshape(1024, -1)
    arrays = [big, big.T, big[:, ::3], np.arange(3), np.zeros((0, 2)), np.array(["a", None] * 9000, object)]
    for value in None, {"text": "é", "set": {1, (2, 3)}, "bytes": bytes(1 << 20)}:
        ctx.send_object(peer, value)
        assert ctx.recv_object() == (peer, value)

    ctx.send_object(peer, {"arrays": arrays, "again": big})
    assert ctx.probe(timeout=60).size < 100_000
    value = ctx.recv_object().value
    assert all(np.array_equal(ours, theirs) for ours, theirs in zip(arrays, value["arrays"], strict=True))
    assert value["again"] is value["arrays"][0] and value["again"].flags.writeable and value["arrays"][1].flags.fnc


@pytest.mark.parametrize(("sizes", "copied"), [([255], 255), ([256], 0), ([100] * 20, 200), ([31] * 20, 620)])
def test_arrays_are_copied_into_the_message_only_while_that_is_faster(ctx, me, sizes, copied):
    arrays = [np.full(size << 10, index, np.uint8) for index, size in enumerate(sizes)]
    with ThreadPoolExecutor(1) as threads:
        sending = threads.submit(ctx.send_object, me, arrays, timeout=30)
        assert 0 < ctx.probe(timeout=60).size - (copied << 10) < 4096
        assert np.array_equal(ctx.recv_object().value, arrays)
        sending.result()


def test_many_threads_send_and_receive_on_one_tag(ctx, me):
    def send(number):
        ctx.send_object(me, (number, [np.full(20_000 * (1 + number % 3), number) for _ in range(number % 4)]))

    def receive(_):
        number, arrays = ctx.recv_object(timeout=60).value
        assert len(arrays) == number % 4 and all((array == number).all() for array in arrays)
        return number

    with ThreadPoolExecutor(4) as senders, ThreadPoolExecutor(4) as receivers:
        sent, received = senders.map(send, range(200)), receivers.map(receive, range(200))
        assert sorted(received) == list(range(200)) and len(list(sent)) == 200
    assert ctx.probe(mask=0) is None


@pytest.mark.parametrize("settings", [{"max_regions": 4}], indirect=True)
def test_a_sent_object_is_released_at_once(ctx, start):
    peer = start(echo_objects).peer
    for number in range(10):
        array = np.arange(100_000)
        alive = weakref.ref(array)
        asyncio.run(ctx.send_object_async(peer, [array])) if number % 2 else ctx.send_object(peer, [array])
        del array
        assert ctx.recv_object().value[0][-1] == 99_999 and alive() is None


def test_an_object_that_was_withdrawn_is_passed_over(ctx, me):
    with pytest.raises(mcax.TimedOutError, match="had not received the object") as caught:
        ctx.send_object(me, np.zeros(WORDS), timeout=0.01)
    assert caught.value.transfer is None
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(ctx.send_object_async(me, np.zeros(WORDS)), 0.01))
    with pytest.raises(mcax.TimedOutError, match=r"in 0\.05 s"):
        ctx.recv_object(timeout=0.05)
    ctx.send_object(me, "kept")
    assert ctx.recv_object(timeout=60).value == "kept" and ctx.probe(mask=0) is None


def test_a_reply_that_comes_too_late_does_not_stay_queued(ctx, me, soon):
    """The test plays a receiver whose reply crosses the withdrawal."""
    with pytest.raises(mcax.TimedOutError):
        ctx.send_object(me, np.zeros(WORDS), timeout=0.01)
    ctx.recv(timeout=60)  # it replies that it is not recv_object
    assert ctx.probe(mask=0, timeout=60)

    def is_discarded():
        ctx.send_object(me, None)
        return ctx.recv_object() and ctx.probe(mask=0) is None

    soon(is_discarded)


def send_one_object(ctx, parent):
    ctx.send_object(parent, np.arange(WORDS))
    wait_for_disconnect(ctx, parent)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_stopped_sender_holds_up_only_its_own_object(ctx, me, start, is_killed):
    child = start(send_one_object)
    ctx.probe(timeout=60)
    child.stop()
    with pytest.raises(mcax.TimedOutError, match="a later receive gets it"):
        ctx.recv_object(data_timeout=0.01)
    ctx.send_object(me, "other")
    assert ctx.recv_object(timeout=60).value == "other"
    if is_killed:
        child.process.kill()
        with pytest.raises(ConnectionError):
            ctx.recv_object(timeout=60)
    else:
        child.resume()
        assert np.array_equal(ctx.recv_object(timeout=60).value, np.arange(WORDS))


def test_a_receiver_that_cannot_read_tells_the_sender(ctx):
    with mcax.Context({"max_regions": 1}) as full, ThreadPoolExecutor(1) as threads:
        full.register(bytes(1))
        sending = threads.submit(ctx.send_object, ctx.connect(full.address), np.zeros(WORDS))
        with pytest.raises(mcax.NoResourceError):
            full.recv_object(timeout=60)
        with pytest.raises(mcax.CancelledError, match="could not receive the object: NoResourceError: .*max_regions"):
            sending.result(60)


def test_a_plain_message_is_not_unpickled(ctx, me):
    ctx.send(me, b"plain")
    with pytest.raises(mcax.InvalidError, match="not from send_object"):
        ctx.recv_object(timeout=60)
    with pytest.raises(TypeError, match="pickle"):
        ctx.send_object(me, [np.zeros(WORDS), (each for each in "unpicklable")])
    assert ctx.probe(mask=0) is None


@on_every_btl
@pytest.mark.parametrize("padding", [0, 1 << 20])
def test_discarding_an_object_ends_its_send(ctx, me, padding):
    ctx.send(me, b"plain", 5)
    with ThreadPoolExecutor(1) as threads:
        sending = threads.submit(ctx.send_object, me, (np.zeros(WORDS), bytes(padding)), 4, timeout=30)
        assert ctx.probe(4, timeout=60) and ctx.discard(4, mask=mcax.EXACT_TAG - 1) == 2
        sending.result()
    assert ctx.probe(mask=0) is None


@pytest.mark.parametrize("is_by_callback", [False, True])
def test_an_object_that_is_taken_as_a_plain_message_fails_its_send(ctx, me, is_by_callback):
    with ThreadPoolExecutor(1) as threads:
        ctx.on_message(0, bool if is_by_callback else None)
        sending = threads.submit(ctx.send_object, me, np.zeros(WORDS), timeout=30)
        assert ctx.progress(60) if is_by_callback else ctx.recv(timeout=60)
        with pytest.raises(mcax.CancelledError, match="use recv_object"):
            sending.result()


def test_the_reply_to_an_object_is_never_queued(ctx, me):
    """The pickle is so long that the sender's task sleeps in its send, and it does not run again before the probe."""

    async def main():
        sending = asyncio.create_task(ctx.send_object_async(me, (np.zeros(WORDS), bytes(8 << 20))))
        await asyncio.sleep(0)
        ctx.recv_object(timeout=60)
        assert ctx.probe(mask=0, timeout=0.05) is None
        await sending

    asyncio.run(main())


def withdraw_and_leave(ctx, parent):
    with pytest.raises(mcax.TimedOutError):
        ctx.send_object(parent, np.zeros(WORDS), timeout=0.01)
    ctx.send_object(parent, "later")


def test_a_withdrawn_object_is_passed_over_after_its_sender_has_closed(ctx, start, soon):
    child = start(withdraw_and_leave)
    child.join()
    soon(lambda: not ctx.transport(child.peer))
    assert ctx.recv_object(timeout=60).value == "later"
