"""VRAM, on the mock CUDA driver."""

import ctypes
import os

import pytest
from agents import MIB, NixlError, pattern

DRIVER = {"MOCK_DRIVER": os.environ["MCAX_TEST_DRIVER"] + "/libcuda.so.1"}


def cuda(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


def register_on_gpu(side, contents):
    context, pointer, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(len(contents))
    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    cuda("cuCtxSetCurrent", context)
    cuda("cuMemAlloc_v2", ctypes.byref(pointer), size)
    cuda("cuMemcpyHtoD_v2", pointer, contents, size)
    cuda("cuCtxSynchronize")
    side.register_range(pointer.value, len(contents), "VRAM")
    return pointer.value


def read_from_gpu(_, address, size=MIB):
    contents = ctypes.create_string_buffer(size)
    cuda("cuMemcpyDtoH_v2", contents, ctypes.c_void_p(address), ctypes.c_size_t(size))
    return contents.raw


def register(agent, kind, contents):
    return agent.run(register_on_gpu, contents) if kind == "VRAM" else agent.register(contents)


def contents(agent, kind, address):
    return agent.run(read_from_gpu, address) if kind == "VRAM" else agent.contents(address)


@pytest.mark.parametrize("kinds", [("VRAM", "VRAM"), ("VRAM", "DRAM"), ("DRAM", "VRAM")], ids="-".join)
def test_blocks_move_to_and_from_gpu_memory(btl, spawn, kinds):
    target, initiator, half, block = spawn("target", **DRIVER), spawn("initiator", **DRIVER), MIB // 2, 4096
    initiator.run(register_on_gpu, bytes(8))  # a process opens another's GPU memory only once it has started CUDA
    near, far = register(initiator, kinds[0], pattern(1, MIB)), register(target, kinds[1], pattern(2, MIB))
    initiator.add(target)
    for direction, start in ("READ", 0), ("WRITE", half):
        blocks = [(near + at, far + at, block) for at in reversed(range(start, start + half, block))]
        initiator.transfer(direction, "target", blocks, direction.encode(), kinds=kinds)
    assert [payload for _, payload in target.collect(2)] == [b"READ", b"WRITE"]
    expected = pattern(2, MIB)[:half] + pattern(1, MIB)[half:]
    assert contents(initiator, kinds[0], near) == contents(target, kinds[1], far) == expected
    target.deregister(far, MIB, kinds[1])

    counters, is_direct = initiator.counters(), btl == "smcuda" and kinds[1] == "VRAM"
    if kinds[1] == "VRAM":
        assert counters["bytes_by_path"] == {"smcuda:cuda_ipc" if is_direct else f"{btl}:staged": MIB}
    assert counters["mcax"]["staged_bytes"] + target.counters()["mcax"]["staged_bytes"] == (
        0 if is_direct else MIB * kinds.count("VRAM")
    )


@pytest.mark.parametrize("direction", ["READ", "WRITE"])
def test_a_request_over_80_layers_is_one_launch(spawn, direction):
    layers, page, pages = 80, 16384, 8  # in host memory, so many bytes would be several operations
    target, initiator, size = spawn("target", **DRIVER), spawn("initiator", **DRIVER), pages * page
    source, sink = (target, initiator) if direction == "READ" else (initiator, target)
    sources = [source.run(register_on_gpu, pattern(layer, size)) for layer in range(layers)]
    sinks = [sink.run(register_on_gpu, bytes(size)) for _ in range(layers)]
    near, far = (sinks, sources) if direction == "READ" else (sources, sinks)
    initiator.add(target)
    for first in 0, 1:  # the even pages while the layers are still to be attached, and then the odd ones
        offsets = range(first * page, size, 2 * page)
        blocks = [(ours + at, theirs + at, page) for ours, theirs in zip(near, far, strict=True) for at in offsets]
        initiator.transfer(direction, "target", blocks, kinds=("VRAM", "VRAM"))
    for layer, address in enumerate(sinks):
        assert sink.run(read_from_gpu, address, size) == pattern(layer, size)

    counters = initiator.counters()
    assert counters["bytes_by_path"] == {"smcuda:cuda_ipc": layers * size}
    assert (counters["mcax"]["accelerator_cuda_launches"], counters["mcax"]["staged_bytes"]) == (2, 0)


def test_vram_is_refused_with_the_reason_when_no_accelerator_is_selected(spawn):
    agent = spawn("agent", MCAX_ACCELERATOR="^cuda", **DRIVER)
    with pytest.raises(NixlError):
        agent.run(register_on_gpu, bytes(MIB))
    agent.await_log(r"VRAM needs an accelerator, and none is selected \(cuda: .*accelerator")
    agent.register(bytes(8))


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a driver")
def test_vram_is_refused_with_the_reason_when_there_is_no_driver(spawn):
    agent = spawn("agent")
    with pytest.raises(NixlError):
        agent.register_range(1 << 40, MIB, "VRAM")
    assert "(cuda: there is no CUDA driver" in agent.log()
