"""What the peers of several modules do."""

import contextlib

import numpy as np
import pytest

import mcax

WORDS = 1 << 20
on_every_btl = pytest.mark.parametrize(
    "settings", [{"btl": "smcuda"}, {"btl": "ucx"}], ids=["smcuda", "ucx"], indirect=True
)


def stand_by(ctx, lead):
    with contextlib.suppress(mcax.PeerLostError):
        ctx.recv(123456, lead)


def own_words(ctx, lead, writable=True):
    with ctx.register(np.arange(WORDS), writable=writable) as region:
        ctx.send(lead, region.key.encode())
        stand_by(ctx, lead)


def hold_region(ctx, lead):
    with ctx.attach(ctx.recv().data.decode()):
        ctx.send(lead, b"")
        stand_by(ctx, lead)


def echo(ctx, lead):
    with contextlib.suppress(mcax.PeerLostError):
        while True:
            ctx.send(lead, ctx.recv(source=lead).data)


def attach_offer(ctx, child):
    return ctx.attach(ctx.recv(source=child.peer).data.decode())
