"""Cases with GPU buffers, for any libcuda.so.1. test_programs.py runs each in a process that loads the mock driver."""

import asyncio
import ctypes
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import gpu_memory
import numpy as np
import pytest
from gpu_memory import call, start_cuda

import mcax

WORDS, PAGE = 1 << 18, 4096


class GpuArray:
    def __init__(self, words, allocate=gpu_memory.allocate, **interface):
        self.pointer, self.like = ctypes.c_void_p(allocate(words.nbytes)), words
        gpu_memory.write(self.pointer.value, words)
        described = {
            "data": (self.pointer.value, False),
            "shape": words.shape,
            "typestr": words.dtype.str,
            "version": 3,
        }
        self.__cuda_array_interface__ = described | interface

    def read(self):
        return gpu_memory.read(self.pointer.value, self.like)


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


def mock_count(name):
    count = gpu_memory.driver().cuMockCount
    count.restype = ctypes.c_uint64
    return count(name.encode())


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


class HeldStream:
    """Work that is queued on this stream does not run until `release`. Without `handle`, the stream is new."""

    def __init__(self, handle=None):
        self.pointer, self.released = ctypes.c_void_p(handle), threading.Event()
        if handle is None:
            call("cuStreamCreate", ctypes.byref(self.pointer), 1)
        self.handle, self.release = self.pointer.value or 0, self.released.set
        self.hold = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: self.released.wait() and None)
        call("cuLaunchHostFunc", self.pointer, self.hold, None)

    def fill(self, array, byte):
        call("cuMemsetD8Async", array.pointer, byte, ctypes.c_size_t(array.like.nbytes), self.pointer)


def follow_stream(ctx, is_in_interface):
    source = GpuArray(np.zeros(WORDS, np.uint8))
    stream = HeldStream()
    stream.fill(source, 7)

    me, transfer = ctx.connect(ctx.address), ctx.transfer()
    if is_in_interface:
        source.__cuda_array_interface__["stream"] = stream.handle
    else:
        transfer.after(stream.handle)
    transfer.send(me, source).notify(me, b"after", 1)
    assert ctx.probe(timeout=0.05) is None
    stream.release()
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


def unclaimed_memory(ctx):
    """The accelerator is there, but does not know the address, as with another vendor's device."""
    array = GpuArray(np.zeros(4, int))
    array.__cuda_array_interface__["data"] = 4096, False
    assert_refused(ctx, array, "on a CUDA device, and the accelerator does not recognise")


def pinned_memory(ctx):
    pointer, me, stream = ctypes.c_void_p(), ctx.connect(ctx.address), HeldStream()
    call("cuMemHostAlloc", ctypes.byref(pointer), ctypes.c_size_t(4), 0)
    interface = {"data": (pointer.value, False), "shape": (4,), "typestr": "|u1", "stream": stream.handle}
    transfer = ctx.transfer().send(me, SimpleNamespace(__cuda_array_interface__=interface))
    assert ctx.probe(timeout=0.05) is None
    ctypes.memmove(pointer, b"late", 4)
    stream.release()
    assert ctx.recv(timeout=60).data == b"late"
    transfer.wait()


LAYERS, LAYER_PAGES = 80, 8


