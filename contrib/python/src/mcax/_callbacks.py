"""Runs a context's callbacks for messages and lost peers."""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

from . import _core
from ._errors import InvalidError
from ._types import Message, Peer

if TYPE_CHECKING:
    from ._context import Context

# How long a coroutine pauses when another thread is running the callbacks.
_PAUSE_SECONDS = 0.001


class Callbacks:
    """The extension appends events, and they are run here, outside the library."""

    def __init__(self) -> None:
        self.events: deque[Any] = deque()  # messages (tuples) and lost peers (ints)
        self.on_message: dict[int, Callable[[Message], object]] = {}
        self.on_peer_lost: Callable[[Peer], object] | None = None
        self._lock = threading.RLock()  # held while fetching events and while running them, which keeps their order
        self._tasks: set[asyncio.Task[object]] = set()  # an event loop refers to its tasks only weakly

    def run(self, handle: object, limit: int | None, timeout_ms: int) -> bool:
        if limit is not None and limit < 1:
            raise InvalidError(f"`limit` must be 1 or more, or None for no limit, not {limit}")
        if not self._lock.acquire(timeout=timeout_ms / 1000):
            return False
        try:
            if not self.events:
                _core.progress(handle, limit or 0, timeout_ms)
            count = 0
            while self.events and count != limit:
                count += 1
                self._run_one(self.events.popleft())
            return count > 0
        finally:
            self._lock.release()

    async def run_async(self, context: "Context", limit: int | None) -> None:
        await asyncio.sleep(0)
        while not self.run(context._handle, limit, 0):
            if self._may_be_due(context._handle, limit):
                await asyncio.sleep(0 if self.events else _PAUSE_SECONDS)
            else:
                await context._dispatcher.sleep_until(partial(self._may_be_due, context._handle, limit))

    def _may_be_due(self, handle: object, limit: int | None) -> bool:
        """Returns False only if no callback is due, which cannot be known while another thread holds the lock."""
        if not self._lock.acquire(blocking=False):
            return True
        try:
            return bool(self.events) or _core.progress(handle, limit or 0, 0)
        finally:
            self._lock.release()

    def _run_one(self, event: Any) -> None:
        result = None
        if isinstance(event, tuple):
            result = self.on_message[event[2]](Message(*event))
        elif self.on_peer_lost:
            result = self.on_peer_lost(event)
        if result is not None and inspect.iscoroutine(result):
            self._run_coroutine(result)

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, object]) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            loop = None
        if loop is None:
            asyncio.run(coroutine)
            return
        task = loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._end_task)

    def _end_task(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            report = {"message": "an async callback of mcax raised", "exception": error, "task": task}
            task.get_loop().call_exception_handler(report)
