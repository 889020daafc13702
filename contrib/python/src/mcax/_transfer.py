"""The Transfer class: non-blocking operations, which are started now and waited for later.

Its private ways to wait:

    Method            Waits                        The operations' error    If the wait ends early
    _poll             some milliseconds            is stored                they go on
    _attempt          some milliseconds            is raised                they go on
    _wait_or_cancel   for a blocking method        is raised                they are cancelled
    _wait_or_abort    for one step of a method     is raised                puts and gets are aborted, others cancelled
    _finish_async     in a task                    is stored                they go on
    _take_back_async  in a task, after aborting    is stored                it does not end early
"""

import asyncio
import struct
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast, get_args

from . import _batches, _core, _reprs, _torch
from ._arguments import as_int, as_peer, as_str, as_unsigned, as_word
from ._batches import Batch, Layout
from ._buffers import BufferRef, buffer_ref, is_collection, stream_handle, view_of
from ._errors import BusyError, CancelledError, Error, InvalidError
from ._event_loop import despite_cancellation, may_await_at_exit, poll_until
from ._ranges import Ranges
from ._region import Region
from ._remote import Remote
from ._types import ANY_PEER, AtomicOp, Buffer, Buffers, HeadSlice, Integers, Message, Peer, Stream, Stride, Text
from ._waiting import CANCEL_GRACE_SECONDS, is_interrupt_or_exit, wait_for

if TYPE_CHECKING:
    from ._context import Context

_Method = TypeVar("_Method", bound=Callable[..., "Transfer"])
# The layout of mcax_message_t: source, size and tag.
ENVELOPE = struct.Struct("QNQ")
_ATOMIC_OPS = get_args(AtomicOp)
_COMPARE_SWAP = -1


def _read_word(word: bytearray) -> int:
    return int.from_bytes(word, "little")


def read_envelope(envelope: bytearray) -> Message:
    return tuple.__new__(Message, (*ENVELOPE.unpack(envelope), None))  # twice as fast as its constructor


def _is_many(buffers: Buffers) -> bool:
    return isinstance(buffers, Region) or is_collection(buffers)


def _op_number(op: AtomicOp) -> int:
    if op not in _ATOMIC_OPS:
        raise InvalidError(f"`op` must be one of {', '.join(_ATOMIC_OPS)}, not {op!r}")
    return _ATOMIC_OPS.index(op)


def _records_error(method: _Method) -> _Method:
    """Decorates a method that starts an operation, so that its exception is also raised by the next wait.

    In C, a call that fails also fails its completion. This does the same for errors that are raised in Python, which
    the library never sees.
    """

    @wraps(method)
    def start(transfer: "Transfer", *arguments: Any, **named: Any) -> "Transfer":
        try:
            return method(transfer, *arguments, **named)
        except BusyError:
            raise
        except BaseException as error:
            transfer._error = transfer._error or error
            raise

    return cast(_Method, start)


