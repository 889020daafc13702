"""The Region class: local memory that is registered for peers to read and write."""

import time
from typing import TYPE_CHECKING

from . import _core
from ._buffers import buffer_ref
from ._errors import BusyError, TimedOutError
from ._types import Buffer
from ._waiting import is_interrupt_or_exit, wait_for

if TYPE_CHECKING:
    from ._context import Context


class Region:
    """A registered buffer, from Context.register.

    The buffer stays alive and the key stays valid until the region or its context is closed. Dropping the object does
    not revoke the key. Leaving a `with` or `async with` block closes the region.
    """

    key: str
    """All that a peer needs for Context.attach. It contains a secret, so treat it as a password."""

    def __init__(self, context: "Context", buffer: Buffer, writable: bool) -> None:
        self._context = context
        self._handle, self.key = _core.register(
            context._handle, buffer_ref(context, buffer, "buffer", writable), writable, object()
        )

    def _deregister(self, timeout_ms: int) -> bool:
        try:
            return _core.deregister(self._handle, timeout_ms)
        except BusyError:  # another thread is closing it
            time.sleep(min(timeout_ms, 1) / 1000)
            return False

    def close(self, timeout: float | None = None) -> None:
        """Revokes the key. Once this returns, no peer reads or writes another byte of the buffer.

        Raises TimedOutError if a peer has not confirmed in time, as when it is stopped. That peer may still access the
        buffer, so keep it and call again. Closing a closed region does nothing.
        """
        if not wait_for(self._deregister, timeout):
            raise TimedOutError("a peer has not confirmed the revocation yet; leave the buffer alone, and close again")

    async def close_async(self) -> None:
        """Like close with no timeout, as a coroutine."""
        if not self._deregister(0):
            await self._context._wait_async(self._deregister)

    def __enter__(self) -> "Region":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if is_interrupt_or_exit(kind):
            self._deregister(0)
        else:
            self.close()

    async def __aenter__(self) -> "Region":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()
