"""Receives that lose no message when their caller gives up, by Ctrl-C, a timeout or the cancellation of its task.

The library cannot take back a message that a receive has matched. So that message is set aside: it goes on arriving in
the background, and a later receive resumes it. A receive from any peer skips those that are incomplete, so that one
stopped sender does not hold up the others, but it never reorders the messages of one sender.
"""

import asyncio
import bisect
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from . import _batches, _core
from ._buffers import BufferRef, buffer_ref
from ._errors import BusyError, CancelledError, Error, PeerLostError, TruncatedError
from ._event_loop import despite_cancellation
from ._object_prefix import NOT_AS_OBJECT, PREFIX, release_sender
from ._ranges import WRITE, Ranges
from ._region import Region
from ._transfer import ENVELOPE, Transfer, read_envelope
from ._types import ANY_PEER, EXACT_TAG, Buffer, Message, Peer
from ._waiting import TimeLeft, check_timeout, countdown, wait_for

if TYPE_CHECKING:
    from ._context import Context

_serials = itertools.count()
# How many messages one discard examines for objects. The rest go unseen, so that a flood cannot keep the call going.
_MOST_EXAMINED = 1 << 16
_DISCARD_POLL_SECONDS = 0.01


@dataclass(slots=True, eq=False)
class Arrival:
    """A message that has been matched. Its data is valid once `transfer` has finished without an error."""

    transfer: Transfer
    message: Message
    serial: int = field(default_factory=_serials.__next__)
    """Rises in the order in which receives were given to the library, and so in that of one sender's messages."""
    incoming_object: Any = None
    """What the receive's ObjectReader returned."""


# Starts to read an object's arrays on the transfer of its complete message. It is called once, and must not raise.
ObjectReader: TypeAlias = Callable[[Arrival], object]


def _matches(message: Message, tag: int, source: Peer, mask: int) -> bool:
    return (message.tag ^ tag) & mask == 0 and source in (ANY_PEER, message.source)


def _start_object(arrival: Arrival, read_object: ObjectReader | None) -> bool:
    if read_object is None or arrival.incoming_object is not None or arrival.transfer._error:
        return False
    arrival.incoming_object = read_object(arrival)
    return True


def _release_sender(arrival: Arrival, *, fault: str = "") -> None:
    """For a complete arrival that does not go to recv_object. A read that has succeeded has replied already."""
    if arrival.incoming_object is None or arrival.transfer._error:
        release_sender(arrival.transfer._context, arrival.message.source, arrival.message.data, fault=fault)


def plain_message(arrival: Arrival) -> Message:
    """Returns the message of a complete arrival, for a caller other than recv_object."""
    _release_sender(arrival, fault=NOT_AS_OBJECT)
    return arrival.message


def _release_senders_when_complete(arrivals: list[Arrival]) -> None:
    while arrivals:
        time.sleep(_DISCARD_POLL_SECONDS)
        arrivals = _release_complete_senders(arrivals)


def _release_complete_senders(arrivals: list[Arrival]) -> list[Arrival]:
    """For arrivals that are discarded. Returns those that are incomplete."""
    incomplete = []
    for arrival in arrivals:
        if arrival.transfer.done():
            _release_sender(arrival)
        else:
            incomplete.append(arrival)
    return incomplete


class _Copy:
    """A copy within this process, which runs on a transfer. It is a put, since either buffer may be on a GPU.

    Closing the source's region waits for the put. So the waits here leave the transfer free for another thread.
    """

    def __init__(self, transfer: Transfer, destination: BufferRef, source: BufferRef) -> None:
        context, size = transfer._context, min(source[2], destination[2])
        ours, theirs = Ranges(), Ranges()
        ours.add(source[0], source[1], size)
        theirs.add(destination[0], destination[1], size)
        self._regions = [
            Region(context, ours, access=0, is_temporary=True),
            Region(context, theirs, access=WRITE, is_temporary=True),
        ]
        remote, batch = context.attach_later(self._regions[1].key), (_batches.pack([(0, 0, size)]), b"")
        transfer._start_batches(remote, [batch], ours, self._regions[0]._handle, is_put=True)

    def finish(self) -> None:
        with self._regions[1], self._regions[0]:
            pass

    async def finish_async(self) -> None:
        for region in self._regions:
            await region.close_async()


