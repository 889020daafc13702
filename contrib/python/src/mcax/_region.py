"""The Region class: local memory that is registered for peers to read and write."""

import asyncio
import time
import weakref
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from . import _core, _reprs
from ._arguments import as_str, as_unsigned, as_word
from ._errors import BusyError, CancelledError, Error, InvalidError, TimedOutError
from ._event_loop import despite_cancellation, may_await_at_exit
from ._ranges import Ranges
from ._types import Text
from ._waiting import is_interrupt_or_exit, wait_for

if TYPE_CHECKING:
    from ._context import Context
    from ._transfer import Transfer

# How often a coroutine looks at what raises no event: a signal word, or another thread's use of the region.
_POLL_SECONDS = 0.001


class Region:
    """Registered buffers, from Context.register or Context.publish.

    The buffers stay alive and the key stays valid until the region or its context is closed. Dropping the object does
    not revoke the key. Leaving a `with` or `async with` block closes the region.

    A region can stand for its buffers as the local side of a get or put, and in Context.register. They are then not
    inspected again.
    """

    key: str
    """All that a peer needs for Context.attach. It contains a secret, so treat it as a password."""
    size: int
    """The sum of its buffers' sizes, in bytes."""

    def __init__(self, context: "Context", ranges: Ranges, access: int, is_temporary: bool = False) -> None:
        self._context, self._access = context, access
        # The extension holds the strong reference, and drops it when the region or its context has closed.
        self._weak_ranges: weakref.ref[Ranges] | None = weakref.ref(ranges)
        self._handle = ranges.register(context, access, is_temporary)
        self.key, self.size = _core.region_key(self._handle), ranges.size

    def _ranges(self, argument: str, writable: bool) -> Ranges:
        """Returns the buffers for another use. `argument` names the region in error messages."""
        weak_ranges = self._weak_ranges
        if weak_ranges is None or (ranges := weak_ranges()) is None:
            raise InvalidError(f"`{argument}` is a region that is closed; register the buffers again")
        if writable and ranges.read_only_name:
            raise InvalidError(f"`{argument}` is a region whose {ranges.read_only_name} is read-only")
        return ranges

    __repr__ = _reprs.of_region

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Region cannot be pickled; send region.key, which the peer passes to ctx.attach")

    # ---- Names ----

    def add_name(self, name: Text) -> None:
        """Lets peers that share the parameter secret_file attach the region as "HOST:PORT/NAME".

        If another region has that name, it moves to this one, and remotes that are attached keep the other. A region
        may have several names, and loses them when it is closed.
        """
        _core.region_name(self._handle, as_str(name, "name"))

    def drop_names(self) -> None:
        """Takes the region's names away. Its key stays valid."""
        _core.region_name(self._handle, None)

    def _named(self, name: Text | None) -> "Region":
        """For a new region, which must not stay registered if its name is refused."""
        try:
            if name is not None:
                self.add_name(name)
        except Exception:
            self._deregister(0)
            raise
        return self

    # ---- Signals ----

    def _signal_arguments(self, offset: int, value: int) -> tuple[int, int]:
        """A region that is closed before the wait is a bad argument, whereas one that closes during it is revoked."""
        if self._weak_ranges is None or self._context._open_handle is None:
            raise InvalidError("the region is closed; register the buffers again")
        return as_unsigned(offset, "offset"), as_word(value, "value")

    def wait_signal(self, offset: int, value: int, *, timeout: float | None = None) -> int:
        """Waits until the aligned 8-byte word at `offset` differs from `value`, and returns the word, unsigned.

        A peer's put_signal ends the wait at once, and any other change to the word within a millisecond or two.
        Closing the region ends it with RevokedError.
        """
        offset, value = self._signal_arguments(offset, value)
        changed = wait_for(partial(_core.wait_signal, self._handle, offset, value), timeout, self)
        if not isinstance(changed, tuple):
            raise TimedOutError(f"the word at offset {offset} still held {value} after {timeout} s")
        return int(changed[0])

    async def wait_signal_async(self, offset: int, value: int) -> int:
        """Like wait_signal, as a coroutine. It looks at the word every millisecond."""
        offset, value = self._signal_arguments(offset, value)
        while not (changed := _core.wait_signal(self._handle, offset, value, 0)):
            await asyncio.sleep(_POLL_SECONDS)
        return changed[0]

    # ---- Closing ----

    def _deregister(self, timeout_ms: int) -> bool:
        self._weak_ranges = None
        try:
            return _core.deregister(self._handle, timeout_ms)
        except BusyError:  # another thread is closing it, or has yet to return from a call with it
            with suppress(Error):  # another thread has revoked it already, by closing it or the context
                self._revoke().cancel()  # the caller may not try again, so the key must not stay valid
            time.sleep(min(timeout_ms, 1) / 1000)
            return False

    def _revoke(self) -> "Transfer":
        """Returns a transfer that finishes once deregistering needs no wait."""
        transfer = self._context.transfer()
        _core.revoke(transfer._completion, self._handle)
        return transfer

    def close(self, timeout: float | None = None) -> None:
        """Revokes the key. Once this returns, no peer reads or writes another byte of the buffers.

        It also waits for this process's operations that have the region as their local side. Raises TimedOutError if a
        peer has not confirmed in time, as when it is stopped. That peer may still access the buffers, so keep them and
        call again. Closing a closed region does nothing.
        """
        if wait_for(self._deregister, timeout):
            return
        try:
            if not _core.deregister(self._handle, 0):  # the last attempt may not have reached the library
                raise _core.last_timeout()
        except BusyError:
            raise TimedOutError(
                "another thread is closing the region, or still uses it; leave the buffers alone, and close again"
            ) from None

    async def close_async(self) -> None:
        """Like close, as a coroutine. Cancelling it ends only the wait, as close's timeout does."""
        while not self._deregister(0):
            try:
                revocation = self._revoke()
            except (BusyError, InvalidError):  # another thread is closing the region or the context
                await asyncio.sleep(_POLL_SECONDS)
                continue
            with suppress(CancelledError):  # by the context's close
                await revocation

    def __enter__(self) -> "Region":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if is_interrupt_or_exit(kind):
            self._deregister(0)
        else:
            self.close()

    async def __aenter__(self) -> "Region":
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not may_await_at_exit(kind):
            self._deregister(0)
        else:
            await despite_cancellation(self.close_async)
