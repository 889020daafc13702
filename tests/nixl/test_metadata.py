"""Metadata that is wrong, and peers that run NIXL's real UCX backend."""

import pytest
from agents import MIB, NixlError, pattern

MARK = b"\0mcaxnixl\xff"


def flipped(metadata, place):
    return metadata[:place] + bytes([metadata[place] ^ 2]) + metadata[place + 1 :]


def test_each_kind_of_damage_is_refused_with_its_cause(btl, spawn):
    owner, reader = spawn("owner"), spawn("reader")
    far, near = owner.register(pattern(1, MIB)), reader.register(bytes(MIB))
    metadata = owner.metadata()
    mark, address = metadata.index(MARK), metadata.index(far.to_bytes(8, "little"))
    for place, cause in (
        (mark + 1, "cannot add agent 'owner': its connection info is not from mcax"),
        (mark + len(MARK), "its plugin has wire version 3, and this one has 1"),
        (mark + len(MARK) + 30, "its connection info is damaged"),
        (address + 1, "a region's key is damaged"),  # its address, and then its size
        (address + 9, "a region's key is damaged"),
        (len(metadata) - 8, "a region's key is damaged"),
    ):
        before = reader.log().count(cause)
        with pytest.raises(NixlError):
            reader.api("add_remote_agent", flipped(metadata, place))
        assert reader.log().count(cause) == before + 1

    reader.api("add_remote_agent", metadata)
    reader.transfer("READ", "owner", [(near, far, MIB)])
    assert reader.contents(near) == pattern(1, MIB)


def test_a_region_adds_little_to_the_metadata(spawn):
    owner = spawn("owner")
    owner.register(bytes(8))
    before = len(owner.metadata())
    for _ in range(300):
        owner.register(bytes(8))
    assert (len(owner.metadata()) - before) / 300 < 110  # about 45 of them are NIXL's own


def test_a_peer_with_the_real_ucx_is_an_error_on_both_sides(btl, spawn, launched_without_alias):
    ours, real = spawn("ours", "UCX"), spawn("real", "UCX", **launched_without_alias)
    for agent in ours, real:
        agent.register(bytes(4096))
    for agent, other in (ours, real), (real, ours):
        with pytest.raises(NixlError):
            agent.add(other)
    assert "cannot add agent 'real': its connection info is not from mcax" in ours.log()
    assert "mcax[" not in real.log()
    assert ours.metadata() and real.metadata()


def test_a_peer_with_another_backend_is_an_error_on_both_sides(spawn, launched_without_alias):
    ours, real = spawn("ours"), spawn("real", "UCX", **launched_without_alias)
    for agent, other in (ours, real), (real, ours):
        with pytest.raises(NixlError):
            agent.add(other)


@pytest.mark.parametrize("has_real_ucx", [False, True])
def test_the_btl_ucx_warns_beside_the_real_ucx(btl, spawn, launched_without_alias, has_real_ucx):
    owner, reader = (spawn(name, **launched_without_alias) for name in ("owner", "reader"))
    far, near = owner.register(pattern(1, MIB)), reader.register(bytes(MIB))
    metadata = owner.metadata()
    if has_real_ucx:
        for agent in owner, reader:
            agent.api("create_backend", "UCX", {})
    reader.api("add_remote_agent", metadata)
    reader.transfer("READ", "owner", [(near, far, MIB)], b"read")
    owner.collect(1)
    for agent in owner, reader:
        assert agent.log().count("second copy of UCX") == (has_real_ucx and btl == "ucx")


def test_the_btl_ucx_warns_of_a_real_ucx_that_comes_later(spawn, launched_without_alias):
    agent = spawn("agent", MCAX_BTL="ucx", **launched_without_alias)
    agent.api("send_notif", "agent", b"its connection to itself is made")
    agent.collect(1)
    agent.api("create_backend", "UCX", {})
    assert "second copy of UCX" not in agent.log()
    agent.register(bytes(8))
    assert "second copy of UCX" in agent.log()