def numbered_layers():
    return np.arange(LAYERS * LAYER_PAGES * PAGE // 8).reshape(LAYERS, LAYER_PAGES, 4, 8, -1)


def run_layer_owner(address):
    start_cuda()
    with mcax.Context() as ctx, ctx.register([GpuArray(layer) for layer in numbered_layers()]) as region:
        ctx.send(ctx.connect(address), region.key.encode())
        ctx.recv()


def eighty_layers_in_one_launch(ctx):
    owner = multiprocessing.get_context("spawn").Process(target=run_layer_owner, args=(ctx.address,), daemon=True)
    owner.start()
    remote, theirs = ctx.attach(ctx.recv(timeout=60).data), numbered_layers()
    half = mcax.HeadSlice(count=4, local_heads=4, remote_heads=8, remote_start=4, rows=4)
    for heads, expected in (None, theirs), (half, theirs[:, :, :, 4:]):
        layers = [GpuArray(np.zeros_like(layer[:4], order="C")) for layer in expected]
        with ctx.register(layers, readable=False) as pool:
            launches, strided = mock_count("cuLaunchKernel"), ctx.counters()["accelerator_cuda_strided_launches"]
            remote.get_pages(pool, [0, 1, 2, 3], [6, 1, 4, 0], expected[0, 0].nbytes, heads=heads)
            assert mock_count("cuLaunchKernel") == launches + 1 and remote.path == "smcuda:cuda_ipc"
            assert ctx.counters()["accelerator_cuda_strided_launches"] == strided + 1
        assert np.array_equal([layer.read() for layer in layers], expected[:, [6, 1, 4, 0]])
    ctx.send(remote.owner, b"")
    owner.join()


def dlpack_producers_stream(ctx):
    class Producer(GpuTensor):
        def __dlpack_device__(self):
            return self.device, 0

        def __dlpack__(self, stream=None):
            if stream is not None:
                event = ctypes.c_void_p()
                call("cuEventCreate", ctypes.byref(event), 0)
                call("cuEventRecord", event, own_stream.pointer)
                call("cuStreamWaitEvent", ctypes.c_void_p(stream), event, 0)
            return super().__dlpack__()

    array, me = GpuArray(np.zeros(WORDS, np.uint8)), ctx.connect(ctx.address)
    own_stream = HeldStream()
    own_stream.fill(array, 7)
    transfer = ctx.transfer().send(me, Producer(array, DLPACK_CUDA))
    assert ctx.probe(timeout=0.05) is None
    own_stream.release()
    assert ctx.recv().data == bytes([7]) * WORDS
    transfer.wait()


def torch_stand_in(current_streams):
    """PyTorch's CUDA build cannot run on the mock driver. This returns a maker of tensors that answer as its would.

    `current_streams` has the handle of the current stream for each device.
    """
    import torch

    class CudaTensor(torch.Tensor):
        is_cuda, is_cpu = True, False
        device = property(lambda self: torch.device("cuda", self.device_index))

        def data_ptr(self):
            return self.array.pointer.value

        def untyped_storage(self):
            return SimpleNamespace(data_ptr=self.data_ptr, nbytes=lambda: self.array.like.nbytes, owner=self.array)

    def make(device, words=None, allocate=gpu_memory.allocate):
        start_cuda(device)
        words = np.zeros(WORDS, np.uint8) if words is None else words
        tensor = torch.from_numpy(words).as_subclass(CudaTensor)
        tensor.array, tensor.device_index = GpuArray(words, allocate), device
        return tensor

    torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=current_streams[device.index])
    return make


def torch_current_stream(ctx):
    """Each use is made with GPU 1's work still queued, in a thread that has no CUDA context or that of GPU 0."""
    current_streams, me, out = [0, 0], ctx.connect(ctx.address), np.zeros(WORDS, np.uint8)
    make = torch_stand_in(current_streams)
    tensor, remote = make(1), ctx.attach(ctx.register(out, writable=True).key)
    pool = ctx.register([tensor])

    def by_message(send):
        transfer = ctx.transfer().recv_into(out)
        send()
        transfer.wait()

    uses = [
        lambda: remote.put(tensor),
        lambda: remote.put_pages(pool, [0], [0], WORDS),
        lambda: remote.put([tensor]),
        lambda: by_message(lambda: ctx.send(me, tensor)),
        lambda: by_message(lambda: ctx.transfer().notify(me, tensor).wait()),
        lambda: ctx.attach(ctx.register(tensor).key).get(out),
        lambda: ctx.attach(asyncio.run(ctx.register_async(pool)).key).get(out),
        lambda: ctx.attach(ctx.publish({"w": tensor}).key).get_state_dict({"w": out}),
    ]
    for number, use in enumerate(2 * uses, 1):
        stream = HeldStream(0 if number <= len(uses) else None)
        current_streams[1] = stream.handle
        stream.fill(tensor.array, number)
        with ThreadPoolExecutor(1, initializer=start_cuda if number % 2 else None) as threads:
            running = threads.submit(use)
            with pytest.raises(TimeoutError):
                running.result(0.02)
            stream.release()
            running.result(60)
        assert (out == number).all(), number

    # Work that was queued earlier must not overwrite what a get delivers.
    stream = HeldStream()
    current_streams[1] = stream.handle
    stream.fill(tensor.array, 0)
    transfer = ctx.transfer().get(remote, tensor)
    stream.release()
    transfer.wait()
    call("cuCtxSynchronize")
    assert np.array_equal(tensor.array.read(), out)

    stream = HeldStream()
    current_streams[1] = stream.handle
    ctx.transfer(follow_streams=False).put(remote, tensor).put(remote, pool).wait(60)
    ctx.register(tensor, follow_streams=False).close()
    with mcax.Context(follow_streams=False) as other:
        other.attach(ctx.register(out).key).get(tensor, timeout=60)
    stream.release()

    with mcax.Context({"accelerator": "^cuda"}) as other:
        assert_refused(other, tensor, r"on a CUDA device, and no accelerator is selected for that \(cuda: \w")


def after_another_gpus_default_stream(ctx):
    start_cuda(1)
    array, me = GpuArray(np.zeros(WORDS, np.uint8)), ctx.connect(ctx.address)
    stream = HeldStream(0)
    stream.fill(array, 7)
    start_cuda(0)
    transfer = ctx.transfer().after(0, of=array).send(me, array)
    assert ctx.probe(timeout=0.05) is None
    stream.release()
    assert ctx.recv().data == bytes([7]) * WORDS
    transfer.wait()


if __name__ == "__main__":
    start_cuda()
    with mcax.Context() as context:
        globals()[sys.argv[1]](context)
