"""Memory that is lent to peers."""

import time
from typing import TYPE_CHECKING

from . import _core
from ._buffers import lend
from ._errors import BusyError, TimedOutError
from ._types import Buffer
from ._waiting import is_leaving, wait_for

if TYPE_CHECKING:
    from ._context import Context


class Region:
    """Comes from Context.register. It holds its buffer, and its key works, until it or its context is closed."""

    key: str
    """All that a peer needs for Context.attach. It holds a secret."""

    def __init__(self, context: "Context", buffer: Buffer, writable: bool) -> None:
        self._context = context
        self._handle, self.key = _core.register(
            context._handle, lend(context, buffer, "buffer", writable), writable, object()
        )

    def _deregister(self, timeout_ms: int) -> bool:
        try:
            return _core.deregister(self._handle, timeout_ms)
        except BusyError:  # another thread is closing it
            time.sleep(min(timeout_ms, 1) / 1000)
            return False

    def close(self, timeout: float | None = None) -> None:
        """Revokes the key. Afterwards no peer touches another byte; after TimedOutError, call again."""
        if not wait_for(self._deregister, timeout):
            raise TimedOutError("a peer has not confirmed the revocation yet; leave the buffer alone, and close again")

    async def close_async(self) -> None:
        if not self._deregister(0):
            await self._context._watch(self._deregister)

    def __enter__(self) -> "Region":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if is_leaving(kind):
            self._deregister(0)
        else:
            self.close()

    async def __aenter__(self) -> "Region":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()
