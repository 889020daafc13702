"""The protocol of send_object and recv_object.

An object is one message on its tag, so the objects of many threads cannot interleave. The message has a prefix, a
pickled header, and the object's pickle without its parts, which are its large arrays and tensors.

The sender registers the parts as one region, whose key is in the header. The receiver reads them into new memory, and
then sends a reply on a random tag that the prefix gives. The reply is empty, or says why the read failed. A sender
that gives up closes the region, and the receiver then passes over that object.
"""

import asyncio
import io
import pickle
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from . import _batches, _pickling
from ._buffers import view_of
from ._errors import CancelledError, Error, InvalidError, RevokedError, TimedOutError
from ._event_loop import despite_cancellation, may_await_at_exit
from ._inbox import Arrival
from ._object_prefix import MAGIC, PREFIX, REPLY_BYTES, release_sender
from ._ranges import READ, Ranges
from ._region import Region
from ._steps import Steps, run_steps, run_steps_async
from ._transfer import Transfer
from ._types import EXACT_TAG, Buffer, Peer, ReceivedObject
from ._waiting import CANCEL_GRACE_SECONDS, countdown, wait_for

if TYPE_CHECKING:
    from ._context import Context

# A reply can cross the closing of its region. It would stay queued for ever, so it is discarded once it has had time.
_LATE_REPLY_SECONDS = 1


def _ranges_of(context: "Context", parts: list[Buffer]) -> Ranges:
    ranges = Ranges()
    for part in parts:
        ranges.add_view(view_of(context, part, "value"), "value")
    return ranges


# ---- Sending ----


def _discard_late_replies(context: "Context") -> None:
    unanswered = context._unanswered_objects
    with suppress(IndexError):  # a test for emptiness would race with other threads
        while unanswered[0][0] < time.monotonic():
            context.discard(unanswered.popleft()[1])


class _Outgoing:
    def __init__(self, context: "Context", peer: Peer, value: object) -> None:
        _discard_late_replies(context)
        pickled = _pickling.dumps(value)
        self._context, self._peer, self._is_answered = context, peer, False
        self._ranges = _ranges_of(context, pickled.parts)
        self.region = Region(context, self._ranges, READ, is_temporary=True) if pickled.parts else None
        self._reply_tag = 1 + secrets.randbelow(EXACT_TAG) if self.region else 0
        self._reply_receive = Transfer(context)
        header = self.region and (self.region.key, pickled.descriptions)
        self._message = b"".join((PREFIX.pack(MAGIC, self._reply_tag), pickle.dumps(header), pickled.body))

    def steps(self, tag: int) -> Steps[None]:
        """The streams are always followed, since pickling may itself have queued a copy."""
        transfer, reply = Transfer(self._context), bytearray(REPLY_BYTES)
        if self.region:  # first, so that the reply is never queued, where a receive of any tag could take it
            self._reply_receive.recv_into(reply, self._reply_tag, self._peer)
        self._ranges.follow_streams(transfer._completion)
        yield transfer.send(self._peer, self._message, tag)
        if self.region:
            yield self._reply_receive
            self._is_answered = True
            if fault := reply.rstrip(b"\0").decode(errors="replace"):
                raise CancelledError(f"peer {self._peer} could not receive the object: {fault}")._about(self._peer)

    def release(self, grace: float) -> Transfer | None:
        """Closes the region. If the receiver has not confirmed that in `grace` seconds, returns the wait for it.

        The region then ends with that transfer, even if the caller drops it.
        """
        if self.region:
            self._reply_receive.cancel()
            is_closed = wait_for(self.region._deregister, grace)
            if not self._is_answered:
                self._context._unanswered_objects.append((time.monotonic() + _LATE_REPLY_SECONDS, self._reply_tag))
            with suppress(Error):  # the context is closed, and the region with it
                return None if is_closed else self.region._revoke()
        return None


