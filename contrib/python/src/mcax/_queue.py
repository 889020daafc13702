"""The TransferQueue class: which of many transfers have finished."""

from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from . import _core, _reprs
from ._errors import BusyError
from ._transfer import Transfer
from ._waiting import wait_for

if TYPE_CHECKING:
    from ._context import Context


class TransferQueue:
    """Hands back the transfers that were added to it as they finish, in constant time for each.

    It comes from Context.transfer_queue. Any thread may use it. len() is the number of transfers that it holds.
    """

    def __init__(self, context: "Context") -> None:
        self._context = context
        self._handle = _core.queue(context._handle)
        self._by_cookie: dict[int, Transfer] = {}
        self._finished: deque[Transfer] = deque()  # taken from the library, but not returned yet

    __repr__ = _reprs.of_queue

    def __len__(self) -> int:
        return len(self._by_cookie) + len(self._finished)

    def add(self, transfer: Transfer) -> None:
        """Adds a transfer whose operations have been started. It cannot be awaited until it has been taken."""
        transfer._begin_watch()
        self._by_cookie[id(transfer)] = transfer
        try:
            if not _core.watch(self._handle, transfer._completion, id(transfer)):
                raise BusyError("an event loop or another queue still watches this transfer; use a new transfer")
        except BaseException:
            del self._by_cookie[id(transfer)]
            transfer._is_watched = False
            raise

    def take(self, timeout: float | None = None) -> list[Transfer]:
        """Returns transfers that have finished, oldest first, or an empty list if none does within `timeout`.

        Failed transfers are among them. Call wait on each, which returns its results or raises its error at once.
        """
        found: list[Transfer] | Literal[False] = wait_for(self._take, timeout)
        return found or []

    async def take_async(self) -> list[Transfer]:
        """Like take with no timeout, as a coroutine. Cancelling it affects no transfer."""
        while not (found := self._take(0)):
            await self._context._dispatcher.sleep_until(lambda: self._fetch(0))
        return found

    def _fetch(self, timeout_ms: int) -> bool:
        if not self._finished:
            for cookie in _core.take(self._handle, timeout_ms):
                transfer = self._by_cookie.pop(cookie)
                transfer._is_watched = False
                self._finished.append(transfer)
        return bool(self._finished)

    def _take(self, timeout_ms: int) -> list[Transfer] | Literal[False]:
        self._fetch(timeout_ms)
        found = []
        with suppress(IndexError):  # a test for emptiness would race with other threads
            while True:
                found.append(self._finished.popleft())
        return found or False
