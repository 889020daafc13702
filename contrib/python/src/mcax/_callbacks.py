"""Runs a context's callbacks for messages and lost peers."""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

from . import _core
from ._errors import BusyError, InvalidError
from ._inbox import Arrival, plain_message
from ._object_prefix import NOT_AS_OBJECT, release_sender
from ._types import ANY_PEER, Message, Peer

if TYPE_CHECKING:
    from ._context import Context

# How long a coroutine pauses when another thread is running the callbacks, or too many are unfinished.
_PAUSE_SECONDS = 0.001
# No callback starts while an event loop has this many async ones unfinished. Their messages then stay in the library,
# whose flow control holds back the senders.
MOST_TASKS = 1024


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Callbacks:
    """The extension appends events, and they are run here, outside the library."""

    def __init__(self) -> None:
        self.events: deque[Any] = deque()  # messages (tuples), those that were set aside, and lost peers (ints)
        self.on_message: dict[int, Callable[[Message], object]] = {}
        self.tags: set[int] = set()  # those of `on_message` whose callback has not been removed
        self.on_peer_lost: Callable[[Peer], object] | None = None
        self._lock = threading.RLock()  # held while fetching events and while running them, which keeps their order
        self._tasks: dict[object, set[asyncio.Task[object]]] = {}  # by event loop, which refers to them only weakly

    def run(self, context: "Context", limit: int | None, timeout_ms: int) -> bool:
        if limit is not None and limit < 1:
            raise InvalidError(f"`limit` must be 1 or more, or None for no limit, not {limit}")
        if timeout_ms and self._has_too_many_tasks():
            raise BusyError(f"{MOST_TASKS} async callbacks cannot end while progress blocks; use progress_async")
        if not self._lock.acquire(timeout=timeout_ms / 1000):
            return False
        try:
            self._fetch(context, limit, timeout_ms)
            count = 0
            while self.events and count != limit and not self._has_too_many_tasks():
                count += 1
                self._run_one(context, self.events.popleft())
            return count > 0
        finally:
            self._lock.release()

    async def run_async(self, context: "Context", limit: int | None) -> None:
        await asyncio.sleep(0)
        while not self.run(context, limit, timeout_ms=0):
            if self._has_too_many_tasks():
                await asyncio.sleep(_PAUSE_SECONDS)
            elif self._may_be_due(context, limit):
                await asyncio.sleep(0 if self.events else _PAUSE_SECONDS)
            else:
                await context._dispatcher.sleep_until(partial(self._may_be_due, context, limit))

    def _has_too_many_tasks(self) -> bool:
        return bool(self._tasks) and len(self._tasks.get(_running_loop(), ())) >= MOST_TASKS

    def _fetch(self, context: "Context", limit: int | None, timeout_ms: int) -> None:
        """Fills `events` if it is empty. Complete messages that were set aside are older than the library's."""
        handle = context._handle
        if context._inbox.set_aside and not self.events:
            arrivals: list[Arrival] = []
            for tag in self.tags.copy():
                context._inbox.resume(arrivals, tag, ANY_PEER)
            self.events.extend(arrivals)
        if not self.events:
            _core.progress(handle, limit or 0, timeout_ms)

    def _may_be_due(self, context: "Context", limit: int | None) -> bool:
        """Returns False only if no callback is due, which cannot be known while another thread holds the lock."""
        if not self._lock.acquire(blocking=False):
            return True
        try:
            self._fetch(context, limit, timeout_ms=0)
            return bool(self.events)
        finally:
            self._lock.release()

    def _run_one(self, context: "Context", event: Any) -> None:
        result = None
        if isinstance(event, Arrival):
            if event.incoming_object is None:
                event.transfer.wait()
            event = plain_message(event)
        elif isinstance(event, tuple):
            release_sender(context, event[0], event[3], fault=NOT_AS_OBJECT)
        if isinstance(event, tuple):
            result = self.on_message[event[2]](Message(*event))
        elif self.on_peer_lost:
            result = self.on_peer_lost(event)
        if result is not None and inspect.iscoroutine(result):
            self._run_coroutine(result)

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, object]) -> None:
        if (loop := _running_loop()) is None:
            asyncio.run(coroutine)
            return
        task = loop.create_task(coroutine)
        self._tasks.setdefault(loop, set()).add(task)
        task.add_done_callback(self._end_task)

    def _end_task(self, task: asyncio.Task[object]) -> None:
        tasks = self._tasks[task.get_loop()]
        tasks.discard(task)
        if not tasks:
            del self._tasks[task.get_loop()]
        if not task.cancelled() and (error := task.exception()):
            report = {"message": "an async callback of mcax raised", "exception": error, "task": task}
            task.get_loop().call_exception_handler(report)
