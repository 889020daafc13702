"""Imitations of PyTorch's CUDA tensors, from each of its allocators, between two processes on the mock driver.

Each case is a pair of processes. They are forked from this one, which has imported PyTorch but has not started CUDA.
"""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import gpu_memory
import numpy as np
import pytest
from gpu_memory import MIB, call, start_cuda
from on_gpu import mock_count, torch_stand_in

import mcax

# A layer has 1.5 MiB, and a segment's handles 2 MiB. So layers and pages straddle handles.
LAYERS, PAGES, PAGE = 3, 16, 3 << 15
LAYER = PAGES * PAGE
TIMEOUT = 60
current_streams = [0, 0]
make = torch_stand_in(current_streams)


def numbered(seed, size=LAYER):
    return np.arange(size // 8) + (seed << 40)


def tensor_of(allocator, device, seed, size=LAYER):
    start_cuda(device)
    return make(device, numbered(seed, size), gpu_memory.allocator(allocator, device))


def holds(tensor, seed):
    return np.array_equal(tensor.array.read(), numbered(seed, tensor.array.like.nbytes))


def meet(ctx, peer):
    ctx.send(peer, b"", 1)
    ctx.recv(1, timeout=TIMEOUT)


@contextmanager
def moving(ctx, staged=0, relayed=0):
    """Checks how many bytes the block stages through the host and relays, by mcax's counts and by the driver's."""

    def counts():
        counters, by_host = ctx.counters(), mock_count("bytes_pinned") + mock_count("bytes_pageable")
        return np.array([counters["staged_bytes"], by_host, counters["relayed_bytes"]])

    before = counts()
    yield
    assert (counts() - before).tolist() == [staged, staged, relayed] and mock_count("bytes_through_host") == 0


# ---- Pages and messages, for each pair of allocators and GPUs ----

IDS = np.random.default_rng(1).permutation(PAGES)


def own_layers(ctx, peer, allocator, device):
    layers = [tensor_of(allocator, device, seed) for seed in range(LAYERS)]
    with ctx.register(layers, writable=True) as region:
        ctx.send(peer, region.key.encode())
        ctx.recv(1, timeout=TIMEOUT)
    for seed, layer in enumerate(layers):  # page IDS[i] has gone to page i
        assert np.array_equal(layer.array.read().reshape(PAGES, -1), numbered(seed).reshape(PAGES, -1)[IDS])
    ctx.send(peer, tensor_of(allocator, device, 7))


def use_layers(ctx, peer, allocator, device, path):
    layers = [tensor_of(allocator, device, 9) for _ in range(LAYERS)]
    start_cuda(0)  # mcax must not go by the thread's GPU, nor by another on which the process has a context
    is_direct, ways = path in ("smcuda:cuda_ipc", "smcuda:cuda_vmm"), {"smcuda:staged": "staged"}
    through = lambda size: {} if is_direct else {ways.get(path, "relayed"): size}  # noqa: E731
    with ctx.attach(ctx.recv(timeout=TIMEOUT).data) as remote, ctx.register(layers, readable=False) as pool:
        with moving(ctx, **through(2 * LAYERS * LAYER)):
            remote.get_pages(pool, range(PAGES), IDS, PAGE)
            remote.put_pages(pool, IDS[::-1], IDS[::-1], PAGE)
        assert remote.path == path, (remote.path, remote.path_reason)
        assert bool(remote.path_reason) != is_direct
    if is_direct:
        assert ctx.counters()["accelerator_cuda_strided_launches"] == 2
        assert mock_count(f"bytes_by_device_{device}") >= 2 * LAYERS * LAYER
    for seed, layer in enumerate(layers):
        assert np.array_equal(layer.array.read().reshape(PAGES, -1), numbered(seed).reshape(PAGES, -1)[IDS])
    with moving(ctx, **through(LAYER)):
        ctx.send(peer, b"", 1)
        ctx.recv_into(layers[1], timeout=TIMEOUT)
    assert holds(layers[1], 7)


def layer_case(theirs, ours, path, **variables):
    """Each side is (allocator, device)."""
    owner = partial(own_layers, allocator=theirs[0], device=theirs[1])
    return owner, partial(use_layers, allocator=ours[0], device=ours[1], path=path), variables


# ---- A segment that grows and shrinks ----


def send_from_changing_segment(ctx, peer):
    """The third tensor has the second's addresses and new physical memory, while the peer has the old imported."""
    ctx.send(peer, tensor_of("expandable", 0, 1))
    for seed in 2, 3:
        ctx.send(peer, tensor := tensor_of("expandable", 0, seed, 3 * LAYER))
        gpu_memory.segment("expandable", 0).free_from(tensor.data_ptr())
    meet(ctx, peer)


def receive_from_changing_segment(ctx, peer):
    for seed, size in (1, LAYER), (2, 3 * LAYER), (3, 3 * LAYER):
        out = tensor_of("cudaMalloc", 0, 9, size)
        with moving(ctx):
            ctx.recv_into(out, timeout=TIMEOUT)
        assert holds(out, seed)
    meet(ctx, peer)


def sleep_and_wake(ctx, peer):
    """As vLLM does: the tensor keeps its address, and gets new physical memory."""
    tensor = tensor_of("expandable", 0, 1)
    with ctx.register(tensor) as forgotten:
        gpu_memory.segment("expandable", 0).free_from(tensor.data_ptr())
        assert tensor_of("expandable", 0, 2).data_ptr() == tensor.data_ptr()
        ctx.send(peer, forgotten.key.encode())
        meet(ctx, peer)
    assert ctx.counters()["remapped_regions"] == 1
    with ctx.register(tensor) as region:
        ctx.send(peer, region.key.encode())
        meet(ctx, peer)


def read_after_wake(ctx, peer):
    out = tensor_of("expandable", 0, 9)
    with pytest.raises(mcax.RevokedError, match="unmapped"):
        ctx.attach(ctx.recv(timeout=TIMEOUT).data)
    meet(ctx, peer)
    with moving(ctx):
        ctx.attach(ctx.recv(timeout=TIMEOUT).data).get(out)
    assert holds(out, 2)
    meet(ctx, peer)


# ---- Evicting imports, as before empty_cache ----


def send_and_evict(ctx, peer):
    pid = int(ctx.recv(timeout=TIMEOUT).data)
    evictions = ctx.evict_gpu_imports, lambda: asyncio.run(ctx.evict_gpu_imports_async())
    for allocator, evict in zip(("cudaMalloc", "expandable"), evictions, strict=True):
        ctx.send(peer, tensor_of(allocator, 0, 1, 2 * MIB))
        evict()
        ctx.send(peer, b"", 1)

    ctx.send(peer, tensor_of("cudaMalloc", 0, 1, 2 * MIB))
    os.kill(pid, signal.SIGSTOP)
    try:
        while any(state != "T" for state in thread_states(pid)):
            os.sched_yield()
        # A peer that was slow enough to stop has closed the import by itself, but still has to say so.
        with pytest.raises(mcax.TimedOutError, match="has not closed its imports"):
            ctx.evict_gpu_imports(timeout=0.01)
    finally:
        os.kill(pid, signal.SIGCONT)
    ctx.evict_gpu_imports(timeout=TIMEOUT)
    ctx.send(peer, b"", 1)


def thread_states(pid):
    for thread in os.listdir(f"/proc/{pid}/task"):
        with suppress(OSError):  # it has ended
            yield Path(f"/proc/{pid}/task/{thread}/stat").read_text().rpartition(")")[2].split()[0]


def receive_and_close_imports(ctx, peer):
    out = tensor_of("cudaMalloc", 0, 9, 2 * MIB)
    ctx.send(peer, str(os.getpid()).encode())
    for count in range(1, 4):
        ctx.recv_into(out, timeout=TIMEOUT)
        ctx.recv(1, timeout=TIMEOUT)
        assert mock_count("cuIpcOpenMemHandle_v2") + mock_count("cuMemImportFromShareableHandle") >= count
        assert mock_count("imports") == 0 and holds(out, 1)


# ---- Graph capture ----


def refuse_during_capture(ctx, peer):
    tensor, stream, graph = tensor_of("expandable", 0, 1), ctypes.c_void_p(), ctypes.c_void_p()
    remote, pool = ctx.attach(ctx.register(bytearray(LAYER), writable=True).key), ctx.register([tensor])
    call("cuStreamCreate", ctypes.byref(stream), 1)
    current_streams[0] = stream.value
    call("cuStreamBeginCapture_v2", stream, 0)  # the global mode, as in torch.cuda.graph
    uses = partial(ctx.send, peer), ctx.recv_into, ctx.register, remote.get, remote.put
    for use in *(partial(use, tensor) for use in uses), partial(remote.put_pages, pool, [0], [0], PAGE):
        with pytest.raises(mcax.InvalidError, match="captur"):
            use()
    call("cuStreamEndCapture", stream, ctypes.byref(graph))  # fails if the capture has been invalidated
    ctx.send(peer, tensor)


def receive_after_capture(ctx, _):
    ctx.recv_into(out := tensor_of("cudaMalloc", 0, 9), timeout=TIMEOUT)
    assert holds(out, 1)


CASES = [
    layer_case(("expandable", 0), ("expandable", 0), "smcuda:cuda_vmm"),
    layer_case(("expandable", 0), ("pool", 1), "smcuda:cuda_vmm"),
    layer_case(("cudaMalloc", 0), ("expandable", 1), "smcuda:cuda_ipc"),
    layer_case(("pool", 0), ("cudaMalloc", 0), "smcuda:gpu_staged"),
    layer_case(("unexportable", 1), ("unexportable", 0), "smcuda:gpu_staged"),
    layer_case(("cudaMalloc", 0), ("cudaMalloc", 1), "smcuda:staged", CUDA_DOUBLE_PEERS="none"),
    (send_from_changing_segment, receive_from_changing_segment, {}),
    (sleep_and_wake, read_after_wake, {}),
    (send_and_evict, receive_and_close_imports, {}),
    (refuse_during_capture, receive_after_capture, {}),
]


def run_side(function, pipe, connects, variables):
    os.environ.update(variables)
    start_cuda(0)
    with mcax.Context({"verbose": -1}) as ctx:
        if connects:
            ctx.send(peer := ctx.connect(pipe.recv()), b"", 2)
        else:
            pipe.send(ctx.address)
            peer = ctx.recv(2, timeout=TIMEOUT).source
        function(ctx, peer)
        ctx.send(peer, b"", 2)
        ctx.recv(2, peer, timeout=TIMEOUT)
    assert mock_count("violations") == 0


def passes(*functions, variables):
    fork = multiprocessing.get_context("fork")
    sides = zip(functions, fork.Pipe(), (False, True), strict=True)
    processes = [fork.Process(target=run_side, args=(*side, variables), daemon=True) for side in sides]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return all(process.exitcode == 0 for process in processes)


if __name__ == "__main__":
    failed = [str(case[:2]) for case in CASES if not passes(*case[:2], variables=case[2])]
    sys.exit("\n".join(["These cases failed:", *failed]) if failed else 0)
