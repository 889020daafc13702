"""Waiting in a thread, with a timeout. _event_loop.py has the waits of coroutines."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar

from . import _core
from ._errors import InvalidError

if TYPE_CHECKING:
    from ._context import Context
    from ._region import Region

T = TypeVar("T")
# A function that waits for up to the given milliseconds, and returns its result, or False if the time ran out.
Attempt: TypeAlias = Callable[[int], T | Literal[False]]
# A function that returns the seconds that are left of a timeout, or None if there is no limit.
TimeLeft: TypeAlias = Callable[[], float | None]

# Long waits are cut into slices of this length, since Python handles signals such as Ctrl-C only between C calls.
SLICE_MS = 50
# How long a timed-out call waits for its cancellation, which the peer may have to confirm.
CANCEL_GRACE_SECONDS = 0.1
_LARGEST_C_INT = 2**31 - 1


def is_interrupt_or_exit(kind: type[BaseException] | None) -> bool:
    """Whether a `with` block ends by Ctrl-C or sys.exit, which must not wait for a stopped peer."""
    return kind is not None and issubclass(kind, KeyboardInterrupt | SystemExit)


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout >= 0:
        raise InvalidError(f"a timeout must be a number of seconds from 0, or None for no limit, not {timeout}")


def countdown(timeout: float | None) -> TimeLeft:
    """Returns a function that gives what is left of `timeout`, for a call that waits several times."""
    check_timeout(timeout)
    began = time.monotonic()
    return lambda: None if timeout is None else max(began + float(timeout) - time.monotonic(), 0)


def wait_for(attempt: Attempt[T], timeout: float | None, owner: "Context | Region | None" = None) -> T | Literal[False]:
    """Calls `attempt` repeatedly and returns its result, or False after `timeout` seconds.

    An attempt may return False before its time is up. If it is a probe or a signal wait, pass its `owner`, so that
    reports and warn_after take all the attempts as one wait.
    """
    check_timeout(timeout)
    began = now = time.monotonic()
    deadline = math.inf if timeout is None else began + float(timeout)
    sliced = None
    try:
        while True:
            result = attempt(math.ceil(min(1000 * (deadline - now), SLICE_MS)))
            if result is not False or (now := time.monotonic()) >= deadline:
                return result
            if sliced is None and owner is not None:
                sliced = _core.sliced_wait(owner._handle, min(int(1000 * (now - began)), _LARGEST_C_INT))
    finally:
        sliced = None  # ends it, though a traceback may keep this frame
