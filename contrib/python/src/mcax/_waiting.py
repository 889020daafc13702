"""The two ways to wait: in a thread, and in an event loop."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar

from . import _core
from ._errors import BusyError, InvalidError

T = TypeVar("T")
# A function that waits for up to the given milliseconds, and returns its result, or False if the time ran out.
Attempt: TypeAlias = Callable[[int], T | Literal[False]]

# Long waits are cut into slices of this length, since Python handles signals such as Ctrl-C only between C calls.
SLICE_MS = 50


def is_interrupt_or_exit(kind: type[BaseException] | None) -> bool:
    """Whether a `with` block ends by Ctrl-C or sys.exit, which must not wait for a stopped peer."""
    return kind is not None and issubclass(kind, KeyboardInterrupt | SystemExit)


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout >= 0:
        raise InvalidError(f"a timeout must be a number of seconds from 0, or None for no limit, not {timeout}")


def wait_for(attempt: Attempt[T], timeout: float | None) -> T | Literal[False]:
    """Calls `attempt` repeatedly and returns its result, or False after `timeout` seconds."""
    check_timeout(timeout)
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        left_ms = 1000 * max(deadline - time.monotonic(), 0)
        result = attempt(math.ceil(min(left_ms, SLICE_MS)))
        if result is not False or left_ms <= SLICE_MS:
            return result


class AsyncWaiter:
    """Lets coroutines wait on one context. When its descriptor turns readable, all of them wake and try again."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiters: set[asyncio.Future[None]] = set()

    async def wait_for(self, handle: object, attempt: Attempt[T]) -> T:
        while (result := attempt(0)) is False:
            await self._sleep(handle)
        return result

    async def _sleep(self, handle: object) -> None:
        loop = asyncio.get_running_loop()
        if self._loop and self._loop.is_closed():
            self._waiters.clear()
        if self._waiters and loop is not self._loop:
            raise BusyError("another event loop is waiting on this context; give each loop its own")
        self._loop = loop
        waiter = loop.create_future()
        self._waiters.add(waiter)
        fd, is_armed = _core.arm(handle)
        try:
            if is_armed:
                loop.add_reader(fd, self._wake)
            else:
                loop.call_soon(self._wake)  # an event has come already, and any waiter may be the one that needs it
            await waiter
        finally:
            self._waiters.discard(waiter)
            if not self._waiters:
                loop.remove_reader(fd)

    def _wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
