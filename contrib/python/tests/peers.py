"""Functions that peer processes run, and helpers, for several test modules."""

import contextlib

import numpy as np
import pytest

import mcax

WORDS = 1 << 20
on_every_btl = pytest.mark.parametrize(
    "settings", [{"btl": "smcuda"}, {"btl": "ucx"}], ids=["smcuda", "ucx"], indirect=True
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