def _start_delivery(transfer: Transfer, out: Buffer, message: Message) -> _Copy:
    source = buffer_ref(transfer._context, message.data, "data", writable=False, done=None)
    return _Copy(transfer, transfer._ref(out, "out", writable=True), source)


def _delivered(arrival: Arrival, capacity: int) -> Message:
    message = plain_message(arrival)
    if message.size > capacity:
        raise TruncatedError(f"the message has {message.size} bytes, but `out` has room for only {capacity}")._about(
            message.source
        )
    return message._replace(data=None)


class Inbox:
    """Belongs to one context, which its methods take as an argument so that no cycle delays that context's end."""

    def __init__(self) -> None:
        self.set_aside: list[Arrival] = []  # in the order in which they were matched
        self._lock = threading.RLock()  # guards changes to that list, and its transfers
        # The receives and probes that wait in the library, which knows nothing of the list, with their tag and source.
        self._posted: dict[Transfer, tuple[int, Peer]] = {}
        # Tasks that want the same messages share a lock, so that a message wakes only the one that holds it.
        self._task_locks: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()

    # ---- Messages that were set aside ----

    def _put_aside(self, arrival: Arrival) -> None:
        with self._lock:
            if arrival not in self.set_aside:
                bisect.insort(self.set_aside, arrival, key=lambda each: each.serial)
        for transfer, (tag, source) in self._posted.copy().items():
            if _matches(arrival.message, tag, source, EXACT_TAG):
                self._withdraw(transfer)
        with suppress(Error):  # the context is closed
            arrival.transfer._context._dispatcher.recheck()

    def _withdraw(self, transfer: Transfer) -> None:
        if self._posted.pop(transfer, None):
            transfer.cancel()

    @contextmanager
    def until_set_aside(self, transfer: Transfer, tag: int, source: Peer) -> Iterator[None]:
        """Surrounds the wait for a receive or probe. If a matching message is set aside first, the block just ends."""
        self._posted[transfer] = tag, source
        try:
            if self.peek(tag, source):
                self._withdraw(transfer)
            yield
        except CancelledError:
            if transfer in self._posted:  # it was not _withdraw that cancelled it
                raise
        finally:
            self._posted.pop(transfer, None)

    def resume(self, started: list[Arrival], tag: int, source: Peer) -> set[Peer]:
        """Moves a matching arrival to `started` if it can. Returns the senders whose incomplete arrivals it skipped."""
        skipped: set[Peer] = set()
        with self._lock:
            for arrival in self.set_aside:
                sender = arrival.message.source
                if sender in skipped or not _matches(arrival.message, tag, source, EXACT_TAG):
                    continue
                if source != ANY_PEER or arrival.transfer.done():
                    started.append(arrival)
                    self.set_aside.remove(arrival)
                    break
                skipped.add(sender)
        return skipped

    def peek(self, tag: int, source: Peer, mask: int = EXACT_TAG) -> Message | None:
        for arrival in self.set_aside[:]:
            if _matches(arrival.message, tag, source, mask):
                return arrival.message._replace(data=None)
        return None

    # ---- Matching ----

    def _match(self, context: "Context", started: list[Arrival], tag: int, source: Peer, timeout_ms: int) -> bool:
        """Starts to receive a matching message, or resumes one, and appends it to `started`.

        Returns False if there is none in time. The result goes into the caller's list, so that the caller still has it
        if KeyboardInterrupt is raised before this returns.
        """
        skipped = self.resume(started, tag, source) if self.set_aside else ()
        if skipped:
            timeout_ms = min(timeout_ms, 1)  # the end of a skipped arrival does not end a probe
        while not started and (envelope := _core.probe(context._handle, source, tag, EXACT_TAG, timeout_ms)):
            transfer, timeout_ms = Transfer(context), 0
            with suppress(BusyError):  # another thread has received the probed message
                data = _core.recv_probed(transfer._completion, envelope)
                started.append(Arrival(transfer, Message(Peer(envelope[0]), *envelope[1:], data)))
                if envelope[0] in skipped:
                    self._put_aside(started[0])
                    started.clear()
        return bool(started)

    async def _match_async(self, context: "Context", started: list[Arrival], tag: int, source: Peer) -> None:
        match = partial(self._match, context, started, tag, source, timeout_ms=0)
        wanted = asyncio.get_running_loop(), tag, source
        if wanted not in self._task_locks and match():
            return
        async with self._task_locks.setdefault(wanted, asyncio.Lock()):
            while not match():
                if self.peek(tag, source):
                    return await context._dispatcher.sleep_until(match)
                await self._sleep_until_queued(context, tag, source)

    async def _sleep_until_queued(self, context: "Context", tag: int, source: Peer) -> None:
        """Returns once a matching message may be queued or set aside, or the context is closing."""
        probe = Transfer(context)
        _core.probe_later(probe._completion, source, tag, bytearray(ENVELOPE.size))
        with suppress(CancelledError), self.until_set_aside(probe, tag, source):
            await probe

    # ---- Receiving ----

    def receive(
        self,
        context: "Context",
        tag: int,
        source: Peer,
        timeout: float | None,
        data_timeout: float | None,
        read_object: ObjectReader | None = None,
        time_left: TimeLeft | None = None,
    ) -> Arrival:
        """Raises the error of the message's receive, but leaves that of `read_object` in the arrival's transfer.

        A caller that has used up some of `timeout` passes its countdown as `time_left`.
        """
        check_timeout(data_timeout)
        started: list[Arrival] = []
        try:
            match = partial(self._match, context, started, tag, source)
            if not wait_for(match, time_left() if time_left else timeout, context):
                raise (
                    _core.last_timeout()
                    ._reworded(f"no message with the tag {tag} arrived in {timeout} s")
                    ._about(source)
                )
            arrival, time_left = started[0], countdown(data_timeout)
            while wait_for(arrival.transfer._poll, time_left()):
                if not _start_object(arrival, read_object):
                    break
            else:
                raise (
                    _core.last_timeout()
                    ._reworded(
                        f"a message with the tag {tag} from peer {arrival.message.source} was incomplete after "
                        f"{data_timeout} s; a later receive gets it"
                    )
                    ._about(arrival.message.source)
                )
        except BaseException:
            if started:
                self._put_aside(started[0])
            raise
        if arrival.incoming_object is None and arrival.transfer._error:
            arrival.transfer.wait()
        return arrival

    async def receive_async(
        self, context: "Context", tag: int, source: Peer, read_object: ObjectReader | None = None
    ) -> Arrival:
        started: list[Arrival] = []
        try:
            await self._match_async(context, started, tag, source)
            arrival = started[0]
            await arrival.transfer._finish_async()
            if _start_object(arrival, read_object):
                await arrival.transfer._finish_async()
        except BaseException:
            if started:
                self._put_aside(started[0])
            raise
        if arrival.incoming_object is None and arrival.transfer._error:
            arrival.transfer.wait()
        return arrival

    def receive_into(
        self,
        context: "Context",
        out: Buffer,
        tag: int,
        source: Peer,
        timeout: float | None,
        time_left: TimeLeft | None = None,
    ) -> Message:
        """For a receive into a buffer that must not overtake a message that was set aside."""
        capacity = buffer_ref(context, out, "out", writable=True, done=None)[2]
        arrival = self.receive(context, tag, source, timeout, data_timeout=None, time_left=time_left)
        transfer = Transfer(context)
        try:
            _start_delivery(transfer, out, arrival.message).finish()
            transfer.wait()
        except BaseException as error:
            transfer._cancel_if_interrupted(error)
            self._put_aside(arrival)
            raise
        return _delivered(arrival, capacity)

    async def receive_into_async(self, context: "Context", out: Buffer, tag: int, source: Peer) -> Message:
        if not self.peek(tag, source):
            transfer, envelope, serial = Transfer(context), bytearray(ENVELOPE.size), next(_serials)
            ref = transfer._ref(out, "out", writable=True)
            _core.recv(transfer._completion, ref, source, tag, envelope)
            try:
                with self.until_set_aside(transfer, tag, source):
                    await transfer
                    return read_envelope(envelope)
            except (asyncio.CancelledError, Exception) as error:
                # Either means that the wait has ended early, and that the receive was taken back.
                if isinstance(error, asyncio.CancelledError) or hasattr(error, "transfer"):
                    await self._put_copy_aside(Arrival(transfer, read_envelope(envelope), serial), ref)
                raise
        capacity = buffer_ref(context, out, "out", writable=True, done=None)[2]
        arrival, transfer = await self.receive_async(context, tag, source), Transfer(context)
        try:
            await despite_cancellation(_start_delivery(transfer, out, arrival.message).finish_async)
            await transfer
        except BaseException:
            self._put_aside(arrival)
            raise
        return _delivered(arrival, capacity)

    async def _put_copy_aside(self, arrival: Arrival, out: BufferRef) -> None:
        """Keeps the message, if any, that a finished receive has put in `out`. Returns once `out` is free.

        If the message cannot be kept, the error is set aside in its place, for the next receive to raise.
        """
        transfer, copy = arrival.transfer, None
        if isinstance(transfer._error, TruncatedError):
            transfer._error = TruncatedError(
                f"a message of {arrival.message.size} bytes was lost: it went to a recv_into_async that had room for "
                f"only {out[2]}, and whose task was cancelled"
            )._about(arrival.message.source)
        elif transfer._error:  # it was cancelled in time, or its sender is lost
            return
        else:
            try:
                data = _core.unfilled_bytes(arrival.message.size)
                arrival.message = arrival.message._replace(data=data)
                copy = _Copy(transfer, buffer_ref(transfer._context, data, "data", writable=False, done=None), out)
            except (Error, MemoryError) as error:
                transfer._error = error
        self._put_aside(arrival)
        if copy:
            await despite_cancellation(copy.finish_async)

    # ---- Probing and discarding ----

    def probe(self, context: "Context", tag: int, source: Peer, mask: int, timeout_ms: int) -> Message | Literal[False]:
        if message := self.peek(tag, source, mask):
            return message
        envelope = _core.probe(context._handle, source, tag, mask, timeout_ms)
        return envelope and Message(Peer(envelope[0]), *envelope[1:])

    async def probe_async(self, context: "Context", tag: int, source: Peer, mask: int) -> Message:
        probe = partial(self.probe, context, tag, source, mask, timeout_ms=0)
        while not (message := probe()):
            if mask == EXACT_TAG:
                await self._sleep_until_queued(context, tag, source)
            else:
                await context._dispatcher.sleep_until(probe)
        return message

    def discard(self, context: "Context", tag: int, source: Peer, mask: int) -> int:
        """The sender of an object waits for a reply, so the first bytes of each message are received."""
        with self._lock:
            dropped = [arrival for arrival in self.set_aside if _matches(arrival.message, tag, source, mask)]
            self.set_aside[:] = [arrival for arrival in self.set_aside if arrival not in dropped]
        unseen = 0
        for _ in range(_MOST_EXAMINED):
            try:
                if not (envelope := _core.probe(context._handle, source, tag, mask, 0)):
                    break
                prefix: Any = bytearray(PREFIX.size)
                message = Message(Peer(envelope[0]), *envelope[1:], prefix)
                transfer = Transfer(context).recv_into(prefix, message.tag, message.source)
            except PeerLostError:  # and no such message of that peer is left
                if source != ANY_PEER:
                    break
                continue
            transfer.cancel()  # for the case that another thread has received the message
            if not (transfer.done() and isinstance(transfer._error, CancelledError)):
                dropped.append(Arrival(transfer, message))
        else:
            unseen = _core.discard(context._handle, source, tag, mask)

        if incomplete := _release_complete_senders(dropped):  # their senders may be stopped
            threading.Thread(target=_release_senders_when_complete, args=(incomplete,), daemon=True).start()
        return len(dropped) + unseen
