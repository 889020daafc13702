"""Peers that are killed, restarted or stopped."""

import pytest
from agents import MIB, NixlError, pattern, until

# Without CMA the owner has to serve each transfer, so a stopped one holds it up.
WITHOUT_CMA = {"MCAX_BTL_SMCUDA_USE_CMA": "false"}


def pair(spawn, **env):
    owner, initiator = spawn("owner", **env), spawn("initiator", **env)
    return owner, initiator, owner.register(pattern(1, MIB)), initiator.register(bytes(MIB))


def assert_others_go_on(spawn, initiator):
    other = spawn("other")
    far, near = other.register(pattern(9, MIB)), initiator.register(bytes(MIB))
    initiator.add(other)
    initiator.transfer("READ", "other", [(near, far, MIB)], b"read")
    assert initiator.contents(near) == pattern(9, MIB)
    assert other.collect(1) == [("initiator", b"read")]


@pytest.mark.parametrize(
    ("btl", "moment"),
    [
        *(("smcuda", moment) for moment in ("before_first_contact", "while_idle", "while_attaching")),
        *((btl, "in_mid_transfer") for btl in ("smcuda", "tcp")),
        pytest.param("ucx", "in_mid_transfer", marks=pytest.mark.on_other_btl),
    ],
    indirect=["btl"],
)
def test_a_killed_peer_gives_an_error_that_stays(btl, spawn, moment):
    owner, initiator, far, near = pair(spawn, **(WITHOUT_CMA if moment == "in_mid_transfer" else {}))
    metadata, blocks = owner.metadata(), [(near, far, MIB)]
    if moment == "before_first_contact":
        owner.kill()
    elif moment == "while_attaching":
        owner.stop()
    initiator.api("add_remote_agent", metadata)
    if moment in ("while_idle", "in_mid_transfer"):
        initiator.transfer("READ", "owner", blocks)
        (owner.kill if moment == "while_idle" else owner.stop)()

    handle = initiator.prepare("READ", "owner", blocks, b"never")
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        assert initiator.post(handle) == "PROC"
        owner.kill()
        initiator.wait(handle)
    for again in initiator.check, initiator.post, initiator.check:
        with pytest.raises(NixlError):
            again(handle)
    initiator.release(handle)
    assert "cannot read from agent 'owner'" in initiator.log()
    assert_others_go_on(spawn, initiator)
    assert initiator.counters()["transfers_failed"] == 1


def test_a_restarted_peer_works_once_it_is_added_again(spawn):
    owner, initiator, far, near = pair(spawn, **WITHOUT_CMA)
    initiator.add(owner)
    initiator.transfer("READ", "owner", [(near, far, MIB)], b"to the first")
    owner.stop()
    old = initiator.start("READ", "owner", [(near, far, MIB)])
    owner.kill()

    owner = spawn("owner")
    far = owner.register(pattern(2, MIB))
    initiator.api("remove_remote_agent", "owner")
    initiator.add(owner)
    for _ in range(2):
        with pytest.raises(NixlError) as failure:
            initiator.wait(old)
        assert "RemoteDisconnect" not in str(failure.value)  # or NIXL would drop the new agent
    initiator.transfer("READ", "owner", [(near, far, MIB)], b"to the second")
    assert initiator.contents(near) == pattern(2, MIB)
    assert owner.collect(1) == [("initiator", b"to the second")]


def test_the_same_metadata_works_again_after_a_disconnect(spawn):
    owner, initiator, far, near = pair(spawn, MCAX_CONNECT_TIMEOUT="2s")
    metadata = owner.metadata()
    owner.stop()
    initiator.api("add_remote_agent", metadata)
    failed = initiator.prepare("READ", "owner", [(near, far, MIB)])
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        initiator.post(failed)
        initiator.wait(failed)
    owner.resume()
    owner.metadata()  # returns only once the owner is running again
    initiator.api("add_remote_agent", metadata)
    initiator.transfer("READ", "owner", [(near, far, MIB)], b"at last")
    assert initiator.contents(near) == pattern(1, MIB)
    assert owner.collect(1) == [("initiator", b"at last")]
    with pytest.raises(NixlError):  # though it could succeed now
        initiator.post(failed)


