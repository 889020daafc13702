"""Sends, receives, probes and callbacks, with timeouts and lost peers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from peers import WORDS, echo, on_every_btl, stopped_sender, wait_for_disconnect

import mcax


@on_every_btl
def test_messages_of_unknown_size(ctx, start, settings):
    peer = start(echo).peer
    assert ctx.transport(peer) == settings["btl"]
    for size in (0, 1, 57, 4097, 70_000, 5_000_003):
        data = np.random.default_rng(size).bytes(size)
        ctx.send(peer, data)
        assert ctx.recv() == mcax.Message(peer, size, 0, data)


def test_probe_and_truncation(ctx, me):
    assert ctx.probe(7) is None
    ctx.send(me, b"abcdef", 7)
    assert ctx.probe(7, timeout=60) == mcax.Message(me, 6, 7)
    out = bytearray(4)
    with pytest.raises(mcax.TruncatedError, match="6 bytes"):
        ctx.recv_into(out, 7)
    assert out == b"abcd"


def test_a_timeout_loses_no_message(ctx, me):
    out = bytearray(2)
    for receive in (ctx.recv, lambda timeout: ctx.recv_into(out, timeout=timeout)):
        with pytest.raises(TimeoutError):
            receive(timeout=0.01)
    ctx.send(me, b"hi")
    assert ctx.recv(timeout=60).data == b"hi" and out == bytes(2)


def test_a_send_that_times_out_is_cancelled(ctx, me):
    with pytest.raises(mcax.TimedOutError, match="the operation was cancelled"):
        ctx.send(me, bytes(8 << 20), timeout=0.01)
    assert ctx.probe() is None


def send_sizes(ctx, parent, count):
    for size in range(1, count + 1):
        ctx.send(parent, bytes([size % 256]) * size * 37)


def test_threads_share_a_tag_of_unknown_sizes(ctx, start):
    start(send_sizes, 2000)
    with ThreadPoolExecutor(4) as threads:
        messages = list(threads.map(lambda _: ctx.recv(timeout=60).data, range(2000)))
    assert sorted(messages, key=len) == [bytes([size % 256]) * size * 37 for size in range(1, 2001)]


@on_every_btl
def test_a_lost_peer_is_raised_and_reported(ctx, start):
    child, lost = start(wait_for_disconnect), []
    ctx.on_peer_lost(lost.append)
    threading.Timer(0.05, child.process.kill).start()
    with pytest.raises(mcax.PeerLostError):
        ctx.recv(source=child.peer)
    assert ctx.progress(60) and lost == [child.peer] and ctx.transport(child.peer) is None


def test_disconnect(ctx, start):
    child = start(wait_for_disconnect)
    ctx.disconnect(child.peer)
    child.join()
    with pytest.raises(ConnectionError, match="disconnected"):
        ctx.send(child.peer, b"")


@pytest.mark.parametrize("settings", [{"max_callback_size": "1k"}], indirect=True)
def test_callbacks_may_wait_and_raise(ctx, me):
    seen = []

    def handle(message):
        if message.data == b"bad":
            raise KeyError
        seen.append(ctx.recv(5).data if message.data is None else message.data)

    ctx.on_message(5, handle)
    assert not ctx.progress()
    for data in (b"", b"bad", b"x" * 2000):
        ctx.transfer().send(me, data, 5)
    with pytest.raises(KeyError):
        while True:
            ctx.progress(60)
    assert ctx.progress(60) and seen == [b"", b"x" * 2000]

    ctx.on_message(5, None)
    ctx.send(me, b"plain", 5)
    assert ctx.recv(5).data == b"plain"


def test_progress_runs_no_more_callbacks_than_its_limit(ctx, me):
    seen = []
    for number in range(10):
        ctx.send(me, bytes([number]))
    ctx.send(me, b"", 1)
    ctx.recv(1)
    ctx.on_message(0, lambda message: seen.append(message.data[0]))
    assert ctx.progress(60, limit=4) and seen == [0, 1, 2, 3]
    assert ctx.progress(60) and seen == list(range(10))
    with pytest.raises(mcax.InvalidError, match="limit"):
        ctx.progress(limit=0)


def test_messages_of_unknown_tags_are_found_and_discarded(ctx, me):
    for tag in (0x105, 0x207, 0x109, 0x300):
        ctx.send(me, b"stale", tag)
    ctx.probe(0x300, timeout=60)
    assert ctx.probe(mask=0) == mcax.Message(me, 5, 0x105) and ctx.probe(0x200, mask=0xF00).tag == 0x207
    assert ctx.discard(0x100, mask=0xF00) == 2 and ctx.discard(0x207, me) == 1
    assert ctx.probe(mask=0).tag == 0x300


@pytest.mark.parametrize("settings", [{"btl_smcuda_use_cma": False}], indirect=True)
def test_a_stopped_sender_holds_up_only_its_own_messages(ctx, me, start):
    child = stopped_sender(ctx, start)
    with pytest.raises(mcax.TimedOutError, match=f"from peer {child.peer} was incomplete"):
        ctx.recv(timeout=60, data_timeout=0.01)
    ctx.send(me, b"other")
    assert ctx.recv(timeout=60).data == b"other"
    with pytest.raises(mcax.TimedOutError):
        ctx.recv(timeout=0.01)

    child.resume()
    out = np.zeros(WORDS, np.int64)
    assert ctx.probe() == ctx.recv_into(out, timeout=60) == mcax.Message(child.peer, out.nbytes, 0)
    assert (out == np.arange(WORDS)).all()
    with pytest.raises(mcax.TruncatedError, match="6 bytes"):
        ctx.recv_into(short := bytearray(3), timeout=60)
    assert short == b"sec"
