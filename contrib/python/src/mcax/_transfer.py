"""The Transfer class: non-blocking operations, which are started now and waited for later."""

import asyncio
import operator
import struct
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast, get_args

from . import _core
from ._buffers import buffer_ref, integer_view, stream_handle
from ._errors import BusyError, CancelledError, Error, InvalidError, TimedOutError
from ._remote import Remote
from ._types import ANY_PEER, AtomicOp, Buffer, Integers, Message, Peer, Stream
from ._waiting import is_interrupt_or_exit, wait_for

if TYPE_CHECKING:
    from ._context import Context

_Method = TypeVar("_Method", bound=Callable[..., "Transfer"])
# The layout of mcax_message_t: source, size and tag.
ENVELOPE = struct.Struct("QNQ")
_ATOMIC_OPS = get_args(AtomicOp)
_COMPARE_SWAP = -1
# How long a timed-out call waits for its cancellation, which the peer may have to confirm.
_CANCEL_GRACE_SECONDS = 0.1


def _read_word(word: bytearray) -> int:
    return int.from_bytes(word, "little")


def read_envelope(envelope: bytearray) -> Message:
    return tuple.__new__(Message, (*ENVELOPE.unpack(envelope), None))  # twice as fast as its constructor


def _as_word(value: int, width: int) -> int:
    if width not in (4, 8):
        raise InvalidError(f"`width` must be 4 or 8 bytes, not {width}")
    value, bits = operator.index(value), 8 * width
    if not -(1 << bits - 1) <= value < 1 << bits:
        raise InvalidError(f"{value} does not fit a word of {width} bytes")
    return value % (1 << bits)


