"""Fixtures. A peer is a real process, which runs a function with a context that is connected to the test's."""

import faulthandler
import multiprocessing
import os
import signal
import time

import pytest

import mcax

TIMEOUT_SECONDS = 60
TAG_HELLO = 999


def _be_peer(function, address, settings, arguments):
    with mcax.Context(settings) as ctx:
        parent = ctx.connect(address)
        ctx.send(parent, b"", TAG_HELLO)
        function(ctx, parent, *arguments)


class Child:
    def __init__(self, ctx, settings, function, arguments, method):
        self.process = multiprocessing.get_context(method).Process(
            target=_be_peer, args=(function, ctx.address, settings, arguments)
        )
        self.process.start()
        self.peer = ctx.recv(TAG_HELLO, timeout=TIMEOUT_SECONDS).source

    def stop(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def join(self):
        self.process.join(TIMEOUT_SECONDS)
        assert self.process.exitcode == 0


@pytest.fixture(autouse=True)
def deadline():
    faulthandler.dump_traceback_later(5 * TIMEOUT_SECONDS, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def settings(request):
    return getattr(request, "param", {})


@pytest.fixture
def ctx(settings):
    with mcax.Context(settings) as context:
        yield context


@pytest.fixture
def me(ctx):
    return ctx.connect(ctx.address)


@pytest.fixture
def start(ctx, settings):
    children = []

    def start_child(function, *arguments, method="spawn"):
        children.append(Child(ctx, settings, function, arguments, method))
        return children[-1]

    yield start_child
    for child in children:
        child.process.kill()
        child.process.join()


@pytest.fixture
def soon():
    def wait_until(condition):
        give_up = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < give_up
            time.sleep(0.001)

    return wait_until
