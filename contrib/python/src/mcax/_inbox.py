"""Receives that lose no message when their caller gives up, by Ctrl-C, a timeout or the cancellation of its task.

The library cannot take back a message that a receive has matched. So such a receive goes on in the background, and is
set aside until a later one takes it over. A receive from any peer passes over those that are unfinished, so that one
stopped sender does not hold up the others, but it never reorders the messages of one sender.
"""

import asyncio
import bisect
import itertools
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from . import _core
from ._buffers import buffer_ref
from ._errors import BusyError, CancelledError, Error, TimedOutError, TruncatedError
from ._transfer import ENVELOPE, Transfer
from ._types import ANY_PEER, EXACT_TAG, Buffer, Message, Peer
from ._waiting import check_timeout, countdown, wait_for

if TYPE_CHECKING:
    from ._context import Context

_serials = itertools.count()


@dataclass(slots=True, eq=False)
class Arrival:
    """A message that has been matched. Its data is valid once `transfer` has finished without an error."""

    transfer: Transfer
    message: Message
    serial: int = field(default_factory=_serials.__next__)
    follow_up: Any = None
    """What the receive's FollowUp returned."""


# Starts more operations on an arrival's transfer, once its message is complete. It is called once, and must not raise.
FollowUp: TypeAlias = Callable[[Arrival], object]


def _matches(message: Message, tag: int, source: Peer, mask: int) -> bool:
    return (message.tag ^ tag) & mask == 0 and source in (ANY_PEER, message.source)


def _start_follow_up(arrival: Arrival, follow_up: FollowUp | None) -> bool:
    if follow_up is None or arrival.follow_up is not None or arrival.transfer._error:
        return False
    arrival.follow_up = follow_up(arrival)
    return True


def _copy(context: "Context", out: Buffer, data: Buffer, size: int) -> None:
    """Copies within this process. It is a get, since either buffer may be on a GPU."""
    with context.register(data) as region, context.attach(region.key) as remote:
        remote.get_spans(out, [0], [0], size)


def _deliver_into(context: "Context", out: Buffer, capacity: int, message: Message) -> Message:
    _copy(context, out, message.data, min(capacity, message.size))
    if message.size > capacity:
        raise TruncatedError(f"the message has {message.size} bytes, but `out` has room for only {capacity}")
    return message._replace(data=None)


