"""Turns page ids, offsets and strides into the spans and strides of a batch, and checks them."""

import array
import operator
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from . import _core
from ._buffers import integer_view
from ._errors import DeniedError, InvalidError
from ._types import HeadSlice, Integers, Stride

# An array of mcax_span_t, and an array of the mcax_stride_t that repeat them.
Batch: TypeAlias = tuple[bytes, bytes]

_PLACES = ("the local buffer", "the region")


class Layout(NamedTuple):
    """One side of an operation: its size, the number of its buffers, and the size that all of those have, or 0."""

    size: int
    buffer_count: int
    buffer_size: int


class _Side(NamedTuple):
    """How _core.build_spans checks the entries of one side's list, and turns them into offsets."""

    unit: int
    """The bytes from one entry's value to the next: the size of a page, or 1 for offsets."""
    extent: int
    """The bytes from there that must lie within `limit`."""
    limit: int
    start: int
    """What is added to each offset after the check."""


def pack(triples: Iterable[tuple[int, int, int]]) -> bytes:
    """Returns spans or strides as a C array."""
    words = array.array("Q")
    for triple in triples:
        try:
            first, second, third = triple
            words.extend((first, second, third))
        except (OverflowError, TypeError, ValueError):
            raise InvalidError(f"a span or stride must be three numbers from 0 to 2**64 - 1, not {triple}") from None
    return words.tobytes()


def _columns(**columns: Integers) -> list[memoryview]:
    views = [integer_view(values, argument) for argument, values in columns.items()]
    if any(len(view) != len(views[0]) for view in views):
        lengths = ", ".join(f"`{argument}` has {len(view)}" for argument, view in zip(columns, views, strict=True))
        raise InvalidError(f"the arrays must have the same number of entries, but {lengths}")
    return views


def _entry(column: memoryview, index: int) -> int:
    return int.from_bytes(column[index : index + 1].tobytes(), "little", signed=column.format[-1].islower())


def of_spans(
    local: Layout,
    remote: Layout,
    local_offsets: Integers,
    remote_offsets: Integers,
    sizes: Integers | int,
    strides: Iterable[Stride],
) -> Batch:
    """The library checks where the repeats lie."""
    size: memoryview | int
    if hasattr(sizes, "__len__"):
        *offsets, size = _columns(local_offsets=local_offsets, remote_offsets=remote_offsets, sizes=sizes)
    else:
        offsets, size = _columns(local_offsets=local_offsets, remote_offsets=remote_offsets), operator.index(sizes)
    extent = size if isinstance(size, int) else 0
    sides = [_Side(unit=1, extent=extent, limit=layout.size, start=0) for layout in (local, remote)]
    spans, outside = _core.build_spans(offsets[0], offsets[1], size, *sides)
    if outside:
        index, side = outside
        raise DeniedError(
            f"entry {index} lies outside {_PLACES[side]} of {(local, remote)[side].size} bytes: it has the offset "
            f"{_entry(offsets[side], index)} and the size {size if isinstance(size, int) else _entry(size, index)}"
        )
    return spans, pack(strides)


def _layers(layout: Layout, chosen: range | None, side: int) -> range:
    argument, everything = ("local_layers", "remote_layers")[side], range(layout.buffer_count)
    if layout.buffer_size * layout.buffer_count != layout.size:
        raise InvalidError(
            f"{_PLACES[side]} consists of buffers of different sizes, so they are not layers with the same pages; "
            "register the layers of each size as a region of their own, or use spans"
        )
    if chosen is None:
        return everything
    if not isinstance(chosen, range) or chosen.step < 0:
        raise InvalidError(f"`{argument}` must be an ascending range, not {chosen!r}")
    if chosen and (chosen[0] < 0 or chosen[-1] >= layout.buffer_count):
        raise DeniedError(f"`{argument}` is {chosen}, but {_PLACES[side]} has {layout.buffer_count} layers")
    return chosen


def _head_bytes(heads: HeadSlice, page_bytes: int) -> int:
    if (
        min(heads.rows, heads.count) < 1
        or not 0 <= heads.local_start <= heads.local_heads - heads.count
        or not 0 <= heads.remote_start <= heads.remote_heads - heads.count
    ):
        raise InvalidError(
            f"{heads} must have 1 or more rows and heads, and its heads must lie within both sides' rows"
        )
    head_bytes, rest = divmod(page_bytes, heads.rows * heads.local_heads)
    if rest:
        raise InvalidError(
            f"`page_bytes` is {page_bytes}, the size of a local page, which does not divide into {heads.rows} rows of "
            f"{heads.local_heads} heads"
        )
    return head_bytes


def of_pages(
    local: Layout,
    remote: Layout,
    local_ids: Integers,
    remote_ids: Integers,
    page_bytes: int,
    heads: HeadSlice | None,
    local_layers: range | None,
    remote_layers: range | None,
) -> Batch:
    """There is one span for each page. One stride repeats the spans through the layers, and one through the rows."""
    ids = _columns(local_ids=local_ids, remote_ids=remote_ids)
    page_bytes = operator.index(page_bytes)
    if page_bytes < 1:
        raise InvalidError(f"`page_bytes` must be 1 or more, not {page_bytes}")
    ours, theirs = _layers(local, local_layers, side=0), _layers(remote, remote_layers, side=1)
    if len(ours) != len(theirs):
        raise InvalidError(
            f"the local side has {len(ours)} layers and the remote {len(theirs)}; pass a buffer for each layer, or "
            "choose as many on each side with `local_layers` and `remote_layers`"
        )
    strides = []
    if len(ours) != 1:
        strides.append((len(ours), ours.step * local.buffer_size, theirs.step * remote.buffer_size))
    local_start, remote_start = (ours.start * local.buffer_size, theirs.start * remote.buffer_size) if ours else (0, 0)

    size = remote_page = page_bytes
    if heads is not None:
        head = _head_bytes(heads, page_bytes)
        size, remote_page = heads.count * head, heads.rows * heads.remote_heads * head
        local_start += heads.local_start * head
        remote_start += heads.remote_start * head
        if heads.count == heads.local_heads == heads.remote_heads:
            size = page_bytes
        elif heads.rows > 1:
            strides.append((heads.rows, heads.local_heads * head, heads.remote_heads * head))

    sides = (
        _Side(unit=page_bytes, extent=page_bytes, limit=local.buffer_size, start=local_start),
        _Side(unit=remote_page, extent=remote_page, limit=remote.buffer_size, start=remote_start),
    )
    spans, outside = _core.build_spans(ids[0], ids[1], size, *sides)
    if outside:
        index, side = outside
        page, layer_size = sides[side].unit, sides[side].limit
        raise DeniedError(
            f"entry {index} lies outside {_PLACES[side]}: its page id is {_entry(ids[side], index)}, and a layer there "
            f"has {layer_size // page} pages of {page} bytes"
        )
    return spans, pack(strides) if strides else b""
