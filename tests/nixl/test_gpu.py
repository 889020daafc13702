"""VRAM, on the mock CUDA driver."""

import ctypes
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from agents import MIB, NixlError, pattern

sys.path.append(str(Path(__file__).parents[1] / "cuda/bundle"))
import gpu_memory

DRIVER = {"MOCK_DRIVER": os.environ["MCAX_TEST_DRIVER"] + "/libcuda.so.1"}


def register_on_gpu(side, contents, allocator="cudaMalloc", device=0):
    gpu_memory.start_cuda(device)
    address = gpu_memory.allocator(allocator, device)(len(contents))
    gpu_memory.write(address, np.frombuffer(contents, np.uint8))
    side.register_range(address, len(contents), "VRAM", device)
    return address


def read_from_gpu(_, address, size=MIB):
    return gpu_memory.read(address, np.empty(size, np.uint8)).tobytes()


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
    assert counters["mcax"]["accelerator_cuda_strided_launches"] == 2


def mock_count(_, name):
    count = gpu_memory.driver().cuMockCount
    count.restype = ctypes.c_uint64
    return count(name.encode())


def transfer_on_gpus(side, direction, blocks, devices):
    lists = [side.agent.get_xfer_descs([(b[end], b[2], devices[end]) for b in blocks], "VRAM") for end in (0, 1)]
    side.handles.append(side.agent.initialize_xfer(direction, *lists, "target"))
    side.post(-1)
    side.wait(-1)


@pytest.mark.parametrize(
    ("allocator", "devices", "path"),
    [
        ("expandable", (0, 0), "smcuda:cuda_vmm"),
        ("expandable", (1, 0), "smcuda:cuda_vmm"),
        ("cudaMalloc", (1, 0), "smcuda:cuda_ipc"),
        ("unexportable", (0, 0), "smcuda:gpu_staged"),
        ("pool", (1, 0), "smcuda:gpu_staged"),
    ],
)
def test_layers_of_each_allocator_move_without_the_host(spawn, allocator, devices, path):
    """Each layer has blocks of its own here. In an expandable segment, the layers straddle its handles."""
    layers, block, blocks = 3, 3 << 15, 16
    target, initiator, size = spawn("target", **DRIVER), spawn("initiator", **DRIVER), blocks * block
    near, far = [], []
    for agent, addresses, device, seed in (initiator, near, devices[0], 0), (target, far, devices[1], layers):
        addresses += [agent.run(register_on_gpu, pattern(seed + i, size), allocator, device) for i in range(layers)]
    initiator.add(target)
    for direction, parity in ("READ", 0), ("WRITE", 1):
        chosen = [(i, at * block) for i in range(layers) for at in range(blocks) if (i + at) % 2 == parity]
        initiator.run(transfer_on_gpus, direction, [(near[i] + at, far[i] + at, block) for i, at in chosen], devices)

    for i in range(layers):
        ours, theirs = (np.frombuffer(pattern(seed, size), np.uint8).reshape(blocks, -1) for seed in (i, layers + i))
        expected = np.where((i + np.arange(blocks))[:, None] % 2, ours, theirs).tobytes()
        assert initiator.run(read_from_gpu, near[i], size) == target.run(read_from_gpu, far[i], size) == expected
    assert initiator.run(mock_count, "bytes_through_host") + target.run(mock_count, "bytes_through_host") == 0
    counters = initiator.counters()
    assert counters["bytes_by_path"] == {path: layers * size}
    assert counters["mcax"]["relayed_bytes"] == (layers * size if path == "smcuda:gpu_staged" else 0)
    assert counters["mcax"]["staged_bytes"] + target.counters()["mcax"]["staged_bytes"] == 0


def free_segment(_, address):
    gpu_memory.segment("expandable", 0).free_from(address)


def test_a_cache_is_registered_again_after_its_segment_has_shrunk_and_grown(spawn):
    """As around vLLM's sleep: the same addresses then have other physical memory."""
    target, initiator, size = spawn("target", **DRIVER), spawn("initiator", **DRIVER), 5 * MIB
    near, addresses = initiator.run(register_on_gpu, bytes(size)), set()
    for seed in 1, 2:
        addresses.add(far := target.run(register_on_gpu, pattern(seed, size), "expandable"))
        initiator.add(target)
        initiator.transfer("READ", "target", [(near, far, size)], kinds=("VRAM", "VRAM"))
        assert initiator.run(read_from_gpu, near, size) == pattern(seed, size)
        assert initiator.run(mock_count, "imports") == 3
        target.deregister(far, size, "VRAM")
        assert initiator.run(mock_count, "imports") == 0
        target.run(free_segment, far)
        initiator.api("remove_remote_agent", "target")
    assert len(addresses) == 1 and initiator.counters()["bytes_by_path"] == {"smcuda:cuda_vmm": 2 * size}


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
