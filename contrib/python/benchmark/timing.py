"""How the benchmarks take their times."""

import statistics
import time
from collections.abc import Callable


def time_alternately(rounds: int, *cases: Callable[[], object]) -> list[float]:
    """Returns each case's median time in microseconds. One extra round warms up, and is not counted."""
    times: list[list[float]] = [[] for _ in cases]
    for turn in range(rounds + 1):
        for case, spent in list(zip(cases, times, strict=True))[:: 1 if turn % 2 else -1]:
            began = time.perf_counter()
            case()
            spent.append((time.perf_counter() - began) * 1e6)
    return [statistics.median(spent[1:]) for spent in times]
