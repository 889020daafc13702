"""Reads, writes and registrations between agents that stay alive, on each btl."""

import ctypes
import json
import mmap
import os
import re
import sys

import numpy as np
import pytest
from agents import MIB, NixlError, pattern, resident_bytes, until

PATHS = {"smcuda": "smcuda:cma", "tcp": "tcp:messages", "ucx": "ucx:messages"}


@pytest.mark.parametrize("block", [128, 32 << 10])  # the small ones make a list that is started in the background
def test_scattered_blocks_of_many_regions_arrive_and_are_counted(btl, spawn, block):
    regions, per_region, moved = 5, MIB // block, MIB // block // 2
    target, initiator = spawn("target"), spawn("initiator")
    far = [target.register(pattern(seed, MIB)) for seed in range(regions)]
    near = [initiator.register(bytes(MIB)) for _ in range(regions)]
    initiator.add(target)
    random = np.random.default_rng(1)
    sinks, sources = (random.permutation(regions * per_region)[: regions * moved].tolist() for _ in range(2))
    blocks = [
        (near[to // per_region] + to % per_region * block, far[of // per_region] + of % per_region * block, block)
        for to, of in zip(sinks, sources, strict=True)
    ]

    def pool(agent, addresses):
        return np.frombuffer(b"".join(map(agent.contents, addresses)), np.uint8).reshape(-1, block)

    original, expected = pool(target, far), np.zeros((regions * per_region, block), np.uint8)
    initiator.transfer("READ", "target", blocks)
    expected[sinks] = original[sources]
    assert np.array_equal(pool(initiator, near), expected)

    for address in far:
        target.wipe(address)
    initiator.transfer("WRITE", "target", blocks)
    expected[:] = 0
    expected[sources] = original[sources]
    assert np.array_equal(pool(target, far), expected)

    counters, size = initiator.counters(), len(blocks) * block
    assert (counters["transfers"], counters["bytes_read"], counters["bytes_written"]) == (2, size, size)
    assert counters["bytes_by_path"] == {PATHS[btl]: 2 * size}
    by_cma = counters["mcax"].get("btl_smcuda_cma_bytes", 0)
    assert (by_cma > 0) == (btl == "smcuda" and block > 1024)
    assert (counters["mcax"].get("btl_tcp_packets", 0) > 0) == (btl == "tcp")
    assert (counters["mcax"]["btl_ucx_endpoints_made"] > 0) == (btl == "ucx")
    assert re.findall(r"nixl: (.*)", initiator.log()) == [f"agent 'initiator' reaches 'target' by {PATHS[btl]}"]


def test_a_handle_is_posted_again_with_another_notification(btl, spawn):
    target, initiator = spawn("target"), spawn("initiator")
    far, near = target.register(bytes(MIB)), initiator.register(pattern(1, MIB))
    initiator.add(target)
    handle = initiator.prepare("WRITE", "target", [(near, far, MIB)])
    for notification in b"first", b"second", b"third":
        target.wipe(far)
        initiator.post(handle, notification)
        initiator.wait(handle)
        assert target.collect(1) == [("initiator", notification)]
        assert target.contents(far) == pattern(1, MIB)


def test_only_the_regions_that_are_used_are_attached_and_each_once(spawn):
    target, initiator = spawn("target"), spawn("initiator")
    far, near = [target.register(pattern(seed, 8)) for seed in range(20)], initiator.register(bytes(24))
    initiator.add(target)
    blocks = [(near + 8 * place, far[place], 8) for place in range(3)]
    handles = [initiator.start("READ", "target", blocks) for _ in range(4)]
    for handle in handles:
        initiator.wait(handle)
        initiator.release(handle)
    assert initiator.contents(near) == pattern(0, 8) + pattern(1, 8) + pattern(2, 8)
    initiator.transfer("READ", "target", blocks[:1])
    until(lambda: initiator.latest_counters().get("transfers") == 5, "the counters")
    assert initiator.latest_counters()["mcax"]["remotes"] == 3


def test_an_agent_reaches_itself(btl, spawn):
    alone = spawn("alone")
    source, sink = alone.register(pattern(1, MIB)), alone.register(bytes(MIB))
    alone.transfer("WRITE", "alone", [(source, sink, MIB)], b"moved")
    alone.api("send_notif", "alone", b"said")
    assert alone.collect(2) == [("alone", b"moved"), ("alone", b"said")]
    assert alone.contents(sink) == pattern(1, MIB)


def register_read_only(side, file):
    with open(file, "rb") as opened:
        side.mapping = np.frombuffer(mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    side.register_range(side.mapping.ctypes.data, MIB)
    return side.mapping.ctypes.data


def test_read_only_memory_is_read_and_sent(btl, spawn, tmp_path):
    (tmp_path / "weights").write_bytes(pattern(1, MIB))
    owner, other = spawn("owner"), spawn("other")
    mapped, plain = owner.run(register_read_only, tmp_path / "weights"), other.register(bytes(MIB))
    owner.add(other)
    other.add(owner)
    other.transfer("READ", "owner", [(plain, mapped, MIB)])
    assert other.contents(plain) == pattern(1, MIB)
    other.wipe(plain)
    owner.transfer("WRITE", "other", [(mapped, plain, MIB)])
    assert other.contents(plain) == pattern(1, MIB)


def test_a_range_that_is_registered_twice_lasts_until_its_second_deregistration(btl, spawn):
    target, initiator = spawn("target"), spawn("initiator")
    far, near = target.register(pattern(1, 4096)), initiator.register(bytes(4096))
    initiator.add(target)
    target.register_range(far, 4096)
    initiator.add(target)  # NIXL refuses this if the second registration has another key
    target.deregister(far)
    initiator.transfer("READ", "target", [(near, far, 4096)])
    assert initiator.contents(near) == pattern(1, 4096)
    target.deregister(far)
    with pytest.raises(NixlError, match="NotFound"):
        initiator.transfer("READ", "target", [(near, far, 4096)])
    assert target.counters()["mcax"]["regions"] == 0


@pytest.mark.parametrize("is_attached", [False, True])
def test_a_stale_key_fails_for_good_and_keeps_the_peer(btl, spawn, is_attached):
    target, initiator = spawn("target"), spawn("initiator")
    stale, live = target.register(pattern(1, 4096)), target.register(pattern(2, 4096))
    near = initiator.register(bytes(4096))
    initiator.add(target)
    if is_attached:
        initiator.transfer("WRITE", "target", [(near, stale, 4096)])
    target.deregister(stale)

    handle = initiator.prepare("READ", "target", [(near, stale, 4096)], b"never")
    for _ in range(2):
        with pytest.raises(NixlError, match="NotFound"):
            initiator.post(handle)
            initiator.wait(handle)
        with pytest.raises(NixlError):
            initiator.check(handle)
    assert "cannot read from agent 'target': the owner has deregistered the region" in initiator.log()
    assert initiator.contents(near) == bytes(4096)
    initiator.transfer("READ", "target", [(near, live, 4096)], b"this one")
    assert target.collect(1) == [("initiator", b"this one")]


def test_removing_an_agent_leaves_its_own_transfers_alone(btl, spawn):
    left, right = spawn("left"), spawn("right")
    ours, theirs = left.register(pattern(1, MIB)), right.register(bytes(MIB))
    right.add(left)
    for turn in range(3):
        left.add(right)
        left.api("send_notif", "right", b"%d" % turn)
        right.wipe(theirs)
        handle = right.start("READ", "left", [(theirs, ours, MIB)])
        left.api("remove_remote_agent", "right")
        right.wait(handle)
        assert right.contents(theirs) == pattern(1, MIB)
    assert right.collect(3) == [("left", b"0"), ("left", b"1"), ("left", b"2")]
    assert left.counters()["mcax"]["peers_lost"] == 0
    assert left.log().count("reaches 'right'") == 1


def test_a_posted_transfer_outlives_its_peers_metadata(btl, spawn):
    target, initiator = spawn("target"), spawn("initiator")
    far, near = target.register(bytes(MIB)), initiator.register(pattern(1, MIB))
    metadata = target.metadata()
    target.stop()
    initiator.api("add_remote_agent", metadata)
    initiator.start("WRITE", "target", [(near, far, MIB)], b"done")
    initiator.api("remove_remote_agent", "target")
    target.resume()
    assert target.collect(1) == [("initiator", b"done")]
    assert target.contents(far) == pattern(1, MIB)


def test_a_handle_whose_memory_is_deregistered_moves_nothing(btl, spawn):
    target, initiator = spawn("target"), spawn("initiator")
    far, near = target.register(pattern(1, MIB)), initiator.register(bytes(MIB))
    initiator.add(target)
    handle = initiator.prepare("READ", "target", [(near, far, MIB)])
    initiator.deregister(near)
    with pytest.raises(NixlError, match="NotFound"):
        initiator.post(handle)
        initiator.wait(handle)
    assert initiator.contents(near) == bytes(MIB)


def use_list_across_a_reload(side, metadata, near, far):
    agent = side.agent
    lists = [agent.prep_xfer_dlist(name, [(at, 4096, 0)], "DRAM") for name, at in (("", near), ("target", far))]
    agent.remove_remote_agent("target")
    agent.add_remote_agent(metadata)
    agent.transfer(agent.make_prepped_xfer("READ", lists[0], [0], lists[1], [0]))


def test_a_prepared_list_that_outlives_its_metadata_is_refused(spawn):
    target, initiator = spawn("target"), spawn("initiator")
    far, near = target.register(pattern(1, 4096)), initiator.register(bytes(4096))
    initiator.add(target)
    with pytest.raises(NixlError):
        initiator.run(use_list_across_a_reload, target.metadata(), near, far)
    initiator.transfer("READ", "target", [(near, far, 4096)])


def resource_usage(_):
    return resident_bytes(), len(os.listdir("/proc/self/fd"))


def publish(side):
    """As Ray does for each object."""
    for address in list(side.buffers):
        side.deregister(address)
        del side.buffers[address]
    return side.register(pattern(1, 4096)), side.agent.get_agent_metadata()


def fetch(side, near, far, metadata):
    side.agent.add_remote_agent(metadata)
    side.transfer("READ", "owner", [(near, far, 4096)])
    side.handles.clear()
    side.agent.remove_remote_agent("owner")


def test_a_registration_for_each_object_leaves_nothing_behind(btl, spawn):
    owner, reader = spawn("owner"), spawn("reader")
    near = reader.register(bytes(4096))
    # This long list has UCX allocate the buffers that it keeps.
    far, _ = owner.run(publish)
    reader.add(owner)
    handle = reader.start("READ", "owner", [(near, far, 8)] * 8192, b"unchecked")
    owner.collect(1)
    reader.release(handle)
    reader.api("remove_remote_agent", "owner")

    for count in 200, 3800:
        before = [agent.run(resource_usage) for agent in (owner, reader)]
        for _ in range(count):
            reader.run(fetch, near, *owner.run(publish))
    for agent, (memory, descriptors) in zip((owner, reader), before, strict=True):
        now = agent.run(resource_usage)
        assert now[0] - memory < MIB // 2
        assert now[1] - descriptors <= 1  # the counters' file, if it is being written
    counters = reader.counters()
    assert (counters["bytes_read"], counters["mcax"]["remotes"], counters["mcax"]["peers_lost"]) == (
        8 * 8192 + 4000 * 4096,
        0,
        0,
    )
    assert counters["mcax"]["btl_ucx_workers_made"] == (2 if btl == "ucx" else 0)  # one receives, and one sends


def exit_in_a_forked_child(side):
    if (child := os.fork()) == 0:
        with pytest.raises(Exception, match="NOT_ALLOWED"):
            side.agent.get_new_notifs()
        side.close()
        sys.stderr.flush()
        ctypes.CDLL(None).exit(7)  # which, unlike os._exit, runs the plugin's handler
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_leaves_its_parents_engine_alone(spawn):
    target, initiator = spawn("target"), spawn("initiator")
    far, near = target.register(pattern(1, MIB)), initiator.register(bytes(MIB))
    initiator.add(target)
    initiator.transfer("READ", "target", [(near, far, 8)])
    assert target.run(exit_in_a_forked_child) == 7
    assert "belongs to the parent of this process" in target.log()
    initiator.transfer("READ", "target", [(near, far, MIB)])
    assert initiator.contents(near) == pattern(1, MIB)


def test_parameters_that_begin_with_mcax_reach_the_library(spawn):
    initiator = spawn("initiator", "UCX", {"mcax_btl_smcuda_use_cma": "false", "num_threads": "4"})
    with pytest.raises(NixlError):
        spawn("mistyped", parameters={"mcax_btl_smcuda_use_cma": "perhaps"}).metadata()
    target = spawn("target", "UCX")
    far, near = target.register(pattern(1, MIB)), initiator.register(bytes(MIB))
    initiator.add(target)
    initiator.transfer("READ", "target", [(near, far, MIB)])
    counters = initiator.counters()
    assert (counters["bytes_by_path"], counters["mcax"]["btl_smcuda_cma_bytes"]) == ({"smcuda:copy": MIB}, 0)
    assert initiator.log().count("mcax is standing in for the backend UCX") == 1


def leave(_):
    ctypes.CDLL(None).exit(0)


def test_counters_are_written_at_exit_and_names_stay_text(spawn):
    name = 'a "%s%n"\n\\name'
    target, initiator = spawn(name), spawn(name + "!")
    far, near = target.register(pattern(1, MIB)), initiator.register(bytes(MIB))
    initiator.add(target)
    initiator.transfer("READ", name, [(near, far, MIB)])
    initiator.begin("run", leave)
    initiator.process.join()
    (file,) = initiator.folder.glob("*.json")
    counters = json.loads(file.read_text())
    assert (counters["agent"], counters["bytes_read"]) == (name + "!", MIB)
    assert """reaches 'a "%s%n"\\x0a\\name' by""" in initiator.log()
