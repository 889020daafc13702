"""Runs an operation of several steps, so that one generator serves its blocking method and its coroutine."""

from collections.abc import Generator
from typing import TYPE_CHECKING, TypeAlias, TypeVar, cast

from ._waiting import countdown

if TYPE_CHECKING:
    from ._transfer import Transfer

T = TypeVar("T")
# It yields a transfer for each step, is resumed once that has succeeded, and returns the operation's result.
Steps: TypeAlias = Generator["Transfer", None, T]


def run_steps(steps: Steps[T], timeout: float | None) -> T:
    """At the timeout, puts and gets are aborted and other operations cancelled."""
    time_left = countdown(timeout)
    try:
        while True:
            next(steps)._wait_or_abort(time_left())
    except StopIteration as end:
        return cast(T, end.value)


async def run_steps_async(steps: Steps[T]) -> T:
    try:
        while True:
            await next(steps)
    except StopIteration as end:
        return cast(T, end.value)