def _require_str(value: object, argument: str) -> None:
    if not isinstance(value, str):
        remedy = "; decode it first" if isinstance(value, bytes | bytearray) else ""
        raise TypeError(f"`{argument}` must be str, not {type(value).__name__}{remedy}")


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
    `with` block waits, after cancelling if the block raised.
    """

    __slots__ = ("_context", "_completion", "_outputs", "_error", "_is_awaited")

    def __init__(self, context: "Context", completion: object = None) -> None:
        self._context = context
        self._completion = completion or _core.completion(context._handle)
        self._outputs: list[tuple[Callable[[Any], object], object]] = []
        self._error: BaseException | None = None  # the first error, which the next wait raises
        self._is_awaited = False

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
            raise self._timed_out("the transfer has not finished yet; wait again, or cancel it")
        return self._results()

    def __await__(self) -> Generator[Any, None, list[Any]]:
        """Like wait. Cancelling the task cancels the transfer."""
        if self._is_awaited:
            raise BusyError("another task is awaiting this transfer; share that task instead")
        try:
            self._is_awaited = True
            if not self._attempt(0):
                yield from self._context._wait_async(self._attempt).__await__()
        except asyncio.CancelledError:
            self.cancel()
            raise
        finally:
            self._is_awaited = False
        return self._results()

    def cancel(self) -> None:
        """Cancels the operations whose bytes have not begun to move. The others run to their end.

        Wait afterwards: that raises CancelledError if any operation was cancelled.
        """
        _core.cancel(self._completion)

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._wait_or_cancel(None)
            return
        self.cancel()
        with suppress(Exception):
            self.wait(0 if is_interrupt_or_exit(kind) else None)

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
            first, self._error, self._outputs = self._error, None, []
            raise first
        return has_finished

    def _results(self) -> list[Any]:
        outputs, self._outputs = self._outputs, []
        return [read(output) for read, output in outputs] if outputs else []

    def _timed_out(self, text: str) -> TimedOutError:
        error = TimedOutError(text)
        error.transfer = self
        return error

    def _wait_or_cancel(self, timeout: float | None, grace: float | None = _CANCEL_GRACE_SECONDS) -> list[Any]:
        """The wait of a blocking method, whose caller has no transfer to wait for again.

        At the timeout it cancels the operations, and waits up to `grace` more seconds for them to end.
        """
        try:
            if wait_for(self._attempt, timeout):
                return self._results()
            self.cancel()
            with suppress(CancelledError):
                if wait_for(self._attempt, grace):
                    return self._results()
                raise self._timed_out(
                    f"not finished after {timeout} s; the buffer is in use until this error's `transfer` has finished"
                )
        except BaseException as error:
            self._cancel_if_interrupted(error)
            raise
        raise TimedOutError(f"no bytes had moved after {timeout} s, so the operation was cancelled")

    def _cancel_if_interrupted(self, error: BaseException) -> None:
        """For an exception that is not mcax's, such as KeyboardInterrupt: cancels, and sets `error.transfer`.

        Whoever catches the exception can wait for that transfer, to learn how the operation ended.
        """
        if not isinstance(error, Error):
            self.cancel()
            vars(error)["transfer"] = self

    # ---- Ordering ----

    @_records_error
    def after(self, stream: Stream) -> "Transfer":
        """Makes later operations of this transfer begin only after the work that is now queued on a CUDA stream.

        `stream` is a CUstream as an integer, or a stream object such as PyTorch's or CuPy's. The call does not block.
        """
        _core.after_stream(self._completion, stream_handle(stream))
        return self

    def notify(self, peer: Peer, data: Buffer = b"", tag: int = 0) -> "Transfer":
        """Sends a copy of `data` to `peer` with `tag`, once all earlier operations of this transfer have succeeded.

        If any of them fails, the message is never sent. Raises CancelledError if one is already known to have failed.
        The peer receives it like any other message.
        """
        if self._error:
            raise CancelledError("an earlier operation of this transfer has failed, so the notification is not sent")
        _core.send(self._completion, buffer_ref(self._context, data, "data", False), peer, tag, True)
        return self

    # ---- Peers and messages ----

    @_records_error
    def connect(self, address: str) -> "Transfer":
        """Starts Context.connect. Its result from wait is the peer id."""
        _require_str(address, "address")
        peer = bytearray(8)
        _core.connect(self._completion, address, peer)
        self._outputs.append((_read_word, peer))
        return self

    @_records_error
    def connect_rank(self, rank: int) -> "Transfer":
        """Starts Context.connect_rank. Its result from wait is the peer id."""
        peer = bytearray(8)
        _core.connect_rank(self._completion, rank, peer)
        self._outputs.append((_read_word, peer))
        return self

    @_records_error
    def send(self, peer: Peer, data: Buffer, tag: int = 0) -> "Transfer":
        """Starts Context.send. Leave `data` unchanged until the transfer has finished."""
        _core.send(self._completion, buffer_ref(self._context, data, "data", False, self._completion), peer, tag, False)
        return self

    @_records_error
    def recv_into(self, out: Buffer, tag: int = 0, source: Peer = ANY_PEER) -> "Transfer":
        """Starts Context.recv_into. Its result from wait is the Message."""
        envelope = bytearray(ENVELOPE.size)
        _core.recv(
            self._completion, buffer_ref(self._context, out, "out", True, self._completion), source, tag, envelope
        )
        self._outputs.append((read_envelope, envelope))
        return self

    # ---- One-sided operations ----

    @_records_error
    def attach(self, key: str) -> "Transfer":
        """Starts Context.attach. Its result from wait is the Remote."""
        _require_str(key, "key")
        self._outputs.append((partial(Remote, self._context), _core.attach(self._completion, key)))
        return self

    @_records_error
    def get(self, remote: Remote, out: Buffer, offset: int = 0) -> "Transfer":
        """Starts Remote.get on `remote`."""
        _core.put_or_get(
            self._completion,
            remote._attached(),
            buffer_ref(self._context, out, "out", True, self._completion),
            offset,
            False,
        )
        return self

    @_records_error
    def put(self, remote: Remote, data: Buffer, offset: int = 0) -> "Transfer":
        """Starts Remote.put on `remote`."""
        _core.put_or_get(
            self._completion,
            remote._attached(),
            buffer_ref(self._context, data, "data", False, self._completion),
            offset,
            True,
        )
        return self

    @_records_error
    def get_pages(
        self, remote: Remote, pool: Buffer, local_ids: Integers, remote_ids: Integers, page_bytes: int
    ) -> "Transfer":
        """Starts Remote.get_pages on `remote`. The id arrays may be reused as soon as this returns."""
        return self._start_spans(remote, pool, False, page_bytes, local_ids=local_ids, remote_ids=remote_ids)

    @_records_error
    def put_pages(
        self, remote: Remote, pool: Buffer, local_ids: Integers, remote_ids: Integers, page_bytes: int
    ) -> "Transfer":
        """Starts Remote.put_pages on `remote`. The id arrays may be reused as soon as this returns."""
        return self._start_spans(remote, pool, True, page_bytes, local_ids=local_ids, remote_ids=remote_ids)

    @_records_error
    def get_spans(
        self, remote: Remote, pool: Buffer, local_offsets: Integers, remote_offsets: Integers, sizes: Integers
    ) -> "Transfer":
        """Starts Remote.get_spans on `remote`. The offsets and sizes may be reused as soon as this returns."""
        return self._start_spans(
            remote, pool, False, 1, local_offsets=local_offsets, remote_offsets=remote_offsets, sizes=sizes
        )

    @_records_error
    def put_spans(
        self, remote: Remote, pool: Buffer, local_offsets: Integers, remote_offsets: Integers, sizes: Integers
    ) -> "Transfer":
        """Starts Remote.put_spans on `remote`. The offsets and sizes may be reused as soon as this returns."""
        return self._start_spans(
            remote, pool, True, 1, local_offsets=local_offsets, remote_offsets=remote_offsets, sizes=sizes
        )

    def _start_spans(self, remote: Remote, pool: Buffer, is_put: bool, unit: int, **columns: Integers) -> "Transfer":
        arrays = [integer_view(values, argument) for argument, values in columns.items()]
        if any(len(array) != len(arrays[0]) for array in arrays):
            lengths = ", ".join(
                f"`{argument}` has {len(array)}" for argument, array in zip(columns, arrays, strict=True)
            )
            raise InvalidError(f"the arrays must have the same number of entries, but {lengths}")
        if unit < 1:
            raise InvalidError(f"`page_bytes` must be 1 or more, not {unit}")
        spans = arrays[0], arrays[1], arrays[2] if "sizes" in columns else None
        _core.put_or_get_spans(
            self._completion,
            remote._attached(),
            buffer_ref(self._context, pool, "pool", not is_put, self._completion),
            spans,
            unit,
            is_put,
        )
        return self

    @_records_error
    def atomic(self, remote: Remote, offset: int, op: AtomicOp, value: int, *, width: int = 8) -> "Transfer":
        """Starts Remote.atomic on `remote`. Its result from wait is the word's old value."""
        if op not in _ATOMIC_OPS:
            raise InvalidError(f"`op` must be one of {', '.join(_ATOMIC_OPS)}, not {op!r}")
        return self._start_atomic(remote, offset, width, _ATOMIC_OPS.index(op), 0, value)

    @_records_error
    def compare_swap(self, remote: Remote, offset: int, expected: int, value: int, *, width: int = 8) -> "Transfer":
        """Starts Remote.compare_swap on `remote`. Its result from wait is the word's old value."""
        return self._start_atomic(remote, offset, width, _COMPARE_SWAP, expected, value)

    def _start_atomic(self, remote: Remote, offset: int, width: int, op: int, expected: int, value: int) -> "Transfer":
        old, expected, value = bytearray(8), _as_word(expected, width), _as_word(value, width)
        _core.atomic(self._completion, remote._attached(), offset, width, op, expected, value, old)
        self._outputs.append((_read_word, old))
        return self
