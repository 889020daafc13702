"""Ranges: the memory of many buffers, found once and then used for any number of regions and operations."""

import array
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

from . import _core, _torch
from ._batches import Layout
from ._buffers import contiguous_view_of, follow_stream, is_collection, named_buffers
from ._types import Buffers
from ._view import StreamSource, View

if TYPE_CHECKING:
    from ._context import Context

# The rights of a region, as in mcax.h.
READ, WRITE = 1, 2


class Ranges:
    """The ranges of a region, in order. Offsets in the region run through them with no gaps."""

    __slots__ = ("keepalives", "table", "size", "common_size", "read_only_name", "streams", "__weakref__")

    def __init__(self) -> None:
        self.keepalives: list[object] = []
        self.table = array.array("Q")  # the address and size of each, as in an array of mcax_range_t
        self.size = 0
        self.common_size = 0  # the size that all of them have, or 0 if they differ
        self.read_only_name: str | None = None  # of a buffer that must not be written
        self.streams: dict[Hashable, tuple[StreamSource, int]] = {}  # each with an address on its GPU

    @classmethod
    def of(cls, context: "Context", buffers: Buffers, argument: str, writable: bool) -> "Ranges":
        """Takes a contiguous buffer, or a list, tuple or dict of them."""
        ranges = cls()
        if is_collection(buffers) and ranges._take_plain_tensors(context, buffers, argument):
            return ranges
        for name, buffer in named_buffers(buffers, argument):
            if ref := _core.plain_buffer_ref(buffer, True):
                ranges.add(*ref)
            else:
                ranges.add_view(contiguous_view_of(context, buffer, name, writable), name)
        return ranges

    def _take_plain_tensors(self, context: "Context", buffers: Buffers, argument: str) -> bool:
        """Fills these empty ranges from PyTorch's tensors, several times faster than one by one, or returns False."""
        tensors = list(buffers.values()) if isinstance(buffers, Mapping) else buffers
        if not (plain := _torch.describe_plain(tensors)):
            return False
        for index in plain.one_of_each_gpu:
            name = list(buffers)[index] if isinstance(buffers, Mapping) else index
            self._add_stream(contiguous_view_of(context, tensors[index], f"{argument}[{name!r}]", writable=False))
        words = 2 * plain.sizes
        words[::2] = plain.addresses
        words[1::2] = plain.sizes
        self.keepalives.append(plain.keepalive)
        self.table.fromlist(words)
        self.size = sum(plain.sizes)
        self.common_size = plain.sizes[0] if len(set(plain.sizes)) == 1 else 0
        return True

    def _add_stream(self, view: View) -> None:
        if view.stream:
            self.streams.setdefault(view.stream.key, (view.stream, view.gpu_address))

    @property
    def layout(self) -> Layout:
        return Layout(self.size, len(self.table) // 2, self.common_size)

    def add(self, keepalive: object, address: int, size: int) -> int:
        """Appends a range, and returns its offset."""
        self.common_size = size if not self.keepalives or size == self.common_size else 0
        self.keepalives.append(keepalive)
        self.table.extend((address, size))
        self.size += size
        return self.size - size

    def add_view(self, view: View, name: str) -> int:
        """Appends the bytes from a view's first element to its last, and returns their offset."""
        if view.is_read_only:
            self.read_only_name = name
        self._add_stream(view)
        return self.add(view.keepalive, view.address, view.extent)

    def follow_streams(self, done: object) -> None:
        for source, address in self.streams.values():
            follow_stream(done, source, address)

    def register(self, context: "Context", access: int, is_temporary: bool = False) -> object:
        """Returns the capsule of a new region. A temporary one is deregistered when its capsule is collected."""
        return _core.register(context._handle, self, self.table.tobytes(), access, is_temporary, object())