class Inbox:
    """Belongs to one context, which its methods take as an argument so that no cycle delays that context's end."""

    def __init__(self) -> None:
        self.set_aside: list[Arrival] = []  # in the order in which they were matched
        self._lock = threading.RLock()  # guards changes to that list, and its transfers
        # The transfers on which tasks wait for a tag. Setting a message aside cancels them, so that they look again.
        self._listeners: dict[Transfer, int] = {}
        # Tasks that want the same messages wait in line, so that a message wakes only the first of them.
        self._lines: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()

    # ---- Messages that were set aside ----

    def _put_aside(self, arrival: Arrival) -> None:
        with self._lock:
            if arrival not in self.set_aside:
                bisect.insort(self.set_aside, arrival, key=lambda each: each.serial)
        for transfer, tag in self._listeners.copy().items():
            if tag == arrival.message.tag and self._listeners.pop(transfer, None) is not None:
                transfer.cancel()

    def _take_over(self, started: list[Arrival], tag: int, source: Peer) -> set[Peer]:
        """Moves a matching arrival to `started` if it can. Returns the senders whose arrivals it passed over."""
        stalled: set[Peer] = set()
        with self._lock:
            for arrival in self.set_aside:
                sender = arrival.message.source
                if sender in stalled or not _matches(arrival.message, tag, source, EXACT_TAG):
                    continue
                if source != ANY_PEER or arrival.transfer.done():
                    started.append(arrival)
                    self.set_aside.remove(arrival)
                    break
                stalled.add(sender)
        return stalled

    def peek(self, tag: int, source: Peer, mask: int = EXACT_TAG) -> Message | None:
        for arrival in self.set_aside[:]:
            if _matches(arrival.message, tag, source, mask):
                return arrival.message._replace(data=None)
        return None

    # ---- Matching ----

    def _match(self, context: "Context", started: list[Arrival], tag: int, source: Peer, timeout_ms: int) -> bool:
        """Starts to receive a matching message, or takes one over, and appends it to `started`.

        Returns False if there is none in time. The result goes into the caller's list, so that the caller still has it
        if KeyboardInterrupt is raised before this returns.
        """
        stalled = self._take_over(started, tag, source) if self.set_aside else ()
        if stalled:
            timeout_ms = min(timeout_ms, 1)  # the end of a stalled arrival does not end a probe
        while not started and (envelope := _core.probe(context._handle, source, tag, EXACT_TAG, timeout_ms)):
            transfer, timeout_ms = Transfer(context), 0
            with suppress(BusyError):  # another thread has received the probed message
                data = _core.recv_probed(transfer._completion, envelope)
                started.append(Arrival(transfer, Message(Peer(envelope[0]), *envelope[1:], data)))
                if envelope[0] in stalled:
                    self._put_aside(started[0])
                    started.clear()
        return bool(started)

    async def _match_async(self, context: "Context", started: list[Arrival], tag: int, source: Peer) -> None:
        match, line = partial(self._match, context, started, tag, source, 0), (asyncio.get_running_loop(), tag, source)
        if line not in self._lines and match():
            return
        async with self._lines.setdefault(line, asyncio.Lock()):
            while not match():
                if self.peek(tag, source):
                    return await context._dispatcher.sleep_until(match)
                await self._sleep_until_queued(context, tag, source)

    async def _sleep_until_queued(self, context: "Context", tag: int, source: Peer) -> None:
        """Returns once a matching message may be queued or set aside, or the context is closing."""
        probe = Transfer(context)
        _core.probe_later(probe._completion, source, tag, bytearray(ENVELOPE.size))
        self._listeners[probe] = tag
        try:
            with suppress(CancelledError):
                await probe
        finally:
            self._listeners.pop(probe, None)

    # ---- Receiving ----

    def receive(
        self,
        context: "Context",
        tag: int,
        source: Peer,
        timeout: float | None,
        data_timeout: float | None,
        follow_up: FollowUp | None = None,
    ) -> Arrival:
        """Raises the error of the message's receive, but leaves that of a follow-up in the arrival's transfer."""
        check_timeout(data_timeout)
        started: list[Arrival] = []
        try:
            if not wait_for(partial(self._match, context, started, tag, source), timeout):
                raise TimedOutError(f"no message with the tag {tag} arrived in {timeout} s")
            arrival, time_left = started[0], countdown(data_timeout)
            while wait_for(arrival.transfer._poll, time_left()):
                if not _start_follow_up(arrival, follow_up):
                    break
            else:
                raise TimedOutError(
                    f"a message with the tag {tag} from peer {arrival.message.source} was incomplete after "
                    f"{data_timeout} s; a later receive gets it"
                )
        except BaseException:
            if started:
                self._put_aside(started[0])
            raise
        if arrival.follow_up is None and arrival.transfer._error:
            arrival.transfer.wait()
        return arrival

    async def receive_async(
        self, context: "Context", tag: int, source: Peer, follow_up: FollowUp | None = None
    ) -> Arrival:
        started: list[Arrival] = []
        try:
            await self._match_async(context, started, tag, source)
            arrival = started[0]
            await arrival.transfer._finish_async()
            if _start_follow_up(arrival, follow_up):
                await arrival.transfer._finish_async()
        except BaseException:
            if started:
                self._put_aside(started[0])
            raise
        if arrival.follow_up is None and arrival.transfer._error:
            arrival.transfer.wait()
        return arrival

    def receive_into(self, context: "Context", out: Buffer, tag: int, source: Peer, timeout: float | None) -> Message:
        """For a receive into a buffer that must not overtake a message that was set aside."""
        capacity = buffer_ref(context, out, "out", True, None)[2]
        return _deliver_into(context, out, capacity, self.receive(context, tag, source, timeout, None).message)

    async def receive_into_async(self, context: "Context", out: Buffer, tag: int, source: Peer) -> Message:
        while not self.peek(tag, source):
            transfer = Transfer(context).recv_into(out, tag, source)
            self._listeners[transfer] = tag
            try:
                message: Message = (await transfer)[0]
                return message
            except CancelledError:
                if transfer in self._listeners:  # it was not cancelled by _put_aside
                    raise
            except asyncio.CancelledError:
                with suppress(Error):  # the receive was cancelled in time, or failed
                    self._put_copy_aside(context, out, transfer.wait(0)[0])
                raise
            finally:
                self._listeners.pop(transfer, None)
        capacity = buffer_ref(context, out, "out", True, None)[2]
        return _deliver_into(context, out, capacity, (await self.receive_async(context, tag, source)).message)

    def _put_copy_aside(self, context: "Context", out: Buffer, message: Message) -> None:
        data = bytearray(message.size)
        _copy(context, data, out, message.size)
        self._put_aside(Arrival(Transfer(context), message._replace(data=bytes(data))))

    # ---- Probing and discarding ----

    def probe(self, context: "Context", tag: int, source: Peer, mask: int, timeout_ms: int) -> Message | Literal[False]:
        if message := self.peek(tag, source, mask):
            return message
        envelope = _core.probe(context._handle, source, tag, mask, timeout_ms)
        return envelope and Message(Peer(envelope[0]), *envelope[1:])

    async def probe_async(self, context: "Context", tag: int, source: Peer, mask: int) -> Message:
        probe = partial(self.probe, context, tag, source, mask, 0)
        while not (message := probe()):
            if mask == EXACT_TAG:
                await self._sleep_until_queued(context, tag, source)
            else:
                await context._dispatcher.sleep_until(probe)
        return message

    def discard(self, context: "Context", tag: int, source: Peer, mask: int) -> int:
        count = _core.discard(context._handle, source, tag, mask)
        with self._lock:
            kept = [arrival for arrival in self.set_aside if not _matches(arrival.message, tag, source, mask)]
            count += len(self.set_aside) - len(kept)
            self.set_aside[:] = kept
        return count