class Transfer:
    """A group of non-blocking operations that are waited for together. It comes from Context.transfer.

    The methods that start an operation mirror those of Context and Remote, and return the transfer, so that calls
    chain. If one of those raises, the next wait raises the same error. The operations run with no further call, and
    their buffers are kept alive until all have finished, even if the transfer is dropped.

    One thread or task at a time may use a transfer; another gets BusyError, which does not fail the transfer. Leaving a
    `with` or `async with` block waits. If the block raised, `with` first cancels the operations, and `async with`
    also aborts the puts, gets and atomics.
    """

    __slots__ = ("_context", "_completion", "_follows_streams", "_outputs", "_error", "_is_watched", "_uses_buffers")

    def __init__(self, context: "Context", completion: object = None, *, follow_streams: bool | None = None) -> None:
        self._context = context
        self._completion = completion or _core.completion(context._handle)
        self._follows_streams = context._follows_streams if follow_streams is None else follow_streams
        self._outputs: list[tuple[Callable[[Any], object], object]] = []
        self._error: BaseException | None = None  # the first error, which the next wait raises
        self._is_watched = False  # a task awaits it, or it is in a TransferQueue
        self._uses_buffers = completion is not None  # an operation may use memory that its caller can change

    __repr__ = _reprs.of_transfer

    # ---- Waiting and cancelling ----

    def done(self) -> bool:
        """Returns whether every operation has finished, without blocking. Call wait to learn whether they succeeded."""
        return self._poll(0)

    def wait(self, timeout: float | None = None) -> list[Any]:
        """Waits for every operation, and then raises the first error among them or returns a list of results.

        The list has an entry for each connect, connect_rank, recv_into, attach, atomic and compare_swap, in the order
        in which they were started. After TimedOutError the operations are still running: wait again, or cancel. After
        any other outcome the transfer can be reused.
        """
        if not wait_for(self._attempt, timeout):
            raise _core.last_timeout()._reworded("the transfer has not finished yet; wait again, or cancel it", self)
        return self._results()

    def __await__(self) -> Generator[Any, None, list[Any]]:
        """Like wait, without blocking the event loop.

        Cancelling the task aborts the puts, gets and atomics, and cancels the other operations as `cancel` does. The
        task then ends only when the transfer's buffers are free. Await the transfer again to learn how it ended.
        """
        if not self._is_watched and self._attempt(0):
            return self._results()
        try:
            yield from self._finish_async().__await__()
        except BusyError:  # the operations are another task's to wait for
            raise
        except (asyncio.CancelledError, Exception) as error:
            vars(error)["transfer"] = self
            yield from self._take_back_async().__await__()
            raise
        self._attempt(0)
        return self._results()

    def cancel(self) -> None:
        """Cancels the operations whose bytes have not begun to move. The others run to their end.

        Wait afterwards: that raises CancelledError if any operation was cancelled.
        """
        _core.cancel(self._completion)

    def abort(self) -> None:
        """Like cancel, and what is moving stops at its next chunk. Any of its bytes may have moved.

        Wait afterwards. For a get, that needs no answer from the peer. An aborted put or atomic may still reach the
        region, until its owner closes that. A message that is aborted halfway is lost.
        """
        _core.abort(self._completion)

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._wait_or_cancel(None)
            return
        (_core.abort_one_sided if issubclass(kind, asyncio.CancelledError) else _core.cancel)(self._completion)
        with suppress(Exception):
            self.wait(0 if is_interrupt_or_exit(kind) else None)

    async def __aenter__(self) -> "Transfer":
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self
        elif may_await_at_exit(kind):
            try:
                await self._take_back_async()
            finally:
                self._forget_failure()
        else:
            _core.abort_one_sided(self._completion)

    def _forget_failure(self) -> None:
        """Keeps operations that were taken back from failing the transfer's next use, unless a task awaits them."""
        with suppress(Error):  # the context is closed
            if not self._is_watched and (not self.done() or self._error):
                self._completion = _core.completion(self._context._handle)
                self._error, self._outputs, self._uses_buffers = None, [], False

    def _begin_watch(self) -> None:
        if self._is_watched:
            raise BusyError("another task is awaiting this transfer, or it is in a queue; share that instead")
        self._is_watched = True

    async def _finish_async(self) -> None:
        """Waits for every operation, and stores their error. Cancelling its task does not affect them."""
        self._begin_watch()
        try:
            while not self._poll(0):
                await self._context._dispatcher.sleep_until_finished(self._completion)
        finally:
            self._is_watched = False

    async def _take_back_async(self) -> None:
        """Aborts the puts, gets and atomics, cancels the rest, and waits until none uses its caller's memory.

        Cancelling the task does not shorten that wait.
        """

        async def finish() -> None:
            try:
                if not self._is_watched:
                    await self._finish_async()
                elif not self.done():  # a task that asyncio.gather made can outlive an `async with` block
                    await self._context._dispatcher.sleep_until(self.done)
            except Exception:  # the loop cannot watch the context's descriptor
                await poll_until(self.done)

        _core.abort_one_sided(self._completion)
        if self._uses_buffers:
            await despite_cancellation(finish)

    def _poll(self, timeout_ms: int) -> bool:
        """Returns whether all operations finish within `timeout_ms`. Their error is stored, not raised."""
        try:
            return _core.wait(self._completion, timeout_ms)
        except BusyError:
            raise
        except Error as error:
            self._error = self._error or error
            return True

    def _attempt(self, timeout_ms: int) -> bool:
        """Like _poll, but once all have finished it raises the stored error, and resets the transfer."""
        has_finished = self._poll(timeout_ms)
        if has_finished and self._error:
            try:
                raise self._error  # a local variable for it would make a cycle with its traceback
            finally:
                self._error, self._outputs = None, []
        return has_finished

    def _results(self) -> list[Any]:
        outputs, self._outputs, self._uses_buffers = self._outputs, [], False
        return [read(output) for read, output in outputs] if outputs else []

    def _wait_or_cancel(
        self, timeout: float | None, *, grace: float | None = CANCEL_GRACE_SECONDS, awaited: str | None = None
    ) -> list[Any]:
        """The wait of a blocking method, whose caller has no transfer to wait for again.

        At the timeout it cancels the operations, and waits up to `grace` more seconds for them to end. `awaited` names
        the peer that a connect or an attach waits for.
        """
        try:
            if wait_for(self._attempt, timeout):
                return self._results()
            timed_out = _core.last_timeout()
            self.cancel()
            with suppress(CancelledError):
                if wait_for(self._attempt, grace):
                    return self._results()
                raise timed_out._reworded(
                    f"not finished after {timeout} s; the buffer is in use until this error's `transfer` has finished",
                    self,
                )
        except BaseException as error:
            self._cancel_if_interrupted(error)
            raise
        if awaited:
            raise timed_out._reworded(
                f"{awaited} did not answer within {timeout} s, so the operation was cancelled; it may be stopped, its "
                "machine may be down, or a firewall may drop its port (with no timeout, the error at connect_timeout "
                "says more)"
            )
        raise timed_out._reworded(f"no bytes had moved after {timeout} s, so the operation was cancelled")

    def _wait_or_abort(self, timeout: float | None) -> None:
        """The wait for one of several steps of a blocking method, which cannot go on after a timeout."""
        try:
            if wait_for(self._attempt, timeout):
                return
        except BaseException as error:
            self._cancel_if_interrupted(error)
            raise
        timed_out = _core.last_timeout()
        _core.abort_one_sided(self._completion)
        has_finished = wait_for(self._poll, CANCEL_GRACE_SECONDS)
        if has_finished and not isinstance(self._error, CancelledError):
            self._attempt(0)
            return
        if has_finished:
            raise timed_out._reworded(
                "not finished in time, so the operation was aborted; any of its bytes may have moved"
            )
        self._error = self._error or CancelledError("the operation was aborted at its timeout")
        raise timed_out._reworded(
            "not finished in time; the buffers are in use until this error's `transfer` has finished", self
        )

    def _cancel_if_interrupted(self, error: BaseException) -> None:
        """For an exception that is not mcax's, such as KeyboardInterrupt: cancels, and sets `error.transfer`.

        Whoever catches the exception can wait for that transfer, to learn how the operation ended.
        """
        if not isinstance(error, Error):
            self.cancel()
            vars(error)["transfer"] = self

    # ---- The local side of an operation ----

    def _ref(self, buffer: Buffer, argument: str, writable: bool) -> BufferRef:
        self._uses_buffers |= type(buffer) is not bytes
        done = self._completion if self._follows_streams else None
        return buffer_ref(self._context, buffer, argument, writable, done)

    def _ranges(self, buffers: Buffers, argument: str, writable: bool) -> tuple[Ranges, object]:
        """Returns the buffers' ranges, and the capsule of their region if they are one."""
        if isinstance(buffers, Region):
            return buffers._ranges(argument, writable), buffers._handle
        return Ranges.of(self._context, buffers, argument, writable), None

    def _start_batches(
        self, remote: Remote, batches: Sequence[Batch], ranges: Ranges, region: object = None, *, is_put: bool
    ) -> "Transfer":
        """Without a `region`, the ranges get a temporary one, which the completion keeps until it has finished."""
        self._uses_buffers = True
        if self._follows_streams:
            ranges.follow_streams(self._completion)
        region = region or ranges.register(self._context, access=0, is_temporary=True)
        _core.move_batches(self._completion, remote._attached(), region, tuple(batches), is_put)
        return self

    def _start_block(self, remote: Remote, buffers: Buffers, argument: str, offset: int, is_put: bool) -> "Transfer":
        offset = as_unsigned(offset, "offset")
        if _is_many(buffers):
            ranges, region = self._ranges(buffers, argument, writable=not is_put)
            batch = _batches.of_block(ranges.size, remote._layout, offset, argument)
            return self._start_batches(remote, [batch], ranges, region, is_put=is_put)
        _core.put_or_get(
            self._completion, remote._attached(), self._ref(buffers, argument, writable=not is_put), offset, is_put
        )
        return self

    def _start_plan(
        self, remote: Remote, pool: Buffers, plan: Callable[..., Batch], *arguments: object, is_put: bool
    ) -> "Transfer":
        """Starts the batch `plan(local layout, remote layout, *arguments)`."""
        if _is_many(pool):
            ranges, region = self._ranges(pool, "pool", writable=not is_put)
            return self._start_batches(
                remote, [plan(ranges.layout, remote._layout, *arguments)], ranges, region, is_put=is_put
            )
        ref = self._ref(pool, "pool", writable=not is_put)
        spans, strides = plan(Layout(ref[2], 1, ref[2]), remote._layout, *arguments)
        if strides:
            ranges = Ranges()
            ranges.add(*ref)
            return self._start_batches(remote, [(spans, strides)], ranges, is_put=is_put)
        _core.move_spans(self._completion, remote._attached(), ref, spans, is_put)
        return self

    # ---- Ordering ----

    @_records_error
    def after(self, stream: Stream, *, of: Buffer = None) -> "Transfer":
        """Makes later operations of this transfer begin only after the work that is now queued on a CUDA stream.

        `stream` is a CUstream as an integer, or a stream object such as PyTorch's or CuPy's. The call does not block.
        A default stream has the same handle on every GPU. It means the calling thread's GPU, unless the stream is
        PyTorch's or `of` is a buffer on the GPU that is meant.
        """
        memory = _torch.tensor_on_gpu_of(stream) if of is None else of
        address = 0 if memory is None else view_of(self._context, memory, "of").address
        _core.after_stream(self._completion, stream_handle(stream), address)
        return self

    @_records_error
    def notify(self, peer: Peer, data: Buffer = b"", tag: int = 0) -> "Transfer":
        """Sends a copy of `data` to `peer` with `tag`, once all earlier operations of this transfer have succeeded.

        If any of them fails, the message is never sent. Raises CancelledError if one is already known to have failed.
        The peer receives it like any other message. If `data` is on a GPU, this call blocks until its stream has
        finished the work that is queued now.
        """
        if self._error:
            raise CancelledError("an earlier operation of this transfer has failed, so the notification is not sent")
        if not (ref := _core.plain_buffer_ref(data, False)):
            with Transfer(self._context, follow_streams=self._follows_streams) as stream_wait:
                ref = stream_wait._ref(data, "data", writable=False)
        _core.send(self._completion, ref, as_peer(peer), as_unsigned(tag, "tag"), True)
        return self

    # ---- Peers and messages ----

    @_records_error
    def connect(self, address: Text) -> "Transfer":
        """Starts Context.connect. Its result from wait is the peer id."""
        peer = bytearray(8)
        _core.connect(self._completion, as_str(address, "address"), peer)
        self._outputs.append((_read_word, peer))
        return self

    @_records_error
    def connect_rank(self, rank: int) -> "Transfer":
        """Starts Context.connect_rank. Its result from wait is the peer id."""
        peer = bytearray(8)
        _core.connect_rank(self._completion, as_unsigned(rank, "rank"), peer)
        self._outputs.append((_read_word, peer))
        return self

    @_records_error
    def send(self, peer: Peer, data: Buffer, tag: int = 0) -> "Transfer":
        """Starts Context.send. Leave `data` unchanged until the transfer has finished."""
        peer, tag = as_peer(peer), as_unsigned(tag, "tag")
        _core.send(self._completion, self._ref(data, "data", writable=False), peer, tag, False)
        return self

    @_records_error
    def recv_into(self, out: Buffer, tag: int = 0, source: Peer = ANY_PEER) -> "Transfer":
        """Starts Context.recv_into. Its result from wait is the Message."""
        tag, source, envelope = as_unsigned(tag, "tag"), as_peer(source, "source"), bytearray(ENVELOPE.size)
        _core.recv(self._completion, self._ref(out, "out", writable=True), source, tag, envelope)
        self._outputs.append((read_envelope, envelope))
        return self

    # ---- One-sided operations ----

    @_records_error
    def attach(self, key: Text) -> "Transfer":
        """Starts Context.attach. Its result from wait is the Remote."""
        self._outputs.append((partial(Remote, self._context), _core.attach(self._completion, as_str(key, "key"))))
        return self

    @_records_error
    def get(self, remote: Remote, out: Buffers, offset: int = 0) -> "Transfer":
        """Starts Remote.get on `remote`."""
        return self._start_block(remote, out, "out", offset, is_put=False)

    @_records_error
    def put(self, remote: Remote, data: Buffers, offset: int = 0) -> "Transfer":
        """Starts Remote.put on `remote`."""
        return self._start_block(remote, data, "data", offset, is_put=True)

    @_records_error
    def get_pages(
        self,
        remote: Remote,
        pool: Buffers,
        local_ids: Integers,
        remote_ids: Integers,
        page_bytes: int,
        *,
        heads: HeadSlice | None = None,
        local_layers: range | None = None,
        remote_layers: range | None = None,
    ) -> "Transfer":
        """Starts Remote.get_pages on `remote`. The id arrays may be reused as soon as this returns."""
        return self._start_plan(
            remote,
            pool,
            _batches.of_pages,
            local_ids,
            remote_ids,
            page_bytes,
            heads,
            local_layers,
            remote_layers,
            is_put=False,
        )

    @_records_error
    def put_pages(
        self,
        remote: Remote,
        pool: Buffers,
        local_ids: Integers,
        remote_ids: Integers,
        page_bytes: int,
        *,
        heads: HeadSlice | None = None,
        local_layers: range | None = None,
        remote_layers: range | None = None,
    ) -> "Transfer":
        """Starts Remote.put_pages on `remote`. The id arrays may be reused as soon as this returns."""
        return self._start_plan(
            remote,
            pool,
            _batches.of_pages,
            local_ids,
            remote_ids,
            page_bytes,
            heads,
            local_layers,
            remote_layers,
            is_put=True,
        )

    @_records_error
    def get_spans(
        self,
        remote: Remote,
        pool: Buffers,
        local_offsets: Integers,
        remote_offsets: Integers,
        sizes: Integers | int,
        *,
        strides: Sequence[Stride] = (),
    ) -> "Transfer":
        """Starts Remote.get_spans on `remote`. The offsets and sizes may be reused as soon as this returns."""
        return self._start_plan(
            remote, pool, _batches.of_spans, local_offsets, remote_offsets, sizes, strides, is_put=False
        )

    @_records_error
    def put_spans(
        self,
        remote: Remote,
        pool: Buffers,
        local_offsets: Integers,
        remote_offsets: Integers,
        sizes: Integers | int,
        *,
        strides: Sequence[Stride] = (),
    ) -> "Transfer":
        """Starts Remote.put_spans on `remote`. The offsets and sizes may be reused as soon as this returns."""
        return self._start_plan(
            remote, pool, _batches.of_spans, local_offsets, remote_offsets, sizes, strides, is_put=True
        )

    @_records_error
    def put_signal(
        self, remote: Remote, data: Buffer, offset: int, signal_offset: int, op: AtomicOp = "add", value: int = 1
    ) -> "Transfer":
        """Starts Remote.put_signal on `remote`."""
        offset, signal_offset = as_unsigned(offset, "offset"), as_unsigned(signal_offset, "signal_offset")
        number, value, ref = _op_number(op), as_word(value, "value"), self._ref(data, "data", writable=False)
        _core.put_signal(self._completion, remote._attached(), ref, offset, signal_offset, number, value)
        return self

    @_records_error
    def atomic(self, remote: Remote, offset: int, op: AtomicOp, value: int, *, width: int = 8) -> "Transfer":
        """Starts Remote.atomic on `remote`. Its result from wait is the word's old value."""
        return self._start_atomic(remote, offset, width, _op_number(op), 0, value)

    @_records_error
    def compare_swap(self, remote: Remote, offset: int, expected: int, value: int, *, width: int = 8) -> "Transfer":
        """Starts Remote.compare_swap on `remote`. Its result from wait is the word's old value."""
        return self._start_atomic(remote, offset, width, _COMPARE_SWAP, expected, value)

    def _start_atomic(self, remote: Remote, offset: int, width: int, op: int, expected: int, value: int) -> "Transfer":
        offset, width = as_unsigned(offset, "offset"), as_int(width, "width")
        if width not in (4, 8):
            raise InvalidError(f"`width` must be 4 or 8 bytes, not {width}")
        old, expected, value = bytearray(8), as_word(expected, "expected", width), as_word(value, "value", width)
        _core.atomic(self._completion, remote._attached(), offset, width, op, expected, value, old)
        self._outputs.append((_read_word, old))
        return self
