"""Functions that peer processes run, and helpers, for several test modules."""

import asyncio
import contextlib

import numpy as np
import pytest

import mcax

WORDS = 1 << 20
on_every_btl = pytest.mark.parametrize(
    "settings", [{"btl": "smcuda"}, {"btl": "tcp"}, {"btl": "ucx"}], ids=["smcuda", "tcp", "ucx"], indirect=True
)

on_paths_that_need_the_owner = pytest.mark.parametrize(
    "settings",
    [{"btl": "smcuda", "btl_smcuda_use_cma": False}, {"btl": "tcp"}, {"btl": "ucx"}],
    ids=["copy", "tcp", "ucx"],
    indirect=True,
)


def wait_for_disconnect(ctx, parent):
    with contextlib.suppress(mcax.PeerLostError):
        ctx.recv(123456, parent)


def serve_words(ctx, parent, writable=True):
    with ctx.register(np.arange(WORDS), writable=writable) as region:
        ctx.send(parent, region.key.encode())
        wait_for_disconnect(ctx, parent)


def attach_and_wait(ctx, parent):
    with ctx.attach(ctx.recv().data.decode()):
        ctx.send(parent, b"")
        wait_for_disconnect(ctx, parent)


def echo(ctx, parent):
    with contextlib.suppress(mcax.PeerLostError):
        while True:
            ctx.send(parent, ctx.recv(source=parent).data)


def attach_to_child(ctx, child):
    return ctx.attach(ctx.recv(source=child.peer).data.decode())


def send_words(ctx, parent):
    """Posts a message whose bytes move only while this process runs, if CMA is off, and then a short one."""
    ctx.transfer().send(parent, np.arange(WORDS)).send(parent, b"second")
    ctx.send(parent, b"posted", 1)
    wait_for_disconnect(ctx, parent)


def stopped_sender(ctx, start):
    child = start(send_words)
    ctx.recv(1, timeout=60)
    child.stop()
    return child


def publish_arrays(ctx, parent):
    region = asyncio.run(ctx.publish_async({"columns": np.arange(WORDS).reshape(1024, 1024)}))
    ctx.send(parent, region.key.encode())
    wait_for_disconnect(ctx, parent)
