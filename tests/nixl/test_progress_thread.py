"""When the plugin's progress thread sleeps, and that it wakes for all the work that depends on it."""

import re
import time
from pathlib import Path

import pytest
from agents import MIB, pattern, until

QUIET = 1.2  # seconds; longer than the delay of the housekeeping, so that a timer for that would show


def switches(pid):
    """How often the progress thread has left its core, or None while it is not asleep."""
    (task,) = (task for task in Path(f"/proc/{pid}/task").iterdir() if (task / "comm").read_text() == "mcax-nixl\n")
    status = (task / "status").read_text()
    return sum(map(int, re.findall(r"ctxt_switches:\s+(\d+)", status))) if "State:\tS" in status else None


def await_quiet(*agents):
    """Returns after an interval in which none of their progress threads has run. Each then has no timer left."""

    def is_quiet():
        before = [switches(agent.process.pid) for agent in agents]
        time.sleep(QUIET)
        return None not in before and before == [switches(agent.process.pid) for agent in agents]

    until(is_quiet, "the progress threads to stay asleep")


def test_an_idle_thread_never_runs_and_wakes_for_an_unchecked_transfer(btl, spawn):
    # Without CMA the target has to serve each transfer, so none finishes while it is stopped.
    target, sender = (spawn(name, MCAX_BTL_SMCUDA_USE_CMA="false") for name in ("target", "sender"))
    far, near = target.register(bytes(MIB)), sender.register(pattern(1, MIB))
    other = target.register(bytes(MIB))
    sender.add(target)
    target.add(sender)
    sender.transfer("READ", "target", [(near, far, 8)], b"connected")
    assert target.collect(1) == [("sender", b"connected")]

    # One transfer waits for its bytes, and one for its attach. Waiting needs no timer either.
    target.stop()
    sender.start("WRITE", "target", [(near, far, MIB)], b"moved")
    sender.start("WRITE", "target", [(near, other, MIB)], b"attached")
    await_quiet(sender)
    target.resume()

    # Neither program makes a call, so the threads alone send, receive and write the counters.
    until(lambda: target.latest_counters().get("notifications_received") == 3, "the notifications")
    until(lambda: sender.latest_counters().get("transfers") == 3, "the sender's counters")
    await_quiet(target, sender)
    assert sorted(target.collect(2)) == [("sender", b"attached"), ("sender", b"moved")]
    assert target.contents(far) == target.contents(other) == sender.contents(near)
    sender.close()  # which has to wake the thread, to stop it


def start_unchecked(side, near, far, count):
    for number in range(count):
        side.start("READ", "target", [(near + 8 * number, far + 8 * number, 8)], b"%d" % number)


def test_each_of_many_unchecked_transfers_sends_its_notification(btl, spawn):
    count = 1000
    target, sender = (spawn(name, MCAX_BTL_SMCUDA_USE_CMA="false") for name in ("target", "sender"))
    far, near = target.register(pattern(1, 8 * count)), sender.register(bytes(8 * count))
    metadata = target.metadata()
    target.stop()
    sender.api("add_remote_agent", metadata)
    sender.run(start_unchecked, near, far, count)
    target.resume()
    assert sorted(int(payload) for _, payload in target.collect(count)) == list(range(count))
    assert sender.contents(near) == pattern(1, 8 * count)


def check_and_post_again(side, handle):
    """So soon after the first post, the thread has seldom heard of its end."""
    side.wait(handle)
    side.post(handle, b"checked")
    side.wait(handle)
    side.post(handle, b"unchecked")


def test_a_handle_that_is_posted_again_at_once_still_notifies_unchecked(btl, spawn):
    target, sender = (spawn(name, MCAX_BTL_SMCUDA_USE_CMA="false") for name in ("target", "sender"))
    far, near = target.register(bytes(MIB)), sender.register(bytes(MIB))
    sender.add(target)
    handle = sender.start("READ", "target", [(near, far, MIB)])
    for _ in range(30):
        sender.run(check_and_post_again, handle)
        assert target.collect(2) == [("sender", b"checked"), ("sender", b"unchecked")]


def post_and_check(side, near, far, count):
    handle = side.prepare("READ", "target", [(near, far, 4096)])
    for _ in range(count):
        side.post(handle, b"read")
        side.wait(handle)


def total_switches(agent):
    return until(lambda: switches(agent.process.pid), "the progress thread to sleep")


@pytest.mark.parametrize("use_cma", ["true", "false"])
def test_a_tight_loop_of_transfers_does_not_wake_the_threads_for_each(spawn, use_cma):
    count = 20_000
    agents = target, sender = [spawn(name, MCAX_BTL_SMCUDA_USE_CMA=use_cma) for name in ("target", "sender")]
    far, near = target.register(bytes(4096)), sender.register(bytes(4096))
    sender.add(target)
    sender.run(post_and_check, near, far, 1)
    before, start = [total_switches(agent) for agent in agents], time.monotonic()
    sender.run(post_and_check, near, far, count)
    pauses = (time.monotonic() - start) * 1000  # a slower machine fits more of them into the loop
    for agent, earlier in zip(agents, before, strict=True):
        assert total_switches(agent) - earlier < count / 20 + 4 * pauses

    # The thread goes back to its descriptor after the loop, though the program makes no further call.
    sender.start("READ", "target", [(near, far, 8)] * 8192, b"unchecked")
    assert target.collect(count + 2)[-1] == ("sender", b"unchecked")