@pytest.mark.parametrize("is_released", [True, False])
def test_an_attach_that_failed_unnoticed_is_not_held_against_the_next_request(spawn, is_released):
    owner, initiator, far, near = pair(spawn, MCAX_CONNECT_TIMEOUT="2s")
    metadata = owner.metadata()
    owner.stop()
    initiator.api("add_remote_agent", metadata)
    initiator.api("send_notif", "owner", b"its loss is logged when the connect has failed")
    unchecked = initiator.start("READ", "owner", [(near, far, MIB)])
    if is_released:
        initiator.release(unchecked)
    initiator.await_log("dropping 1 unsent notifications")
    owner.resume()
    owner.metadata()  # returns only once the owner is running again
    initiator.transfer("READ", "owner", [(near, far, MIB)], b"at last")
    assert initiator.contents(near) == pattern(1, MIB)
    assert owner.collect(1) == [("initiator", b"at last")]


def test_notifying_a_killed_peer_fails_and_is_logged(spawn):
    owner, initiator, far, near = pair(spawn)
    initiator.add(owner)
    initiator.transfer("READ", "owner", [(near, far, MIB)])
    owner.kill()

    def is_refused():
        try:
            initiator.api("send_notif", "owner", b"anyone?")
        except NixlError as error:
            return "RemoteDisconnect" in str(error)

    until(is_refused, "a refusal")
    assert "cannot notify agent 'owner'" in initiator.log()
    assert_others_go_on(spawn, initiator)


def test_notifications_that_a_stopped_peer_has_not_taken_at_exit_are_reported(spawn):
    owner, initiator, _, _ = pair(spawn)
    metadata = owner.metadata()
    owner.stop()
    initiator.api("add_remote_agent", metadata)
    for _ in range(3):
        initiator.api("send_notif", "owner", b"unheard")
    initiator.close()
    assert "giving up on 3 notifications for agent 'owner'" in initiator.log()


def test_a_killed_initiator_does_not_block_deregistration(spawn):
    owner, initiator, far, near = pair(spawn)
    initiator.add(owner)
    initiator.transfer("READ", "owner", [(near, far, MIB)], b"read")
    initiator.kill()
    owner.deregister(far)
    assert owner.collect(1) == [("initiator", b"read")]


@pytest.mark.parametrize("has_connected", [False, True])
def test_nothing_blocks_on_a_stopped_peer(btl, spawn, has_connected):
    owner, initiator, far, near = pair(spawn, **WITHOUT_CMA)
    metadata, blocks = owner.metadata(), [(near, far, MIB)]
    if has_connected:
        initiator.api("add_remote_agent", metadata)
        initiator.transfer("READ", "owner", [(near, far, 8)])
    owner.stop()
    initiator.api("add_remote_agent", metadata)
    initiator.api("make_connection", "owner")
    handle = initiator.start("READ", "owner", blocks, b"read")
    payloads = [b"small", *(pattern(seed, MIB) for seed in range(8))]  # more than the peer's credit
    for payload in payloads:
        initiator.api("send_notif", "owner", payload)
        assert initiator.check(handle) == "PROC"
    assert initiator.poll_notifications() == []
    assert_others_go_on(spawn, initiator)

    owner.resume()
    assert [payload for _, payload in owner.collect(len(payloads) + 1)] == [*payloads, b"read"]
    assert initiator.contents(near) == pattern(1, MIB)
    initiator.wait(handle)


@pytest.mark.parametrize("direction", ["READ", "WRITE"])
@pytest.mark.parametrize("ending", ["release", "deregister"])
def test_a_transfer_that_never_reached_a_stopped_peer_ends_at_once(btl, spawn, direction, ending):
    owner, initiator, far, near = pair(spawn)
    metadata = owner.metadata()
    owner.stop()
    initiator.api("add_remote_agent", metadata)
    handle = initiator.start(direction, "owner", [(near, far, MIB)], b"never")
    initiator.release(handle) if ending == "release" else initiator.deregister(near)
    owner.resume()
    spare = initiator.register(bytes(MIB))
    initiator.transfer("READ", "owner", [(spare, far, MIB)], b"later")
    assert owner.collect(1) == [("initiator", b"later")]
    assert (initiator.contents(near), owner.contents(far)) == (bytes(MIB), pattern(1, MIB))
    assert initiator.counters()["transfers_cancelled"] == 1


def then_wipe(side, method, argument, address):
    getattr(side, method)(argument)
    side.wipe(address)


