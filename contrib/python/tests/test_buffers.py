"""Which objects are accepted as buffers, and how long the package keeps them alive."""

import array
import contextlib
import ctypes
import gc
import mmap
import os
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from peers import WORDS, attach_to_child, serve_words

import mcax


class OnlyDLPack:
    def __init__(self, wrapped):
        self.__dlpack__ = wrapped.__dlpack__


@pytest.mark.parametrize(
    "make",
    [
        lambda ctx: bytearray(16),
        lambda ctx: array.array("d", [0, 0]),
        lambda ctx: mmap.mmap(-1, 16),
        lambda ctx: ctx.alloc(16),
        lambda ctx: np.zeros(2, [("Offset", "i8")]),
        lambda ctx: np.zeros((3, 2, 2), np.float32)[1],
    ],
)
def test_any_buffer_is_filled_in_place(ctx, make):
    out = make(ctx)
    ctx.attach(ctx.register(bytes(range(16))).key).get(out)
    assert bytes(out) == bytes(range(16))


def test_dlpack_with_an_offset(ctx):
    whole = np.zeros(4, np.uint16)
    ctx.attach(ctx.register(OnlyDLPack(np.array(7, np.uint16))).key).get(OnlyDLPack(whole[2:3]))
    assert list(whole) == [0, 0, 7, 0]


@pytest.mark.parametrize(
    ("out", "words"),
    [
        (bytes(4), r"`out` \(bytes\) is read-only"),
        (np.frombuffer(bytes(4), np.uint8), "read-only"),
        (np.zeros(8, np.uint8)[::2], r"`out` \(ndarray\) is not contiguous"),
        (np.zeros((2, 2), np.uint8).T, "not contiguous"),
        (OnlyDLPack(np.zeros((2, 2), np.uint8).T), "not contiguous"),
        (np.array([None]), "Python objects"),
        (np.zeros(1, [("a", "O")]), "Python objects"),
        ((ctypes.py_object * 1)(None), "Python objects"),
        (np.zeros(1, "datetime64[s]"), "integer type"),
    ],
)
def test_an_unfit_destination_is_refused_by_name(ctx, out, words):
    with pytest.raises(mcax.InvalidError, match=words):
        ctx.attach(ctx.register(bytes(8)).key).get(out)


def test_other_refusals(ctx):
    with pytest.raises(mcax.InvalidError, match="read-only"):
        ctx.register(bytes(4), writable=True)
    with pytest.raises(TypeError, match="str"):
        ctx.register("text")


def test_torch_tensors(ctx, start):
    import torch

    remote, out = attach_to_child(ctx, start(serve_words)), torch.frombuffer(ctx.alloc(8 * WORDS), dtype=torch.int64)
    remote.get_pages(out, torch.arange(WORDS // 512), torch.arange(WORDS // 512, dtype=torch.int32), 4096)
    assert torch.equal(out, torch.arange(WORDS))

    halves, copy = torch.randn(4, 5).bfloat16(), torch.zeros(5, dtype=torch.bfloat16)
    ctx.attach(ctx.register(halves[2]).key).get(copy)
    assert torch.equal(copy, halves[2])
    with pytest.raises(mcax.InvalidError, match="Tensor.* not contiguous"):
        remote.get(halves.t())
    with pytest.raises(mcax.InvalidError, match="sign"):
        remote.put(torch.tensor([1 + 2j]).conj().imag)


def test_a_region_keeps_its_buffer(ctx):
    data = np.arange(100_000)
    alive, region = weakref.ref(data), ctx.register(data)
    remote = ctx.attach(region.key)
    del data
    gc.collect()
    assert alive() is not None
    region.close()
    assert alive() is None

    remote, out = ctx.attach(ctx.register(np.arange(100_000)).key), np.zeros(100_000, int)
    gc.collect()
    remote.get(out)
    assert out[-1] == 99_999


def test_a_buffer_in_use_cannot_be_resized(ctx):
    out = bytearray(8)
    transfer = ctx.transfer().recv_into(out)
    with pytest.raises(BufferError):
        out.clear()
    transfer.cancel()
    with pytest.raises(mcax.CancelledError):
        transfer.wait()
    out.clear()


def test_a_timeout_leaves_no_cycle_that_keeps_the_buffer(ctx):
    def time_out(out):
        with contextlib.suppress(mcax.TimedOutError):
            ctx.recv_into(out, timeout=0)
        return weakref.ref(out)

    gc.disable()
    try:
        alive = time_out(np.zeros(8))
        assert alive() is None
    finally:
        gc.enable()


def test_a_transfer_in_a_garbage_cycle_keeps_its_buffer(ctx, me):
    data = np.arange(WORDS)
    alive, cycle = weakref.ref(data), [data, ctx.transfer().send(me, data)]
    cycle.append(cycle)
    del data, cycle
    gc.collect()
    assert alive() is not None
    assert ctx.recv().data == np.arange(WORDS).tobytes()
    ctx.send(me, b"")
    ctx.recv()
    assert alive() is None


def test_other_threads_run_while_memory_is_freed(ctx):
    """With so long a switch interval, the other thread can count only while a call has released the GIL."""
    turns, stop = [], threading.Event()

    def count():
        while not stop.wait(0.0001):
            turns.append(None)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=count)
    deadline, has_run = time.monotonic() + 30, False
    sys.setswitchinterval(1000)
    thread.start()
    try:
        while not has_run and time.monotonic() < deadline:
            memory = ctx.alloc(4 << 20)
            before = len(turns)
            del memory
            has_run = len(turns) > before
    finally:
        stop.set()
        sys.setswitchinterval(interval)
        thread.join()
    assert has_run


def test_allocated_memory_outlives_its_context():
    with mcax.Context() as ctx:
        words = np.frombuffer(ctx.alloc(8 * WORDS), np.int64)
        words[:] = 3
        ctx.register(words)
    del ctx
    gc.collect()
    assert words.sum() == 3 * WORDS


def test_everything_in_one_garbage_cycle_is_freed():
    def make_cycle():
        ctx = mcax.Context()
        memory, data = ctx.alloc(1 << 20), np.zeros(8)
        region = ctx.register(memory)
        cycle = [ctx, memory, region, ctx.attach(region.key), ctx.transfer().recv_into(data), ctx.register(data)]
        ctx.on_peer_lost(cycle.append)
        return weakref.ref(data)

    gc.collect()
    before, alive = os.listdir("/proc/self/fd"), make_cycle()
    gc.collect()
    assert alive() is None and os.listdir("/proc/self/fd") == before


def test_dlpack_with_elements_of_less_than_a_byte(ctx):
    class Nibbles:
        def __init__(self, wrapped):
            self.wrapped = wrapped

        def __dlpack__(self):
            capsule = self.wrapped.__dlpack__()
            get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            ctypes.c_uint8.from_address(tensor + 21).value = 4  # DLTensor.dtype.bits
            return capsule

    out = np.zeros(5, np.uint8)
    remote = ctx.attach(ctx.register(b"12345").key)
    remote.get(Nibbles(out))
    assert out.tobytes() == b"123\0\0"
    with pytest.raises(mcax.InvalidError, match="4 bits and is not contiguous"):
        remote.get(Nibbles(out[::2]))
