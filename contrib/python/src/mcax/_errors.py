"""An exception for each status. Its text is that of mcax_last_error."""

from typing import TYPE_CHECKING

from . import _core

if TYPE_CHECKING:
    from ._transfer import Transfer


class Error(Exception):
    """The base of all the others."""

    status: int

    def __init_subclass__(cls, status: int | None = None) -> None:
        if status is not None:
            cls.status = status
            cls.__module__ = "mcax"
            _core.errors[status] = cls


class TimedOutError(Error, TimeoutError, status=-1):
    """Not finished in time. Where something is still moving, `transfer` is there to wait for it."""

    transfer: "Transfer | None" = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self.args  # the transfer means nothing in another process


class InvalidError(Error, ValueError, status=-2):
    """A bad argument, setting, address or key, or an object that is closed."""


class NoResourceError(Error, status=-3):
    """Out of memory or descriptors, or past a documented limit."""


class UnreachableError(Error, ConnectionError, status=-4):
    """No selected transport could connect."""


class PeerLostError(Error, ConnectionError, status=-5):
    """The peer closed, disconnected or died."""


class RevokedError(Error, status=-6):
    """The owner closed the region."""


class DeniedError(Error, status=-7):
    """Outside the region or the local buffer, or against the access rights."""


class TruncatedError(Error, status=-8):
    """The message was longer than the buffer, which holds its start."""


class CancelledError(Error, status=-9):
    """Something was withdrawn before it began to move."""


class BusyError(Error, status=-10):
    """Still in use."""


class UnsupportedError(Error, status=-11):
    """No selected component can do that."""


class SystemFailureError(Error, status=-12):
    """The operating system, the CUDA driver or UCX failed."""
