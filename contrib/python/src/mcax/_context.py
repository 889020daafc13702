"""The Context class, which is the package's front door. It creates every other object."""

import asyncio
import os
import re
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, NoReturn, cast

from . import _core, _log, _objects, _reprs, _state_dict
from ._arguments import as_mask, as_peer, as_str, as_unsigned
from ._buffers import buffer_ref
from ._callbacks import Callbacks
from ._errors import TimedOutError
from ._event_loop import Dispatcher, may_await_at_exit, wait_in_thread
from ._inbox import Inbox, plain_message
from ._inspection import Inspection
from ._queue import TransferQueue
from ._ranges import READ, WRITE, Ranges
from ._region import Region
from ._remote import Remote
from ._transfer import ENVELOPE, Transfer, read_envelope
from ._types import ANY_PEER, EXACT_TAG, Buffer, Buffers, Message, Peer, ReceivedObject, Text
from ._waiting import SLICE_MS, check_timeout, countdown, is_interrupt_or_exit, wait_for


def _setting(name: str, value: object) -> bytes:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
    return os.fsencode(f"{name}={text}")


def _wanted(tag: int, source: Peer) -> tuple[int, Peer]:
    """Checks the arguments by which a receive or probe chooses its message."""
    return as_unsigned(tag, "tag"), as_peer(source, "source")


def _peer_at(text: Text) -> str:
    """Names a peer for an error. Only a HOST:PORT is quoted, since an address or a key holds a secret."""
    plain = as_str(text, "address")
    found = re.match(r"\s*(?:tcp://)?([\w.:\[\]-]+:\d+)", plain)
    is_safe = found and not re.search("[0-9a-fA-F]{32}", found[1])
    return f"the peer at {found[1]}" if found and is_safe else "the peer"


def _limit(limit: int | None) -> int | None:
    return None if limit is None else as_unsigned(limit, "limit")