def send(context: "Context", peer: Peer, value: object, tag: int, timeout: float | None) -> None:
    time_left = countdown(timeout)
    outgoing = _Outgoing(context, peer, value)
    try:
        run_steps(outgoing.steps(tag), time_left())
    except TimedOutError as cause:
        transfer = outgoing.release(CANCEL_GRACE_SECONDS)
        in_use = "; its memory is in use until this error's `transfer` has finished" if transfer else ""
        text = f"peer {peer} had not received the object after {timeout} s{in_use}"
        raise cause._reworded(text, transfer or cause.transfer)._about(peer) from None
    except BaseException as error:
        if transfer := outgoing.release(CANCEL_GRACE_SECONDS):
            vars(error)["transfer"] = transfer
        raise
    outgoing.release(CANCEL_GRACE_SECONDS)


async def send_async(context: "Context", peer: Peer, value: object, tag: int) -> None:
    outgoing = _Outgoing(context, peer, value)
    try:
        await run_steps_async(outgoing.steps(tag))
    except BaseException as error:
        if outgoing.region and may_await_at_exit(type(error)):
            await despite_cancellation(outgoing.region.close_async)
        raise
    else:
        if outgoing.region:
            with suppress(TimeoutError):  # the receiver has finished, so its confirmation is not needed
                async with asyncio.timeout(CANCEL_GRACE_SECONDS):
                    await outgoing.region.close_async()
    finally:
        outgoing.release(grace=0)


# ---- Receiving ----


@dataclass
class _Incoming:
    """An object whose message has arrived. The arrival's transfer reads its parts, and holds any error."""

    file: io.BytesIO
    parts: list[Buffer] = field(default_factory=list)


def _start_reading(arrival: Arrival) -> _Incoming:
    transfer, (source, _, tag, data) = arrival.transfer, arrival.message
    context, incoming = transfer._context, _Incoming(io.BytesIO(data or b""))
    try:
        prefix = incoming.file.read(PREFIX.size)
        if len(prefix) < PREFIX.size or not prefix.startswith(MAGIC):
            raise InvalidError(
                f"the message from peer {source} with the tag {tag} is not from send_object, and was dropped; give "
                "objects a tag of their own"
            )._about(source)
        if header := pickle.load(incoming.file):
            if not context.transport(source):
                raise RevokedError("the sender is lost, so its send has failed and nothing is left to read")
            (key, descriptions), reply_tag = header, PREFIX.unpack(prefix)[1]
            incoming.parts = [_pickling.allocate(description) for description in descriptions]
            ranges = _ranges_of(context, incoming.parts)
            transfer._follows_streams = True  # earlier kernels may still use memory that PyTorch has just handed out
            batch = _batches.pack([(0, 0, ranges.size)]), b""
            transfer._start_batches(context.attach_later(key), [batch], ranges, is_put=False).notify(
                source, b"", reply_tag
            )
    except Exception as error:
        transfer._error = transfer._error or error
    return incoming


def _finish(arrival: Arrival) -> ReceivedObject | None:
    """Returns None if the sender has withdrawn the object, or was lost before the read began."""
    incoming, source = arrival.incoming_object, arrival.message.source
    try:
        arrival.transfer.wait()
    except RevokedError:
        return None
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
        release_sender(arrival.transfer._context, source, arrival.message.data, fault=fault)
        raise
    return ReceivedObject(source, _pickling.load(incoming.file, incoming.parts))


def receive(
    context: "Context", tag: int, source: Peer, timeout: float | None, data_timeout: float | None
) -> ReceivedObject:
    time_left = countdown(timeout)
    while True:
        arrival = context._inbox.receive(context, tag, source, timeout, data_timeout, _start_reading, time_left)
        if received := _finish(arrival):
            return received


async def receive_async(context: "Context", tag: int, source: Peer) -> ReceivedObject:
    while not (received := _finish(await context._inbox.receive_async(context, tag, source, _start_reading))):
        pass
    return received
