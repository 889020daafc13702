"""An exception class for each status of the C library. The message is that of mcax_last_error."""

import re
from typing import TYPE_CHECKING, Self

from . import _core

if TYPE_CHECKING:
    from ._transfer import Transfer
    from ._types import Peer


class Error(Exception):
    """The base of mcax's exceptions. `status` is the C library's mcax_status_t.

    `peer` is the id of the peer that the error concerns, in the context that raised it, or None.
    """

    status: int
    peer: "Peer | None" = None

    def __init_subclass__(cls, status: int | None = None) -> None:
        if status is not None:
            cls.status = status
            cls.__module__ = "mcax"
            _core.errors[status] = cls

    def __reduce__(self) -> tuple[type, tuple[object, ...], dict[str, object]]:
        """Keeps `peer` and any notes, but not `transfer`, which means nothing in another process."""
        return type(self), self.args, {name: value for name, value in vars(self).items() if name != "transfer"}

    def _about(self, peer: "Peer | None") -> Self:
        self.peer = peer or None  # ANY_PEER is 0
        return self


class TimedOutError(Error, TimeoutError, status=-1):
    """The call did not finish in time.

    If the operation is still running, `transfer` is the Transfer to wait for, and its buffers are in use until that has
    finished. Otherwise `transfer` is None.
    """

    transfer: "Transfer | None" = None

    def _reworded(self, text: str, transfer: "Transfer | None" = None) -> Self:
        """Returns a copy with `text` for the library's advice, which suits only C. Its account and its peer are kept.

        Raising the original would make a cycle with a frame that refers to it, and keep the callers' buffers alive.
        """
        account = re.search(r"\. The oldest is .*| from the peer \(.*", str(self))
        error = type(self)(text + (account[0] if account else ""))
        error.transfer = transfer
        return error._about(self.peer)


class InvalidError(Error, ValueError, status=-2):
    """A bad argument, setting, address or key, or an object that is closed."""


class NoResourceError(Error, status=-3):
    """Out of memory or descriptors, or past a documented limit."""


class UnreachableError(Error, ConnectionError, status=-4):
    """No selected transport could connect."""


class PeerLostError(Error, ConnectionError, status=-5):
    """The peer closed, disconnected or died."""


class RevokedError(Error, status=-6):
    """The owner closed the region, or has none of that name."""


class DeniedError(Error, status=-7):
    """The access lies outside the region or the local buffer, or writes to a region that is not writable.

    From a connect or an attach by name, it means that the peer does not share the secret of secret_file.
    """


class TruncatedError(Error, status=-8):
    """The message was longer than the buffer, which holds its start."""


class CancelledError(Error, status=-9):
    """An operation was cancelled or aborted. This is not asyncio.CancelledError."""


class BusyError(Error, status=-10):
    """The object is in use by another thread, task or event loop."""


class UnsupportedError(Error, status=-11):
    """No selected component supports the operation, or the kind of memory."""


class SystemFailureError(Error, status=-12):
    """The operating system, the CUDA driver or UCX failed."""
