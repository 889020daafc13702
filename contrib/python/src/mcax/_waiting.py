"""Waiting in a thread, with a timeout. _event_loop.py has the waits of coroutines."""

import math
import time
from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar

from ._errors import InvalidError

T = TypeVar("T")
# A function that waits for up to the given milliseconds, and returns its result, or False if the time ran out.
Attempt: TypeAlias = Callable[[int], T | Literal[False]]
# A function that returns the seconds that are left of a timeout, or None if there is no limit.
TimeLeft: TypeAlias = Callable[[], float | None]

# Long waits are cut into slices of this length, since Python handles signals such as Ctrl-C only between C calls.
SLICE_MS = 50
# How long a timed-out call waits for its cancellation, which the peer may have to confirm.
CANCEL_GRACE_SECONDS = 0.1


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


def wait_for(attempt: Attempt[T], timeout: float | None) -> T | Literal[False]:
    """Calls `attempt` repeatedly and returns its result, or False after `timeout` seconds.

    An attempt may return False before its time is up.
    """
    check_timeout(timeout)
    deadline = math.inf if timeout is None else time.monotonic() + float(timeout)
    while True:
        left_ms = 1000 * max(deadline - time.monotonic(), 0)
        result = attempt(math.ceil(min(left_ms, SLICE_MS)))
        if result is not False or time.monotonic() >= deadline:
            return result