@pytest.mark.parametrize("ending", ["release", "deregister"])
def test_a_read_is_taken_back_from_a_stopped_peer(btl, spawn, ending):
    owner, initiator, far, near = pair(spawn, **WITHOUT_CMA)
    initiator.add(owner)
    initiator.transfer("READ", "owner", [(near, far, MIB)])
    owner.stop()
    handle = initiator.start("READ", "owner", [(near, far, MIB)], b"never")
    assert initiator.check(handle) == "PROC"
    initiator.run(then_wipe, ending, handle if ending == "release" else near, near)

    owner.resume()
    spare = initiator.register(bytes(MIB))
    initiator.transfer("READ", "owner", [(spare, far, MIB)], b"later")  # it ends after the owner's late answer
    assert (initiator.contents(near), initiator.contents(spare)) == (bytes(MIB), pattern(1, MIB))
    assert owner.collect(1) == [("initiator", b"later")]
    counters = initiator.counters()
    assert (counters["transfers"], counters["transfers_cancelled"], counters["mcax"]["peers_lost"]) == (2, 1, 0)


def test_ending_a_write_waits_for_a_stopped_peer_and_names_it(btl, spawn):
    """The cases run side by side, since each takes five seconds."""
    cases = []
    for ending, waiter in ("release", "releasing a request"), ("deregister", "deregistering memory"):
        owner, initiator, far, near = pair(spawn, **WITHOUT_CMA)
        initiator.add(owner)
        initiator.transfer("READ", "owner", [(near, far, MIB)])
        owner.stop()
        handle = initiator.start("WRITE", "owner", [(near, far, MIB)])
        initiator.begin("run", then_wipe, ending, handle if ending == "release" else near, near)
        cases.append((owner, initiator, far, near, waiter))

    for owner, initiator, far, near, waiter in cases:
        initiator.await_log(f"{waiter} has waited 5 s for agent 'owner'")
        assert not initiator.has_returned()
        owner.resume()
        initiator.result()
        assert owner.contents(far) == pattern(1, MIB)  # a write that read its buffer late would have left zeros
        owner.wipe(far)
        spare = initiator.register(bytes(MIB))
        # this read finishes after any bytes that were still in flight
        initiator.transfer("READ", "owner", [(spare, far, MIB)])
        assert initiator.contents(near) == owner.contents(far) == bytes(MIB)


def test_deregistration_waits_for_a_stopped_initiator_and_names_it(spawn):
    size = 256 * MIB
    owner, writer = spawn("owner"), spawn("the writer")  # the owner never loads the writer's metadata
    far, near = owner.register(bytes(MIB)), writer.register(pattern(1, MIB))
    writer.add(owner)
    writer.transfer("WRITE", "owner", [(near, far, 8)])
    handle = writer.start("WRITE", "owner", [(near, far, MIB)] * (size // MIB))
    writer.stop()
    owner.begin("run", then_wipe, "deregister", far, far)
    owner.await_log(f"deregistering memory has waited 5 s for agent 'the writer'.*pid {writer.process.pid}")
    assert not owner.has_returned()
    writer.resume()
    owner.result()
    with pytest.raises(NixlError, match="NotFound"):
        writer.wait(handle)  # which succeeds only if it had ended before the stop
        writer.post(handle)
        writer.wait(handle)
    assert owner.contents(far) == bytes(MIB)


def is_dormant(agent):
    """Going dormant is not one of the changes that make the plugin write its counters, but a registration is."""
    agent.deregister(agent.register(b"any"))
    return agent.latest_counters().get("mcax", {}).get("dormant_remotes") == 1


def test_an_idle_initiator_that_is_stopped_holds_up_no_deregistration(spawn):
    owner, initiator, far, near = pair(spawn)
    initiator.add(owner)
    initiator.transfer("READ", "owner", [(near, far, MIB)])
    until(lambda: is_dormant(initiator), "the remote to go dormant")
    initiator.stop()
    owner.run(then_wipe, "deregister", far, far)

    initiator.resume()
    with pytest.raises(NixlError, match="NotFound"):
        initiator.transfer("WRITE", "owner", [(near, far, MIB)])
    assert owner.contents(far) == bytes(MIB)
    assert initiator.counters()["bytes_by_path"] == {"smcuda:cma": MIB}
