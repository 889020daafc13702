"""Waiting in an asyncio event loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from . import _core
from ._errors import Error
from ._waiting import SLICE_MS, Attempt, is_interrupt_or_exit

T = TypeVar("T")

# The descriptor cannot be armed while callbacks are due or a TransferQueue has finished transfers, which only the
# application can end. So after this many tries that woke no task, the dispatcher polls, with this pause.
_FRUITLESS_TRIES, _PAUSE_SECONDS = 4, 0.001


class Dispatcher:
    """Wakes the tasks that wait on one context.

    While any task waits, the event loop watches the context's descriptor. When that turns readable, a completion queue
    tells which completions have finished, and only their tasks wake. So an idle task costs nothing.

    A wait that is no operation, such as that for a callback, gives a condition instead, which is tested at each event.

    A context has one descriptor, so only one event loop at a time can own the dispatcher. Tasks of other loops poll.
    """

    def __init__(self, context_handle: object) -> None:
        self._context = context_handle
        self._queue = _core.queue(context_handle)
        self._owner_lock = threading.RLock()  # guards changes of `_loop`, whose thread alone uses the fields below
        self._loop: asyncio.AbstractEventLoop | None = None
        self._fd: int | None = None  # set while the loop watches the descriptor
        self._retry: asyncio.Handle | None = None  # set while a dispatch is scheduled, since arming failed
        self._fruitless_tries = 0
        self._by_cookie: dict[int, asyncio.Future[None]] = {}
        self._conditions: dict[asyncio.Future[None], Callable[[], object]] = {}

    async def sleep_until_finished(self, done: object) -> None:
        """May return early, if the completion still has the watch of an earlier sleep that was cancelled."""
        cookie, loop = id(done), asyncio.get_running_loop()
        if not self._claim(loop):
            return await asyncio.sleep(_PAUSE_SECONDS)
        future = self._by_cookie[cookie] = loop.create_future()
        try:
            _core.watch(self._queue, done, cookie)
            self._arm()
            await future
        finally:
            if self._by_cookie.get(cookie) is future:
                del self._by_cookie[cookie]
            self._release_if_idle(loop)

    async def sleep_until(self, condition: Callable[[], object]) -> None:
        """Returns after an event at which `condition` is true. If that raises, so does this."""
        loop = asyncio.get_running_loop()
        if not self._claim(loop):
            return await poll_until(condition)
        future = loop.create_future()
        self._conditions[future] = condition
        try:
            self._arm()
            await future
        finally:
            self._conditions.pop(future, None)
            self._release_if_idle(loop)

    def recheck(self) -> None:
        """Has the conditions tested again, after a change that is no event of the library. Any thread may call it."""
        if (loop := self._loop) and self._conditions:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(lambda: self._dispatch() if self._loop is loop else None)

    def _claim(self, loop: asyncio.AbstractEventLoop) -> bool:
        """Makes `loop` the owner unless another is, and returns whether it is."""
        with self._owner_lock:
            if self._loop is None or self._loop.is_closed():
                self._by_cookie.clear()
                self._conditions.clear()
                self._loop, self._fd, self._retry = loop, None, None
            return self._loop is loop

    def _arm(self) -> None:
        if self._retry or not self._loop:
            return
        fd, is_armed = _core.arm(self._context)
        if is_armed:
            self._fruitless_tries = 0
            if self._fd is None:
                self._loop.add_reader(fd, self._dispatch)
                self._fd = fd
        elif self._fruitless_tries < _FRUITLESS_TRIES:
            self._retry = self._loop.call_soon(self._dispatch)
        else:
            self._retry = self._loop.call_later(_PAUSE_SECONDS, self._dispatch)

    def _dispatch(self) -> None:
        self._cancel_retry()
        self._fruitless_tries += 1
        cookies = []
        with suppress(Error):  # the context is closed, and no cookie is left
            cookies = _core.take(self._queue, 0)
        for cookie in cookies:
            if (future := self._by_cookie.get(cookie)) and not future.done():
                self._wake(future)
        for future, condition in list(self._conditions.items()):
            try:
                if not future.done() and condition():
                    self._wake(future)
            except Exception as error:
                future.set_exception(error)
        try:
            self._arm()
        except Exception as error:  # nothing would wake the tasks again
            for future in [*self._by_cookie.values(), *self._conditions]:
                if not future.done():
                    future.set_exception(error)

    def _wake(self, future: asyncio.Future[None]) -> None:
        self._fruitless_tries = 0
        future.set_result(None)

    def _cancel_retry(self) -> None:
        if self._retry:
            self._retry.cancel()
            self._retry = None

    def _release_if_idle(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._owner_lock:
            if self._loop is not loop or self._by_cookie or self._conditions:
                return
            self._cancel_retry()
            if self._fd is not None:
                loop.remove_reader(self._fd)
            self._loop = self._fd = None


async def poll_until(condition: Callable[[], object]) -> None:
    """The wait of a task that cannot use the dispatcher."""
    while not condition():
        await asyncio.sleep(_PAUSE_SECONDS)


async def despite_cancellation(wait: Callable[[], Awaitable[object]]) -> None:
    """Awaits `wait()` to its end, calling it again if the task is cancelled. Only then is that cancellation raised."""
    cancellation = None
    while True:
        try:
            await wait()
            break
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation


async def wait_in_thread(attempt: Attempt[T]) -> T:
    """For the rare waits of which the context's descriptor tells nothing. It uses the loop's default executor."""
    while (result := await asyncio.to_thread(attempt, SLICE_MS)) is False:
        pass
    return result


def may_await_at_exit(kind: type[BaseException] | None) -> bool:
    """Whether an `async with` block that ends with this exception should wait for its peers.

    It cannot if the garbage collector is closing its coroutine outside any task.
    """
    try:
        return not is_interrupt_or_exit(kind) and asyncio.current_task() is not None
    except RuntimeError:
        return False
