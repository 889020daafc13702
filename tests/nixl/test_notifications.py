"""Notifications between agents that stay alive, on each btl."""

import pytest
from agents import FULL, MIB, NixlError, pattern, resident_bytes, until

KEPT = 1 << 18


def notify_all(side, payloads):
    for payload in payloads:
        side.agent.send_notif("target", payload)


def test_binary_empty_and_large_notifications_arrive_whole_and_in_order(btl, spawn):
    target, sender = spawn("target"), spawn("sender")  # the target never loads the sender's metadata
    sender.add(target)
    payloads = [pattern(seed, size) for seed, size in enumerate([0, 1, MIB, 0, 300, 3 * MIB, 70_000, 5] * 4)]
    payloads += [b"\0", b"\0\xff\0", bytes(range(256))]
    sender.run(notify_all, payloads)
    assert target.collect(len(payloads)) == [("sender", payload) for payload in payloads]
    assert sender.counters()["notifications_sent"] == target.counters()["notifications_received"] == len(payloads)


def test_notifications_of_transfers_stay_in_order_with_the_others(btl, spawn):
    target, sender = spawn("target"), spawn("sender")
    far, near = target.register(bytes(MIB)), sender.register(pattern(1, MIB))
    metadata = target.metadata()
    target.stop()  # so that the progress thread sends the first ones
    sender.api("add_remote_agent", metadata)
    sender.api("send_notif", "target", b"first")
    handle = sender.start("WRITE", "target", [(near, far, MIB)], pattern(2, MIB))
    target.resume()
    sender.wait(handle)
    expected = [b"first", pattern(2, MIB)]
    for turn in range(20):
        sender.transfer("READ", "target", [(near, far, 8)], b"read %d" % turn)
        sender.api("send_notif", "target", b"then %d" % turn)
        expected += [b"read %d" % turn, b"then %d" % turn]
    assert [payload for _, payload in target.collect(len(expected))] == expected


def contents_on_notification(side, address):
    while not side.poll_notifications():
        pass
    return side.collect(1), side.contents(address)


@pytest.mark.parametrize("block", [256, 16 * MIB])
def test_a_notification_follows_its_bytes_with_no_further_call(btl, spawn, block):
    size = 16 * MIB
    target, sender = spawn("target"), spawn("sender")
    far, near = target.register(bytes(size)), sender.register(pattern(1, size))
    sender.add(target)
    handle = sender.prepare("WRITE", "target", [(near + at, far + at, block) for at in reversed(range(0, size, block))])
    for turn in b"first contact", b"attached":
        target.wipe(far)
        target.begin("run", contents_on_notification, far)
        sender.post(handle, turn)
        assert target.result() == ([("sender", turn)], pattern(1, size))
        sender.wait(handle)


def test_an_accepted_notification_arrives_though_its_sender_closes_at_once(btl, spawn):
    target, sender = spawn("target"), spawn("sender")
    sender.add(target)
    sender.run(notify_all, [pattern(1, MIB), b"last words"])
    sender.close()
    assert target.collect(2) == [("sender", pattern(1, MIB)), ("sender", b"last words")]


def read_and_notify(side, near, far, numbers):
    """Most are sent alone, which is quicker. A transfer finishes only when all before it have been sent."""
    handle = side.prepare("READ", "target", [(near, far, 8)])
    for number in numbers:
        if number % 100 == 99:
            side.post(handle, b"%d" % number)
            side.wait(handle)
        else:
            side.agent.send_notif("target", b"%d" % number)
    return resident_bytes()


def memory(_):
    return resident_bytes()


def test_uncollected_notifications_block_nothing_and_use_bounded_memory(btl, spawn):
    total = 1_000_000 if FULL or btl == "smcuda" else 400_000
    target, sender = spawn("target"), spawn("sender")
    far, near = target.register(bytes(8)), sender.register(bytes(8))
    sender.add(target)
    before = sender.run(read_and_notify, near, far, range(300_000)), target.run(memory)
    after = sender.run(read_and_notify, near, far, range(300_000, total)), target.run(memory)
    assert after[0] - before[0] < 16 * MIB and after[1] - before[1] < 16 * MIB

    until(lambda: target.latest_counters().get("notifications_received") == total, "the last one")
    assert [int(payload) for _, payload in target.collect(1)] == list(range(total - KEPT, total))
    assert target.counters()["notifications_dropped"] == total - KEPT
    assert target.log().count("does not collect its notifications") == 1


def notify_large(side, count, size):
    for number in range(count):
        side.agent.send_notif("target", bytes([number]) * size)


def first_bytes(side, count):
    found = []
    while len(found) < count:
        found += [payload[0] for payload in side.agent.get_new_notifs().get("sender", [])]
    return found


def test_a_burst_past_the_queue_loses_nothing_of_a_program_that_collects(btl, spawn):
    target, sender = spawn("target"), spawn("sender")
    sender.add(target)
    target.poll_notifications()
    target.begin("run", first_bytes, 200)
    sender.run(notify_large, 200, MIB)
    assert target.result() == list(range(200))


def test_large_notifications_are_bounded_on_both_sides(spawn):
    target, sender = spawn("target"), spawn("sender")
    far, near = target.register(bytes(8)), sender.register(bytes(8))
    sender.add(target)
    with pytest.raises(NixlError, match="InvalidParam"):
        sender.run(notify_large, 1, 64 * MIB + 1)
    assert "the limit is 64 MiB" in sender.log()

    sender.transfer("READ", "target", [(near, far, 8)])
    target.stop()
    with pytest.raises(NixlError, match="Backend"):
        sender.run(notify_large, 9, 60 * MIB)
    assert "cannot notify agent 'target': 512 MiB of notifications wait for it" in sender.log()
    target.resume()
    until(lambda: target.latest_counters().get("notifications_received") == 8, "all that were accepted")
    assert target.run(first_bytes, 2) == [6, 7]
