"""Hands the library's log to the logger "mcax". extension/log.c has the queue, and the thread that calls _deliver."""

import asyncio
import atexit
import functools
import logging
import os
import sys
import threading
from contextlib import suppress

from . import _core

# By the library's level, which is the least value of the parameter verbose that gives the line.
_LEVELS = logging.WARNING, logging.INFO, logging.DEBUG, logging.DEBUG
# How long a close, a fork or the exit waits for a handler that is stuck.
_PATIENCE_MS = 2000

# Held during a delivery and across fork. Otherwise a child could inherit a lock of a handler's stream, such as
# sys.stderr's, from a thread that it does not have.
_delivering = threading.RLock()


def _emit(level: int, line: str) -> None:
    """The parameter verbose has asked for the line, so the root logger's level, WARNING by default, does not apply."""
    logger = logging.getLogger("mcax")
    if level < logger.level or level <= logger.manager.disable:
        return
    record = logger.makeRecord(logger.name, level, "libmcax", 0, "%s", (line,), None)
    record.threadName = "mcax-log"
    if logger.hasHandlers():
        logger.handle(record)
    elif logging.lastResort and sys.stderr and not logger.disabled and logger.filter(record):
        logging.lastResort.handle(record)  # unlike the logger, this passes levels below WARNING too


def _deliver(level: int, line: bytes, dropped_after: int) -> None:
    with _delivering:
        _emit(_LEVELS[level], line.decode(errors="backslashreplace"))
        if dropped_after:
            _emit(
                logging.WARNING,
                f"{dropped_after} lines of mcax's log were dropped, since logging took them more slowly than they "
                "came; lower the parameter verbose, or use a faster handler",
            )


def flush(timeout: float | None) -> None:
    """Waits briefly for the lines so far to be delivered. Any that are left are delivered later."""
    _core.flush_log(_PATIENCE_MS if timeout is None else int(min(1000 * timeout, _PATIENCE_MS)))


async def flush_async() -> None:
    if _core.flush_log(0):
        await asyncio.to_thread(flush, None)


def _end() -> None:
    """Delivers the queued lines while that makes headway. The rest, and all later lines, go to standard error."""
    try:
        before = _core.flush_log(0)
        while 0 < (left := _core.flush_log(_PATIENCE_MS)) < before:
            before = left
    finally:
        _core.end_log()
    flush(None)  # the thread may have taken one more line, and must not reach for the GIL once Python has ended


@functools.cache
def _end_with_process(pid: int) -> None:
    from multiprocessing.util import Finalize

    Finalize(None, _end, exitpriority=-sys.maxsize)


def note_new_context() -> None:
    """A forked child of multiprocessing ends with os._exit, and runs that module's finalizers instead of atexit's."""
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        _end_with_process(os.getpid())


def _before_fork() -> None:
    _delivering.acquire(timeout=_PATIENCE_MS / 1000)


def _after_fork_in_parent() -> None:
    with suppress(RuntimeError):  # the wait for the lock timed out
        _delivering.release()


def _after_fork_in_child() -> None:
    global _delivering
    _delivering = threading.RLock()


_core.on_log(_deliver)
# Both run before the handlers of the module logging, which was imported earlier.
atexit.register(_end)
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
