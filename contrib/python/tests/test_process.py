"""Threads, signals, forks and the interpreter's exit."""

import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from peers import attach_and_wait, attach_to_child, echo, serve_words

import mcax


def test_waits_let_other_threads_run_and_end_with_the_context(ctx):
    waits = (ctx.recv, lambda: ctx.recv_into(bytearray(1)), lambda: ctx.probe(timeout=None), lambda: ctx.progress(None))
    with ThreadPoolExecutor(len(waits)) as threads:
        futures = [threads.submit(wait) for wait in waits]
        time.sleep(0.2)
        assert not any(future.done() for future in futures)
        ctx.close()
        assert all(isinstance(future.exception(60), mcax.InvalidError | mcax.CancelledError) for future in futures)


def test_a_wait_releases_the_gil(ctx, soon):
    """Only a thread that runs during the wait can find the transfer in use."""
    transfer = ctx.transfer().recv_into(bytearray(1))
    with ThreadPoolExecutor(1) as threads:
        sleeps = ctx.counters()["sleeps"]
        waiting = threads.submit(transfer.wait)
        soon(lambda: ctx.counters()["sleeps"] > sleeps)
        with pytest.raises(mcax.BusyError, match="another thread"):
            soon(lambda: transfer.recv_into(bytearray(1)) is None)
        transfer.cancel()
        assert isinstance(waiting.exception(60), mcax.CancelledError)


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_multiprocessing(ctx, start, method):
    child = start(echo, method=method)
    ctx.send(child.peer, b"there and back")
    assert ctx.recv().data == b"there and back"
    ctx.disconnect(child.peer)
    child.join()


def test_a_forked_child_leaves_the_parents_objects_alone(ctx, start):
    objects = [attach_to_child(ctx, start(serve_words)), ctx.alloc(4096), ctx.register(bytes(8)), ctx.transfer()]
    if (pid := os.fork()) == 0:
        status = 1
        try:
            for use in (ctx.recv, lambda: objects[0].get(bytearray(8)), lambda: memoryview(objects[1])):
                with pytest.raises(mcax.InvalidError, match="parent"):
                    use()
            objects[2].close()
            ctx.close()
            objects.clear()
            gc.collect()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0
    assert objects[0].atomic(8, "or", 0) == 1 and ctx.attach(objects[2].key).size == 8


def run_script(script, *arguments):
    prelude = """
import asyncio, signal, sys, threading, mcax
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
ctx = mcax.Context()
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", prelude + script, *arguments], text=True, **pipes)


@pytest.mark.parametrize(
    "wait",
    [
        "ctx.recv()",
        "ctx.recv_into(bytearray(1))",
        "ctx.send(ctx.connect(ctx.address), bytes(8 << 20))",
        "ctx.progress(None)",
        "asyncio.run(ctx.recv_async())",
    ],
)
def test_ctrl_c_ends_a_wait(wait):
    with run_script(f"with ctx:\n print(flush=True)\n {wait}") as script:
        script.stdout.readline()
        time.sleep(0.2)
        script.send_signal(signal.SIGINT)
        assert script.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")


def test_an_interrupted_receive_loses_no_message(ctx, me):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    for microseconds in range(1, 40):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
            ctx.recv_into(bytearray(1))
        ctx.send(me, b"x")
        assert ctx.recv(timeout=5).data == b"x"
    signal.signal(signal.SIGALRM, before)


def test_exit_delivers_completed_sends_and_ignores_a_waiting_thread(ctx):
    script = """
threading.Thread(target=ctx.progress, args=(None,), daemon=True).start()
peer, pending = ctx.connect(sys.argv[1]), ctx.transfer().recv_into(ctx.alloc(8))
for i in range(1000):
    ctx.send(peer, bytes(1000))
"""
    with run_script(script, ctx.address) as process:
        assert process.wait(60) == 0
    assert [ctx.recv(timeout=60).size for _ in range(1000)] == [1000] * 1000


def send_address_then_attach(ctx, parent):
    ctx.send(parent, ctx.address.encode())
    attach_and_wait(ctx, ctx.probe(timeout=None).source)


def test_exit_is_not_blocked_by_a_stopped_initiator(ctx, start):
    script = """
ctx.send(ctx.connect(sys.stdin.readline()), ctx.register(bytearray(1 << 20), writable=True).key.encode())
ctx.recv()
print(flush=True)
sys.stdin.readline()
"""
    child = start(send_address_then_attach)
    with run_script(script) as process:
        print(ctx.recv().data.decode(), file=process.stdin, flush=True)
        process.stdout.readline()
        child.stop()
        assert process.communicate("\n", timeout=60)[1] == "" and process.returncode == 0


def test_exit_closes_last_and_quietly():
    """The handler is registered before any context exists, so it runs after every later one."""
    script = """
import atexit
atexit.register(lambda: (ctx.send(me, b"still open", 1), print(ctx.recv(1).data.decode())))
import threading, mcax
ctx = mcax.Context()
me = ctx.connect(ctx.address)
ctx.on_message(2, lambda message: ctx.send(me, message.data, 2))
ctx.send(me, b"for ever", 2)

def serve():
    while True:
        ctx.progress(None)

for wait in serve, ctx.recv, lambda: ctx.recv_into(bytearray(1)), lambda: ctx.recv_object(3):
    threading.Thread(target=wait, daemon=True).start()
"""
    for _ in range(40 if os.environ.get("MCAX_TEST_FULL") else 3):
        ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
        assert (ended.returncode, ended.stdout, ended.stderr) == (0, "still open\n", "")
