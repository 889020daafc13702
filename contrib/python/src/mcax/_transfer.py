"""Operations that are started now and waited for later."""

import asyncio
import operator
import struct
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast, get_args

from . import _core
from ._buffers import integers, lend, stream_handle
from ._errors import BusyError, CancelledError, Error, InvalidError, TimedOutError
from ._remote import Remote
from ._types import ANY_PEER, AtomicOp, Buffer, Integers, Message, Peer, Stream
from ._waiting import is_leaving, wait_for

if TYPE_CHECKING:
    from ._context import Context

_Method = TypeVar("_Method", bound=Callable[..., "Transfer"])
ENVELOPE = struct.Struct("QNQ")
_ATOMIC_OPS = get_args(AtomicOp)
_COMPARE_SWAP = -1
# A withdrawal may need the peer's word.
_WITHDRAWAL_SECONDS = 0.1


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


def _starts(method: _Method) -> _Method:
    """A refusal fails its transfer too, as in C. The library does not hear of those that are made here."""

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
    """Comes from Context.transfer, and counts any number of operations, for one thread at a time.

    The methods that start one are those of Context and Remote, and give the transfer itself, so that calls chain. The
    buffers are held until all have finished, even if the transfer is dropped.
    """

    __slots__ = ("_context", "_done", "_outputs", "_error", "_is_awaited")

    def __init__(self, context: "Context", done: object = None) -> None:
        self._context = context
        self._done = done or _core.completion(context._handle)
        self._outputs: list[tuple[Callable[[Any], object], object]] = []
        self._error: BaseException | None = None  # which wait is to raise
        self._is_awaited = False

    # ---- Ending ----

    def done(self) -> bool:
        """Looks once at whether all have finished. Whether they succeeded is for wait to say."""
        return self._look(0)

    def wait(self, timeout: float | None = None) -> list[Any]:
        """Raises the first error, or gives the results of the operations that have one, in the order of their start.

        After TimedOutError they are still under way. Otherwise the transfer can be used again.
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
                yield from self._context._watch(self._attempt).__await__()
        except asyncio.CancelledError:
            self.cancel()
            raise
        finally:
            self._is_awaited = False
        return self._results()

    def cancel(self) -> None:
        """Withdraws what has not begun to move. Wait afterwards: that raises CancelledError if there was any."""
        _core.cancel(self._done)

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._finish(None)
            return
        self.cancel()
        with suppress(Exception):
            self.wait(0 if is_leaving(kind) else None)

    def _look(self, timeout_ms: int) -> bool:
        try:
            return _core.wait(self._done, timeout_ms)
        except BusyError:
            raise
        except Error as error:
            self._error = self._error or error
            return True

    def _attempt(self, timeout_ms: int) -> bool:
        is_over = self._look(timeout_ms)
        if is_over and self._error:
            first, self._error, self._outputs = self._error, None, []
            raise first
        return is_over

    def _results(self) -> list[Any]:
        outputs, self._outputs = self._outputs, []
        return [read(output) for read, output in outputs] if outputs else []

    def _timed_out(self, text: str) -> TimedOutError:
        error = TimedOutError(text)
        error.transfer = self
        return error

    def _finish(self, timeout: float | None, grace: float | None = _WITHDRAWAL_SECONDS) -> list[Any]:
        """Waits for a caller that has no transfer of its own, and so withdraws what it gives up on."""
        try:
            if wait_for(self._attempt, timeout):
                return self._results()
            self.cancel()
            with suppress(CancelledError):
                if wait_for(self._attempt, grace):
                    return self._results()
                raise self._timed_out(
                    f"not finished after {timeout} s; the buffer is in use until this error's `transfer` is"
                )
        except BaseException as error:
            self._interrupt(error)
            raise
        raise TimedOutError(f"nothing had moved after {timeout} s, so the operation was withdrawn")

    def _interrupt(self, error: BaseException) -> None:
        """Whoever catches Ctrl-C can still learn how the operation ended."""
        if not isinstance(error, Error):
            self.cancel()
            vars(error)["transfer"] = self

    # ---- Ordering ----

    @_starts
    def after(self, stream: Stream) -> "Transfer":
        """Later operations begin only after the work that is now queued on this CUDA stream."""
        _core.after_stream(self._done, stream_handle(stream))
        return self

    def notify(self, peer: Peer, data: Buffer = b"", tag: int = 0) -> "Transfer":
        """Sends a copy of `data` once all that was started before has succeeded, and never if any of it failed."""
        if self._error:
            raise CancelledError("an earlier operation of this transfer has failed, so nothing is notified")
        _core.send(self._done, lend(self._context, data, "data", False), peer, tag, True)
        return self

    # ---- Peers and messages ----

    @_starts
    def connect(self, address: str) -> "Transfer":
        peer = bytearray(8)
        _core.connect(self._done, address, peer)
        self._outputs.append((_read_word, peer))
        return self

    @_starts
    def connect_rank(self, rank: int) -> "Transfer":
        peer = bytearray(8)
        _core.connect_rank(self._done, rank, peer)
        self._outputs.append((_read_word, peer))
        return self

    @_starts
    def send(self, peer: Peer, data: Buffer, tag: int = 0) -> "Transfer":
        _core.send(self._done, lend(self._context, data, "data", False, self._done), peer, tag, False)
        return self

    @_starts
    def recv_into(self, out: Buffer, tag: int = 0, source: Peer = ANY_PEER) -> "Transfer":
        envelope = bytearray(ENVELOPE.size)
        _core.recv(self._done, lend(self._context, out, "out", True, self._done), source, tag, envelope)
        self._outputs.append((read_envelope, envelope))
        return self

    # ---- One-sided operations ----

    @_starts
    def attach(self, key: str) -> "Transfer":
        self._outputs.append((partial(Remote, self._context), _core.attach(self._done, key)))
        return self

    @_starts
    def get(self, remote: Remote, out: Buffer, offset: int = 0) -> "Transfer":
        _core.move(self._done, remote._attached(), lend(self._context, out, "out", True, self._done), offset, False)
        return self

    @_starts
    def put(self, remote: Remote, data: Buffer, offset: int = 0) -> "Transfer":
        _core.move(self._done, remote._attached(), lend(self._context, data, "data", False, self._done), offset, True)
        return self

    @_starts
    def get_pages(
        self, remote: Remote, pool: Buffer, local_ids: Integers, remote_ids: Integers, page_bytes: int
    ) -> "Transfer":
        return self._move_many(remote, pool, False, page_bytes, local_ids=local_ids, remote_ids=remote_ids)

    @_starts
    def put_pages(
        self, remote: Remote, pool: Buffer, local_ids: Integers, remote_ids: Integers, page_bytes: int
    ) -> "Transfer":
        return self._move_many(remote, pool, True, page_bytes, local_ids=local_ids, remote_ids=remote_ids)

    @_starts
    def get_spans(
        self, remote: Remote, pool: Buffer, local_offsets: Integers, remote_offsets: Integers, sizes: Integers
    ) -> "Transfer":
        return self._move_many(
            remote, pool, False, 1, local_offsets=local_offsets, remote_offsets=remote_offsets, sizes=sizes
        )

    @_starts
    def put_spans(
        self, remote: Remote, pool: Buffer, local_offsets: Integers, remote_offsets: Integers, sizes: Integers
    ) -> "Transfer":
        return self._move_many(
            remote, pool, True, 1, local_offsets=local_offsets, remote_offsets=remote_offsets, sizes=sizes
        )

    def _move_many(self, remote: Remote, pool: Buffer, is_put: bool, unit: int, **columns: Integers) -> "Transfer":
        arrays = [integers(values, role) for role, values in columns.items()]
        if any(len(array) != len(arrays[0]) for array in arrays):
            lengths = ", ".join(f"`{role}` has {len(array)}" for role, array in zip(columns, arrays, strict=True))
            raise InvalidError(f"the arrays must have the same number of entries, but {lengths}")
        if unit < 1:
            raise InvalidError(f"`page_bytes` must be 1 or more, not {unit}")
        spans = arrays[0], arrays[1], arrays[2] if "sizes" in columns else None
        _core.move_spans(
            self._done,
            remote._attached(),
            lend(self._context, pool, "pool", not is_put, self._done),
            spans,
            unit,
            is_put,
        )
        return self

    @_starts
    def atomic(self, remote: Remote, offset: int, op: AtomicOp, value: int, *, width: int = 8) -> "Transfer":
        if op not in _ATOMIC_OPS:
            raise InvalidError(f"`op` must be one of {', '.join(_ATOMIC_OPS)}, not {op!r}")
        return self._change_word(remote, offset, width, _ATOMIC_OPS.index(op), 0, value)

    @_starts
    def compare_swap(self, remote: Remote, offset: int, expected: int, value: int, *, width: int = 8) -> "Transfer":
        return self._change_word(remote, offset, width, _COMPARE_SWAP, expected, value)

    def _change_word(self, remote: Remote, offset: int, width: int, op: int, expected: int, value: int) -> "Transfer":
        old, expected, value = bytearray(8), _as_word(expected, width), _as_word(value, width)
        _core.atomic(self._done, remote._attached(), offset, width, op, expected, value, old)
        self._outputs.append((_read_word, old))
        return self
