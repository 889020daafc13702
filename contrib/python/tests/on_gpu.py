"""Cases with GPU buffers, for any libcuda.so.1. test_programs.py runs each in a process that loads the mock driver."""

import ctypes
import multiprocessing
import sys
import threading
from functools import partial

import numpy as np
import pytest

import mcax

WORDS, PAGE = 1 << 18, 4096
cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    assert getattr(cuda, name)(*arguments) == 0, name


def start_cuda():
    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)


class GpuArray:
    def __init__(self, words, **interface):
        self.pointer, self.like = ctypes.c_void_p(), words
        call("cuMemAlloc_v2", ctypes.byref(self.pointer), ctypes.c_size_t(words.nbytes))
        call("cuMemcpyHtoD_v2", self.pointer, words.ctypes, ctypes.c_size_t(words.nbytes))
        call("cuCtxSynchronize")
        described = {
            "data": (self.pointer.value, False),
            "shape": words.shape,
            "typestr": words.dtype.str,
            "version": 3,
        }
        self.__cuda_array_interface__ = described | interface

    def read(self):
        words = np.empty_like(self.like)
        call("cuMemcpyDtoH_v2", words.ctypes, self.pointer, ctypes.c_size_t(words.nbytes))
        return words


DLPACK_CUDA, DLPACK_ROCM = 2, 10


class GpuTensor:
    """Offers a GpuArray through DLPack, in a capsule of NumPy's whose address and device are overwritten."""

    def __init__(self, array, device):
        self.array, self.device = array, device

    def __dlpack__(self):
        capsule = np.empty_like(self.array.like).__dlpack__()
        get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint64.from_address(tensor).value = self.array.pointer.value
        ctypes.c_int32.from_address(tensor + 8).value = self.device
        return capsule


def run_owner(address):
    start_cuda()
    with mcax.Context() as ctx, ctx.register(GpuArray(np.arange(WORDS))) as region:
        parent = ctx.connect(address)
        ctx.send(parent, region.key.encode())
        out = GpuArray(np.zeros(WORDS, int))
        ctx.recv_into(out)
        ctx.send(parent, out.read())


def pages_and_messages(ctx):
    owner = multiprocessing.get_context("spawn").Process(target=run_owner, args=(ctx.address,), daemon=True)
    owner.start()
    remote, pool = ctx.attach(ctx.recv(timeout=60).data.decode()), GpuArray(np.zeros(WORDS, int))
    ids = np.arange(8 * WORDS // PAGE)
    remote.get_pages(pool, ids, ids[::-1], PAGE)
    expected = np.arange(WORDS).reshape(len(ids), -1)[::-1].ravel()
    assert remote.path == "smcuda:cuda_ipc" and (pool.read() == expected).all()
    ctx.send(remote.owner, pool)
    assert ctx.recv().data == expected.tobytes()
    owner.join()


def follow_stream(ctx, is_in_interface):
    stream, release = ctypes.c_void_p(), threading.Event()
    call("cuStreamCreate", ctypes.byref(stream), 1)
    source = GpuArray(np.zeros(WORDS, np.uint8), stream=stream.value if is_in_interface else None)
    block_stream = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: release.wait() and None)
    call("cuLaunchHostFunc", stream, block_stream, None)
    call("cuMemsetD8Async", source.pointer, 7, ctypes.c_size_t(WORDS), stream)

    me, transfer = ctx.connect(ctx.address), ctx.transfer()
    if not is_in_interface:
        transfer.after(stream.value)
    transfer.send(me, source).notify(me, b"after", 1)
    assert ctx.probe(timeout=0.05) is None
    release.set()
    assert ctx.recv().data == bytes([7]) * WORDS and ctx.recv(1).data == b"after"
    transfer.wait()


def after_a_stream(ctx):
    follow_stream(ctx, False)


def after_the_interfaces_stream(ctx):
    follow_stream(ctx, True)


def refusals(ctx):
    remote = ctx.attach(ctx.register(bytes(64)).key)
    read_only = GpuArray(np.zeros(4, int))
    read_only.__cuda_array_interface__["data"] = read_only.pointer.value, True
    for out, words in ((read_only, "read-only"), (GpuArray(np.zeros(4, int), strides=(16,)), "not contiguous")):
        try:
            remote.get(out)
        except mcax.InvalidError as error:
            assert words in str(error)
        else:
            raise AssertionError(words)


def assert_refused(ctx, buffer, words):
    me, remote = ctx.connect(ctx.address), ctx.attach(ctx.register(bytearray(64), writable=True).key)
    for use in ctx.register, remote.get, remote.put, partial(ctx.send, me), partial(ctx.recv_into, timeout=0):
        with pytest.raises(mcax.UnsupportedError, match=words):
            use(buffer)


def without_accelerator(_):
    with mcax.Context({"accelerator": "^cuda"}) as ctx:
        array = GpuArray(np.zeros(4, int))
        for buffer in array, GpuTensor(array, DLPACK_CUDA):
            assert_refused(ctx, buffer, r"on a CUDA device, and no accelerator is selected for that \(cuda: \w")


def by_dlpack(ctx):
    array = GpuArray(np.zeros(4, int))
    ctx.attach(ctx.register(np.arange(4)).key).get(GpuTensor(array, DLPACK_CUDA))
    assert array.read().tolist() == [0, 1, 2, 3]
    assert_refused(ctx, GpuTensor(array, DLPACK_ROCM), "on a ROCm device.*cuda: it knows only CUDA memory")


if __name__ == "__main__":
    start_cuda()
    with mcax.Context() as context:
        globals()[sys.argv[1]](context)
