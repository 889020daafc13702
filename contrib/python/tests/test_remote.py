"""One-sided operations, revocation, and the results and errors of a transfer."""

import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from peers import WORDS, attach_and_wait, attach_to_child, on_every_btl, on_paths_that_need_the_owner, serve_words

import mcax

PAGE = 4096


@on_every_btl
def test_get_put_and_atomics(ctx, start):
    remote, out = attach_to_child(ctx, start(serve_words)), np.empty(WORDS, np.int64)
    assert remote.size == out.nbytes
    remote.put(np.array([-1, -2]), 16)
    assert remote.atomic(40, "add", -3) == 5 and remote.atomic(48, "swap", 60, width=4) == 6
    assert remote.compare_swap(56, 7, 70) == 7 and remote.compare_swap(56, 7, 71) == 70
    remote.get(out)
    assert list(out[:8]) == [0, 1, -1, -2, 4, 2, 60, 70] and (out[8:] == np.arange(8, WORDS)).all()


@on_every_btl
def test_pages_and_spans(ctx, start):
    remote, pool = attach_to_child(ctx, start(serve_words)), np.zeros((2048, PAGE // 8), np.int64)
    ours, theirs = (np.random.default_rng(seed).permutation(2048)[:1000] for seed in (1, 2))
    expected = np.zeros_like(pool)
    expected[ours] = np.arange(WORDS).reshape(pool.shape)[theirs]
    remote.get_pages(pool, ours, theirs, PAGE)
    assert (pool == expected).all()

    remote.put_pages(pool, ours[:1], [0], PAGE)
    remote.put_spans(np.array([-5, -6]), [8], [8], [8])
    out = np.zeros(4, np.int64)
    remote.get_spans(out, [0, 16], [8, 16], [8, 16])
    assert list(out) == [-6, 0, *pool[ours[0], 2:4]]


@pytest.mark.parametrize("kind", [list, tuple, *(np.dtype(name).type for name in ("i1", "u2", "i4", "u4", "i8", "u8"))])
def test_ids_of_any_integer_type(ctx, kind):
    remote, out = ctx.attach(ctx.register(b"abcd").key), bytearray(b"....")
    remote.get_pages(out, kind([3, 9, 0])[::2], kind([1, 2]), 1)
    remote.get_pages(out, kind([]), kind([]), 1)
    assert out == b"c..b"


@pytest.mark.parametrize(
    ("ours", "theirs", "page_bytes", "error", "words"),
    [
        ([0, 2], [0, 1], 2, mcax.DeniedError, r"`local_ids\[1\]` lies outside the local buffer"),
        ([0, -1], [0, 1], 2, mcax.DeniedError, r"`local_ids\[1\]`"),
        (np.array([0, -1], np.int8), [0, 1], 1, mcax.DeniedError, r"`local_ids\[1\]`"),
        ([0, 1], [0, 2], 2, mcax.DeniedError, "region"),
        ([0, 1], [0, -1], 2, mcax.DeniedError, "the region: its page id is -1, .* 2 pages of 2 bytes"),
        ([0, 1], np.array([0, -7], np.int16), 2, mcax.DeniedError, "its page id is -7,"),
        ([0], [1 << 70], 2, mcax.InvalidError, f"`remote_ids` has {1 << 70}"),
        ([0, 0], [0, 1 << 62], 4, mcax.DeniedError, f"region: its page id is {1 << 62},"),
        ([0, 1], [0], 2, mcax.InvalidError, "`remote_ids` has 1"),
        (np.array([0.0]), [0], 2, mcax.InvalidError, "`local_ids`.* integers"),
        ([0], np.zeros((1, 1), int), 2, mcax.InvalidError, "`remote_ids`.* flat"),
        ([0], [0], 0, mcax.InvalidError, "page_bytes"),
    ],
)
def test_bad_pages_move_nothing_and_notify_nobody(ctx, ours, theirs, page_bytes, error, words):
    remote, out, transfer = ctx.attach(ctx.register(b"abcd").key), bytearray(4), ctx.transfer()
    with pytest.raises(error, match=words):
        transfer.get_pages(remote, out, ours, theirs, page_bytes)
    with pytest.raises(mcax.CancelledError):
        transfer.notify(remote.owner)
    with pytest.raises(error, match=words):
        transfer.wait()
    assert out == bytes(4) and ctx.probe() is None


def test_a_number_in_place_of_a_list_is_refused_by_name(ctx):
    with pytest.raises(TypeError, match=r"`remote_offsets` \(int\) must be a list or an array of integers"):
        ctx.attach(ctx.register(bytes(8)).key).get_spans(bytearray(8), [0], 0, [8])


def test_a_region_is_read_only_unless_asked(ctx, start):
    remote = attach_to_child(ctx, start(serve_words, False))
    with pytest.raises(mcax.DeniedError):
        remote.put(b"x")
    with pytest.raises(mcax.InvalidError, match="from 0"):
        remote.get(bytearray(1), -1)
    remote.close()
    with pytest.raises(mcax.InvalidError, match="closed"):
        remote.get(bytearray(1))


def test_a_closed_region_is_revoked(ctx):
    with ctx.register(bytes(8)) as region:
        remote = ctx.attach(region.key)
    with pytest.raises(mcax.RevokedError):
        remote.get(bytearray(8))


def test_a_stopped_initiator_delays_the_close(ctx, start):
    child, region = start(attach_and_wait), ctx.register(ctx.alloc(4096), writable=True)
    ctx.send(child.peer, region.key.encode())
    ctx.recv()
    child.stop()
    with pytest.raises(mcax.TimedOutError):
        region.close(0.05)
    child.resume()
    region.close()


@on_every_btl
def test_a_transfer_gives_its_results_in_order(ctx, start, soon):
    child = start(serve_words)
    key, out = ctx.recv().data.decode(), np.zeros(WORDS, np.int64)
    transfer = ctx.transfer()
    remote, me = transfer.attach(key).connect(ctx.address).wait()
    assert remote.owner == child.peer

    transfer.get(remote, out).atomic(remote, 24, "or", 0).notify(me, b"pulled", 1).recv_into(bytearray(9), 2)
    assert ctx.recv(1).data == b"pulled" and out[-1] == WORDS - 1
    assert not transfer.done()
    ctx.send(me, b"abc", 2)
    soon(transfer.done)
    assert transfer.wait() == [3, mcax.Message(me, 3, 2)]


def test_an_error_that_polling_finds_is_not_forgotten(ctx, soon):
    transfer = ctx.transfer().recv_into(bytearray(1))
    transfer.cancel()
    soon(transfer.done)
    with pytest.raises(mcax.CancelledError):
        transfer.wait()
    assert transfer.wait() == []


@pytest.mark.parametrize("settings", [{"btl_smcuda_use_cma": False}], indirect=True)
def test_a_get_that_times_out_can_still_be_waited_for(ctx, start):
    child, out = start(serve_words), np.zeros(WORDS, np.int64)
    remote = attach_to_child(ctx, child)
    child.stop()
    with pytest.raises(mcax.TimedOutError) as caught:
        remote.get(out, timeout=0.01)
    child.resume()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    caught.value.transfer.wait()
    assert (out == np.arange(WORDS)).all()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [(("text",), TypeError), ((np.zeros(8)[::2],), mcax.InvalidError), ((b"", -1), mcax.InvalidError)],
)
def test_a_refused_notification_fails_its_transfer(ctx, me, arguments, error):
    transfer = ctx.transfer()
    with pytest.raises(error):
        transfer.notify(me, *arguments)
    with pytest.raises(mcax.CancelledError):
        transfer.notify(me)
    with pytest.raises(error):
        transfer.wait()
    assert ctx.probe(mask=0) is None


@on_paths_that_need_the_owner
def test_an_aborted_get_gives_its_buffer_back_while_the_owner_is_stopped(ctx, start):
    child, out = start(serve_words), np.zeros(WORDS, np.int64)
    remote = attach_to_child(ctx, child)
    child.stop()
    transfer = ctx.transfer().get(remote, out)
    transfer.abort()
    with pytest.raises(mcax.CancelledError):
        transfer.wait(60)
    child.resume()
    assert remote.atomic(24, "or", 0) == 3 and not out.any()


@pytest.mark.parametrize(
    ("settings", "path", "cause"),
    [
        ({"btl": "ucx", "btl_ucx_rma": "messages"}, "ucx:messages", "btl_ucx_rma=messages"),
        ({"btl": "ucx", "btl_ucx_rma": "native"}, "ucx:rma", ""),
    ],
    ids=["messages", "native"],
    indirect=["settings"],
)
def test_a_remote_gives_the_reason_for_its_path(ctx, start, path, cause):
    with attach_to_child(ctx, start(serve_words)) as remote:
        assert remote.path == path
        assert cause in remote.path_reason if cause else remote.path_reason == ""
    with pytest.raises(mcax.InvalidError, match="closed"):
        _ = remote.path_reason


@on_every_btl
def test_operations_wait_for_a_later_attach(ctx, start):
    child, out = start(serve_words), np.zeros(4, np.int64)
    key = ctx.recv().data
    child.stop()
    remote = ctx.attach_later(key)
    assert (remote.size, remote.path, remote.owner) == (8 * WORDS, "", child.peer)
    transfer = ctx.transfer().get(remote, out, 8)
    child.resume()
    transfer.wait()
    assert list(out) == [1, 2, 3, 4] and remote.path

    with ctx.register(bytes(8)) as region:
        pass
    with pytest.raises(mcax.RevokedError):
        ctx.attach_later(region.key).get(bytearray(8))


def signal_three_times(ctx, parent):
    remote = ctx.attach(ctx.recv().data)
    for step in range(1, 4):
        remote.put_signal(np.full(1000, step), 8, 0, "add", 10)
        ctx.recv()


@on_every_btl
def test_a_signal_comes_after_its_bytes(ctx, start):
    child, words = start(signal_three_times), np.zeros(1001, np.int64)
    with ctx.register(words, writable=True) as region:
        with pytest.raises(mcax.TimedOutError, match="still held 0"):
            region.wait_signal(0, 0, timeout=0.01)
        ctx.send(child.peer, region.key.encode())
        for step in range(1, 4):
            assert region.wait_signal(0, 10 * step - 10, timeout=60) == 10 * step and (words[1:] == step).all()
            ctx.send(child.peer, b"")


def test_closing_a_region_ends_another_threads_wait_for_a_signal(ctx):
    region = ctx.register(np.zeros(1, np.int64), writable=True)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(region.wait_signal, 0, 0)
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
        region.close()
        with pytest.raises(mcax.RevokedError, match="closed"):
            waiting.result(60)
    with pytest.raises(mcax.InvalidError, match="closed"):
        region.wait_signal(0, 0)


def test_a_queue_gives_transfers_as_they_finish_or_fail(ctx, me):
    queue, transfers = ctx.transfer_queue(), [ctx.transfer().recv_into(bytearray(1), tag) for tag in range(1000)]
    for transfer in transfers:
        queue.add(transfer)
    with pytest.raises(mcax.BusyError):
        queue.add(transfers[0])
    assert queue.take(0) == [] and len(queue) == 1000

    ctx.send(me, b"x", 777)
    assert queue.take(60) == [transfers[777]] and transfers[777].wait(0) == [mcax.Message(me, 1, 777)]
    ctx.send(me, b"too long", 5)
    assert queue.take(60) == [transfers[5]] and len(queue) == 998
    with pytest.raises(mcax.TruncatedError):
        transfers[5].wait(0)

    ctx.close()
    assert sum(len(queue.take(0)) for _ in range(4)) == 998
    with pytest.raises(mcax.Error, match="clos"):
        queue.take()


def test_one_try_at_closing_revokes_a_region_that_another_thread_waits_on(ctx):
    region = ctx.register(np.zeros(8, np.int64), writable=True)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(region.wait_signal, 0, 0)
        with pytest.raises(TimeoutError):
            waiting.result(0.02)
        with contextlib.suppress(mcax.TimedOutError):
            region.close(0)
        assert isinstance(waiting.exception(60), mcax.RevokedError)
    with pytest.raises(mcax.RevokedError):
        ctx.attach(region.key).put(bytes(8))
