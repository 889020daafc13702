"""The part of Context that tells how it is configured and what it is doing."""

import itertools
import json
import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, cast

from . import _core
from ._errors import InvalidError
from ._types import Component, Parameter


class Inspection:
    _open_handle: object | None  # None once the context has closed

    @property
    def _handle(self) -> object:
        if (handle := self._open_handle) is None:
            raise InvalidError("the context is closed")
        return handle

    def _rows(self, row_at: Callable[[object, int], tuple[Any, ...] | None]) -> Iterator[list[Any]]:
        for row in itertools.takewhile(bool, map(partial(row_at, self._handle), itertools.count())):
            yield [os.fsdecode(field) if isinstance(field, bytes) else field for field in row or ()]

    def components(self) -> list[Component]:
        """Returns every plugin that was found, selected or not. Those of one framework come by falling priority."""
        return [Component(*row) for row in self._rows(_core.component)]

    @cached_property
    def _accelerators(self) -> list[Component]:
        return [found for found in self.components() if found.framework == "accelerator"]

    def parameters(self) -> dict[str, Parameter]:
        """Returns every parameter by name, with the value that is in effect."""
        return {row[0]: Parameter(*row) for row in self._rows(_core.parameter)}

    def parameter_files(self) -> list[str]:
        """Returns the paths of the parameter files that were read."""
        return [row[0] for row in self._rows(_core.parameter_file)]

    def counters(self) -> dict[str, int]:
        """Returns the current value of every counter by name. `mcax info` says what each one counts."""
        return {name: count for name, count in self._rows(_core.counter)}

    def report(self) -> dict[str, Any]:
        """Returns the library's JSON report, parsed: peers, regions, unfinished operations, queued tags and more.

        It holds no secret. Any thread may call it while others wait, and also after a close has timed out.
        """
        return cast(dict[str, Any], json.loads(_core.report(self._handle, "json")))

    def prometheus_text(self) -> str:
        """Returns the report in Prometheus's text format, for a /metrics page."""
        return _core.report(self._handle, "prometheus")
