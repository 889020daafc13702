"""Memory that is lent to peers."""

from functools import partial
from typing import TYPE_CHECKING

from . import _core
from ._buffers import lend
from ._errors import TimedOutError
from ._types import Buffer
from ._waiting import wait_for

if TYPE_CHECKING:
    from ._context import Context


class Region:
    """Comes from Context.register. It holds its buffer, and its key works, until it or its context is closed."""

    key: str
    """All that a peer needs for Context.attach. It holds a secret."""

    def __init__(self, context: "Context", buffer: Buffer, writable: bool) -> None:
        self._context = context
        handle, self.key = _core.register(context._handle, lend(buffer, "buffer", writable), writable, object())
        self._deregister = partial(_core.deregister, handle)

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
        if kind is None or issubclass(kind, Exception):
            self.close()
        else:
            self._deregister(0)  # Ctrl-C must not wait for a stopped peer