class Context(Inspection):
    """An instance of the library, with its own address, peers and regions. One for each process is enough.

    `settings` maps parameter names to values, and overrides the environment. A list or tuple is joined with commas. An
    unknown name or a bad value raises InvalidError. Leaving a `with` or `async with` block closes the context.

    An operation on a GPU buffer begins after the work that is queued on that buffer's current stream. With
    `follow_streams` false it does not, and the caller must see to it that no work is pending.
    """

    address: str
    """What a peer passes to connect. It contains a secret, so treat it as a password."""
    port: int
    """The TCP port on which it listens, as the parameter link_port has chosen it, or 0 if there is none."""
    host_port: str
    """A "HOST:PORT" that leads to it, or "". It holds no secret, and serves only peers that share secret_file."""

    def __init__(self, settings: Mapping[str, object] | None = None, *, follow_streams: bool = True) -> None:
        self._follows_streams = follow_streams
        self._callbacks, self._inbox = Callbacks(), Inbox()
        self._unanswered_objects: deque[tuple[float, int]] = deque()  # when to discard a late reply, and its tag
        encoded = [_setting(*item) for item in (settings or {}).items()]
        _log.note_new_context()
        handle, self.address, self.port, self.host_port = _core.open(encoded, self._callbacks.events.append)
        self._open_handle = handle
        self._finalizer = weakref.finalize(self, _core.shutdown, handle, _core.EXIT_TIMEOUT_MS)
        self._finalizer.atexit = False  # the extension closes it later, once every atexit handler has run

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        # From Python 3.12 on, two threads can get here at once, and they must get the same one.
        return cast(Dispatcher, vars(self).setdefault("_dispatcher", Dispatcher(self._handle)))

    def close(self, timeout: float | None = None) -> None:
        """Delivers completed sends, cancels unfinished operations and revokes every region.

        Memory from alloc stays valid. Raises TimedOutError if a peer has not confirmed in time; it may then still
        access the buffers, so keep them and call again. Closing a closed context does nothing.
        """
        handle = self._open_handle
        if handle is not None and not wait_for(partial(_core.shutdown, handle), timeout):
            raise _core.last_timeout()
        self._release()
        _log.flush(timeout)

    async def close_async(self) -> None:
        """Like close, as a coroutine. Cancelling it ends only the wait, as close's timeout does."""
        if (handle := self._open_handle) is not None:
            await wait_in_thread(partial(_core.shutdown, handle))
        self._release()
        await _log.flush_async()

    def _release(self) -> None:
        """Drops the references to the library's context, which is freed once its other objects are gone too."""
        self._finalizer.detach()
        self._open_handle = None
        vars(self).pop("_dispatcher", None)
        self._inbox.set_aside.clear()

    __repr__ = _reprs.of_context

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Context cannot be pickled; send its `address`, and connect to that from another context")

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with suppress(TimedOutError):
            self.close(_core.EXIT_TIMEOUT_MS / 1000 if is_interrupt_or_exit(kind) else None)

    async def __aenter__(self) -> "Context":
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if may_await_at_exit(kind):
            await self.close_async()
        else:
            self.__exit__(SystemExit)

    def _new_transfer(self, timeout: float | None) -> Transfer:
        """Returns the transfer for a blocking method. A bad timeout is rejected here, before anything starts."""
        check_timeout(timeout)
        return Transfer(self)

    def transfer(self, *, follow_streams: bool | None = None) -> Transfer:
        """Returns a new Transfer, on which to start operations. `follow_streams` overrides the context's choice."""
        return Transfer(self, follow_streams=follow_streams)

    def transfer_queue(self) -> TransferQueue:
        """Returns a new TransferQueue, which tells which of many transfers have finished."""
        return TransferQueue(self)

    # ---- Peers ----

    def connect(self, address: Text, *, timeout: float | None = None) -> Peer:
        """Connects to the context that has this `address`, which may be this one, and returns its peer id.

        Where the parameter secret_file gives both sides one secret, `address` may also be "HOST:PORT".

        Only one side connects. The other learns the id from the `source` of the first message. Raises InvalidError for
        a malformed address, UnreachableError if no transport can connect, DeniedError if the secrets differ, or
        TimedOutError.
        """
        transfer = self._new_transfer(timeout).connect(address)
        return Peer(transfer._wait_or_cancel(timeout, awaited=_peer_at(address))[0])

    async def connect_async(self, address: Text) -> Peer:
        """Like connect, as a coroutine."""
        return Peer((await Transfer(self).connect(address))[0])

    def join(self, timeout: float | None = None) -> tuple[int, int]:
        """Waits until every process of a PMIx job has called it, and returns (rank, number of ranks).

        Raises UnsupportedError if no launcher such as mpirun or srun started the process. After TimedOutError, call
        again.
        """
        place: tuple[int, int] | Literal[False] = wait_for(partial(_core.join, self._handle), timeout)
        if not place:
            raise TimedOutError("not every rank has joined yet; call again")
        return place

    async def join_async(self) -> tuple[int, int]:
        """Like join, as a coroutine. It waits in the loop's default executor."""
        place: tuple[int, int] = await wait_in_thread(partial(_core.join, self._handle))
        return place

    def connect_rank(self, rank: int, *, timeout: float | None = None) -> Peer:
        """After join, connects to the process with this `rank` and returns its peer id. It raises as connect does."""
        return Peer(self._new_transfer(timeout).connect_rank(rank)._wait_or_cancel(timeout, awaited=f"rank {rank}")[0])

    async def connect_rank_async(self, rank: int) -> Peer:
        """Like connect_rank, as a coroutine. It asks the launcher in the loop's default executor."""
        transfer = await asyncio.to_thread(Transfer(self).connect_rank, rank)
        return Peer((await transfer)[0])

    def disconnect(self, peer: Peer) -> None:
        """Closes the connection without waiting. Completed sends are still delivered; all else with `peer` fails."""
        _core.disconnect(self._handle, as_peer(peer))

    def transport(self, peer: Peer) -> str | None:
        """Returns the name of the transport (btl) that carries messages to `peer`, or None once the peer is lost."""
        return _core.transport(self._handle, as_peer(peer))

    # ---- Messages ----

    def send(self, peer: Peer, data: Buffer, tag: int = 0, *, timeout: float | None = None) -> None:
        """Sends the bytes of `data` to `peer`, for a receive with the same `tag`.

        Returns when `data` may be reused, which can be as late as the matching receive. Messages from one thread to one
        peer with one tag arrive in order. Raises PeerLostError or TimedOutError.

        In the library this is a non-blocking send and a wait. So a local peer reads a large buffer of ordinary memory
        with process_vm_readv, where a blocking mcax_send in C can share the copying with the receiver.
        """
        check_timeout(timeout)
        peer, tag = as_peer(peer), as_unsigned(tag, "tag")
        # No Transfer is made unless it is needed: a small send completes in less time than that takes.
        done = _core.completion(self._handle)
        try:
            ref = buffer_ref(self, data, "data", writable=False, done=done if self._follows_streams else None)
            _core.send(done, ref, peer, tag, False)
            if not _core.wait(done, 0):
                Transfer(self, done)._wait_or_cancel(timeout)
        except BaseException as error:
            Transfer(self, done)._cancel_if_interrupted(error)
            raise

    async def send_async(self, peer: Peer, data: Buffer, tag: int = 0) -> None:
        """Like send, as a coroutine. If its task is cancelled, the message is received whole or not at all."""
        await Transfer(self).send(peer, data, tag)

    def recv_into(self, out: Buffer, tag: int = 0, source: Peer = ANY_PEER, *, timeout: float | None = None) -> Message:
        """Receives the next message with `tag` from `source` into `out`. Returns its Message, whose `data` is None.

        `timeout` limits only the wait for a matching message: once one is matched, the call waits for all its bytes.
        Raises TimedOutError, PeerLostError, or TruncatedError if the message is longer than `out`, which then holds its
        start.
        """
        check_timeout(timeout)
        tag, source = _wanted(tag, source)
        if self._inbox.set_aside and self._inbox.peek(tag, source):
            return self._inbox.receive_into(self, out, tag, source, timeout)
        done, envelope = _core.completion(self._handle), bytearray(ENVELOPE.size)
        try:
            ref = buffer_ref(self, out, "out", writable=True, done=done if self._follows_streams else None)
            _core.recv(done, ref, source, tag, envelope)
            if _core.wait(done, SLICE_MS if timeout is None else 0):
                return read_envelope(envelope)
            transfer, time_left = Transfer(self, done), countdown(timeout)
            with self._inbox.until_set_aside(transfer, tag, source):
                transfer._wait_or_cancel(timeout, grace=None)
                return read_envelope(envelope)
        except BaseException as error:
            transfer = Transfer(self, done)
            transfer._outputs.append((read_envelope, envelope))
            transfer._cancel_if_interrupted(error)
            raise
        return self._inbox.receive_into(self, out, tag, source, timeout, time_left)

    async def recv_into_async(self, out: Buffer, tag: int = 0, source: Peer = ANY_PEER) -> Message:
        """Like recv_into, as a coroutine.

        If its task is cancelled after a message has matched, the task ends once that has arrived, and a copy of it goes
        to the next matching receive. If it was too long for `out`, that receive raises TruncatedError.
        """
        return await self._inbox.receive_into_async(self, out, *_wanted(tag, source))

    def recv(
        self, tag: int = 0, source: Peer = ANY_PEER, *, timeout: float | None = None, data_timeout: float | None = None
    ) -> Message:
        """Receives the next message with `tag` from `source`, of any size. Returns a Message with its bytes in `data`.

        `timeout` limits the wait for a matching message, and `data_timeout` the wait for its bytes, which a stopped
        sender can hold up. Raises TimedOutError or PeerLostError. If the call ends at `data_timeout` or by Ctrl-C, a
        later receive returns its message, and meanwhile other peers' messages are received.
        """
        return plain_message(self._inbox.receive(self, *_wanted(tag, source), timeout, data_timeout))

    async def recv_async(self, tag: int = 0, source: Peer = ANY_PEER) -> Message:
        """Like recv, as a coroutine. If its task is cancelled, the message goes to a later receive."""
        return plain_message(await self._inbox.receive_async(self, *_wanted(tag, source)))

    def probe(
        self, tag: int = 0, source: Peer = ANY_PEER, *, mask: int = EXACT_TAG, timeout: float | None = 0
    ) -> Message | None:
        """Returns the next message with `tag` from `source`, without its data, and leaves it queued.

        Only the bits of the tags that are set in `mask` must be equal, so a mask of 0 matches every tag. Returns None
        if none arrives within `timeout`, which is 0 by default. Raises PeerLostError if `source` is lost and has no
        such message queued.
        """
        found: Any = wait_for(partial(self._inbox.probe, self, *_wanted(tag, source), as_mask(mask)), timeout, self)
        return found or None

    async def probe_async(self, tag: int = 0, source: Peer = ANY_PEER, *, mask: int = EXACT_TAG) -> Message:
        """Like probe with no timeout, as a coroutine."""
        return await self._inbox.probe_async(self, *_wanted(tag, source), as_mask(mask))

    def discard(self, tag: int, source: Peer = ANY_PEER, *, mask: int = EXACT_TAG) -> int:
        """Drops every queued message that probe would match, and returns their number. Their sends succeed."""
        return self._inbox.discard(self, *_wanted(tag, source), as_mask(mask))

    # ---- Objects ----

    def send_object(self, peer: Peer, value: object, tag: int = 0, *, timeout: float | None = None) -> None:
        """Sends anything that can be pickled to `peer`, for a recv_object with the same `tag`.

        Large arrays and tensors in `value`, and all GPU tensors, are not pickled: the receiver reads them in place, and
        this call returns once it has. At the timeout the object is withdrawn, unless it has just been received.
        """
        _objects.send(self, as_peer(peer), value, as_unsigned(tag, "tag"), timeout)

    async def send_object_async(self, peer: Peer, value: object, tag: int = 0) -> None:
        """Like send_object, as a coroutine. If its task is cancelled, the object is received whole or not at all."""
        await _objects.send_async(self, as_peer(peer), value, as_unsigned(tag, "tag"))

    def recv_object(
        self, tag: int = 0, source: Peer = ANY_PEER, *, timeout: float | None = None, data_timeout: float | None = None
    ) -> ReceivedObject:
        """Receives the next object with `tag` from `source`, and returns (source, value). The timeouts are as for recv.

        It unpickles the message, so the sender can run any code in this process. Use it only with trusted peers.
        """
        return _objects.receive(self, *_wanted(tag, source), timeout, data_timeout)

    async def recv_object_async(self, tag: int = 0, source: Peer = ANY_PEER) -> ReceivedObject:
        """Like recv_object, as a coroutine. If its task is cancelled, the object goes to a later recv_object."""
        return await _objects.receive_async(self, *_wanted(tag, source))

    # ---- Callbacks ----

    def on_message(self, tag: int, callback: Callable[[Message], object] | None) -> None:
        """Makes progress call `callback(message)` for each message with `tag`, in place of recv. None undoes that.

        A message larger than the parameter max_callback_size is reported with `data` None, and stays queued for recv.
        """
        tag = as_unsigned(tag, "tag")
        if callback is not None:
            # The entry is kept after a later None, for messages that the library has handed over already.
            self._callbacks.on_message[tag] = callback
            self._callbacks.tags.add(tag)
        else:
            self._callbacks.tags.discard(tag)
        _core.on_message(self._handle, tag, callback is not None)
        if self._inbox.set_aside:
            self._dispatcher.recheck()

    def on_peer_lost(self, callback: Callable[[Peer], object] | None) -> None:
        """Makes progress call `callback(peer)` once for each peer that closes, disconnects or dies. None stops that."""
        self._callbacks.on_peer_lost = callback
        _core.on_peer_lost(self._handle, callback is not None)

    def progress(self, timeout: float | None = 0, *, limit: int | None = None) -> bool:
        """Runs the callbacks that are due, `limit` at most, and returns whether any ran. It waits `timeout` for one.

        Callbacks run only here and in progress_async, one at a time, and may make blocking calls. If one raises, the
        exception propagates from this call, and the remaining callbacks run in the next.

        A callback that is an `async def` becomes a task of the running event loop. If there is none, it runs to its end
        in a loop of its own. While the running loop has 1024 such tasks unfinished, no callback of any kind starts.
        """
        return bool(wait_for(partial(self._callbacks.run, self, _limit(limit)), timeout))

    async def progress_async(self, *, limit: int | None = 64) -> None:
        """Like progress with no timeout, as a coroutine. It always lets the loop's other tasks run first."""
        await self._callbacks.run_async(self, _limit(limit))

    # ---- Memory ----

    def alloc(self, size: int) -> _core.Memory:
        """Returns `size` zeroed bytes of host memory, to wrap with numpy.frombuffer or torch.frombuffer.

        Peers on this machine map it directly, so it is the fastest memory to register or send. Raises NoResourceError
        if there is not enough.
        """
        return _core.alloc(self._handle, as_unsigned(size, "size"))

    def evict_gpu_imports(self, *, timeout: float | None = None) -> None:
        """Makes peers close the GPU allocations of this process that they keep open after a message, and waits for it.

        Call it before torch.cuda.empty_cache(), which cannot release memory that a peer has open. What a peer has
        attached, or is still copying, stays open. Raises TimedOutError.
        """
        try:
            self._start_eviction(timeout)._wait_or_cancel(timeout)
        except TimedOutError as error:
            raise error._reworded(f"a peer has not closed its imports within {timeout} s; it may be stopped") from None

    async def evict_gpu_imports_async(self) -> None:
        """Like evict_gpu_imports, as a coroutine."""
        await self._start_eviction(None)

    def _start_eviction(self, timeout: float | None) -> Transfer:
        transfer = self._new_transfer(timeout)
        _core.evict_gpu_imports(transfer._completion)
        return transfer

    def register(
        self,
        buffer: Buffers,
        *,
        writable: bool = False,
        readable: bool = True,
        name: Text | None = None,
        follow_streams: bool | None = None,
    ) -> Region:
        """Lets any peer that has the returned region's key read `buffer`, and with `writable` also write it.

        `buffer` is a contiguous buffer, or a list, tuple or dict of them, which the one key then covers in order. It
        may also be a Region, whose buffers get another key without being inspected again. A region that is neither
        readable nor writable serves only as a local side. A `name` is passed to Region.add_name.

        Peers access the buffers with no call by this process, until the region is closed. For GPU buffers, the call
        first waits for the work on their current streams. Raises InvalidError if `writable` is set for a read-only
        buffer, or NoResourceError past the parameter max_regions.
        """
        ranges = self._ranges_of(buffer, writable)
        if ranges.streams:
            self._after_streams(ranges, follow_streams).wait()
        return Region(self, ranges, READ * bool(readable) | WRITE * bool(writable))._named(name)

    async def register_async(
        self,
        buffer: Buffers,
        *,
        writable: bool = False,
        readable: bool = True,
        name: Text | None = None,
        follow_streams: bool | None = None,
    ) -> Region:
        """Like register, as a coroutine. Only GPU buffers make either wait."""
        ranges = self._ranges_of(buffer, writable)
        await self._after_streams(ranges, follow_streams)
        return Region(self, ranges, READ * bool(readable) | WRITE * bool(writable))._named(name)

    def publish(
        self, state_dict: Mapping[str, Buffer], *, name: Text | None = None, follow_streams: bool | None = None
    ) -> Region:
        """Registers named tensors of any layout for reading, with their shapes and types, for Remote.get_state_dict.

        Nothing is copied, so leave the tensors unchanged until the region is closed. It waits, and takes `name`, as
        register does.
        """
        ranges = _state_dict.ranges_to_publish(self, state_dict)
        self._after_streams(ranges, follow_streams).wait()
        return Region(self, ranges, READ)._named(name)

    async def publish_async(
        self, state_dict: Mapping[str, Buffer], *, name: Text | None = None, follow_streams: bool | None = None
    ) -> Region:
        """Like publish, as a coroutine. Only GPU tensors make either wait."""
        ranges = _state_dict.ranges_to_publish(self, state_dict)
        await self._after_streams(ranges, follow_streams)
        return Region(self, ranges, READ)._named(name)

    def _ranges_of(self, buffer: Buffers, writable: bool) -> Ranges:
        if isinstance(buffer, Region):
            return buffer._ranges("buffer", writable)
        return Ranges.of(self, buffer, "buffer", writable)

    def _after_streams(self, ranges: Ranges, follow_streams: bool | None) -> Transfer:
        transfer = Transfer(self, follow_streams=follow_streams)
        if transfer._follows_streams:
            ranges.follow_streams(transfer._completion)
        return transfer

    def attach(self, key: Text, *, timeout: float | None = None) -> Remote:
        """Returns a Remote for the region that has this `key`, connecting to its owner if needed.

        `key` may also be "HOST:PORT/NAME"; see connect and Region.add_name.

        Raises InvalidError for a malformed key, UnreachableError or PeerLostError if the owner cannot be reached,
        RevokedError if it has closed the region or has none of that name, DeniedError if the secrets differ, or
        TimedOutError.
        """
        return cast(Remote, self._new_transfer(timeout).attach(key)._wait_or_cancel(timeout, awaited=_peer_at(key))[0])

    async def attach_async(self, key: Text) -> Remote:
        """Like attach, as a coroutine."""
        return cast(Remote, (await Transfer(self).attach(key))[0])

    def attach_later(self, key: Text) -> Remote:
        """Checks the key and returns a Remote at once. Its operations wait for the attach, and fail if that does.

        It takes no name, since that does not tell the region's size.
        """
        return Remote(self, _core.attach_later(self._handle, as_str(key, "key")), is_attached=False)
