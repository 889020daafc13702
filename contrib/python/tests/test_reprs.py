"""What objects and exceptions say about themselves."""

import asyncio
import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from peers import WORDS, attach_and_wait, attach_to_child, echo, serve_words, stopped_sender

import mcax

COPY_PATH = pytest.mark.parametrize("settings", [{"btl": "smcuda", "btl_smcuda_use_cma": False}], indirect=True)


def described(*objects):
    return [re.sub(r" 0x\w+", "", repr(each)) for each in objects]


@pytest.fixture
def objects(ctx, me):
    region = ctx.register([bytearray(8), bytearray(8)], writable=True)
    queue, transfer = ctx.transfer_queue(), ctx.transfer().recv_into(bytearray(1), 7)
    queue.add(transfer)
    return ctx, region, ctx.attach(region.key), transfer, queue, ctx.alloc(4096)


def test_each_repr_tells_the_state_from_open_to_closed(ctx, me, objects):
    _, region, remote, transfer, _, _ = objects
    assert described(*objects) == [
        f"<mcax.Context: open, at {ctx.host_port}>",
        "<mcax.Region: open, 16 bytes, readable and writable>",
        f"<mcax.Remote: open, 16 bytes in 2 buffers, of peer {me}, by {remote.path}>",
        "<mcax.Transfer: 1 operation to wait for>",
        "<mcax.TransferQueue: 1 transfer>",
        "<mcax.Memory: 4096 bytes>",
    ]
    remote.close()
    region.close()
    assert all(": closed, 16 bytes" in text for text in described(region, remote))
    ctx.close()
    assert transfer.done()
    assert described(ctx, *objects[3:]) == [
        "<mcax.Context: closed>",
        "<mcax.Transfer: context closed, 0 operations to wait for, failed with CancelledError>",
        "<mcax.TransferQueue: context closed, 1 transfer>",
        "<mcax.Memory: 4096 bytes>",
    ]


def test_no_repr_shows_a_key_or_an_address(ctx, me, objects):
    key = objects[1].key
    ctx.send(me, key.encode())
    ctx.send_object(me, {"address": ctx.address}, 1)
    with pytest.raises(mcax.InvalidError) as caught:
        ctx.attach(key[:-1])
    shown = repr([*objects, ctx.attach_later(key), ctx.recv(), ctx.recv_object(1), caught.value, ctx.parameters()])
    assert f"size={len(key)}, tag=0, data=..." in shown and "value=<dict>" in shown
    assert not any(secret[at : at + 16] in shown for secret in (key, ctx.address) for at in range(len(secret) - 15))


def test_a_repr_neither_connects_nor_disturbs_a_wait(ctx, soon):
    with mcax.Context() as owner:
        remote = ctx.attach_later(owner.register(bytes(1)).key)
        assert described(remote) == ["<mcax.Remote: open, 1 byte in 1 buffer, not attached>"]
        assert "owner" not in vars(remote)
    transfer, sleeps = ctx.transfer().recv_into(bytearray(1)), ctx.counters()["sleeps"]
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(transfer.wait)
        soon(lambda: ctx.counters()["sleeps"] > sleeps)
        during = described(transfer)
        transfer.cancel()
        assert during == ["<mcax.Transfer: 1 operation to wait for>"]
        assert isinstance(waiting.exception(60), mcax.CancelledError)


def test_reprs_work_in_a_forked_child_and_after_a_failed_open(objects):
    if (pid := os.fork()) == 0:
        status = 1
        try:
            status = not all("inherited" in text for text in described(*objects))
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0
    with pytest.raises(mcax.InvalidError) as caught:
        mcax.Context({"no_such_thing": 1})
    assert described(caught.traceback[-1].locals["self"]) == ["<mcax.Context: not opened>"]


def assert_names(child, kind, call):
    with pytest.raises(kind, match=rf"pid {child.process.pid}\b") as caught:
        call()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.peer) == (kind, str(caught.value), child.peer)
    assert caught.value.peer == child.peer and getattr(copy, "transfer", None) is None


@COPY_PATH
def test_timeouts_and_losses_name_their_peer(ctx, start):
    start(echo)  # so that the peer in question is not the first
    child = start(serve_words)
    remote, out = attach_to_child(ctx, child), np.zeros(WORDS, int)
    child.stop()
    pending = ctx.transfer().get(remote, out)
    for call in (
        lambda: pending.wait(0),
        lambda: remote.get(out, timeout=0),
        lambda: ctx.recv(source=child.peer, timeout=0),
        lambda: ctx.recv_into(out, source=child.peer, timeout=0),
        lambda: ctx.send(child.peer, out, timeout=0),
        lambda: ctx.send_object(child.peer, out, timeout=0),
    ):
        assert_names(child, mcax.TimedOutError, call)
    child.process.kill()
    assert_names(child, mcax.PeerLostError, pending.wait)
    assert_names(child, mcax.PeerLostError, lambda: asyncio.run(remote.get_async(out)))
    assert_names(child, mcax.PeerLostError, lambda: ctx.recv(source=child.peer))


@COPY_PATH
def test_a_stalled_message_names_its_sender(ctx, start):
    child = stopped_sender(ctx, start)
    assert_names(child, mcax.TimedOutError, lambda: ctx.recv(data_timeout=0))


def test_a_close_names_the_stopped_reader(ctx, start):
    region, child = ctx.register(ctx.alloc(4096), writable=True), start(attach_and_wait)
    ctx.send(child.peer, region.key.encode())
    ctx.recv(timeout=60)
    child.stop()
    assert_names(child, mcax.TimedOutError, lambda: region.close(0))
    assert_names(child, mcax.TimedOutError, lambda: ctx.close(0))
    assert described(ctx, region) == [
        "<mcax.Context: closing>",
        "<mcax.Region: closing, 4096 bytes, readable and writable>",
    ]


def test_an_error_about_no_peer_has_none(ctx, me):
    with pytest.raises(mcax.TimedOutError):
        ctx.recv(source=me, timeout=0)
    for call in (lambda: ctx.recv(timeout=0), lambda: ctx.attach("nonsense"), lambda: ctx.send(me, b"", tag=-1)):
        with pytest.raises(mcax.Error) as caught:
            call()
        assert caught.value.peer is None
