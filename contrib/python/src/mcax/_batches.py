"""Turns page ids, offsets and strides into the spans and strides of a batch, and checks them."""

import array
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from . import _core
from ._arguments import as_unsigned, counted
from ._buffers import integer_view
from ._errors import DeniedError, InvalidError
from ._types import HeadSlice, Integers, Stride

# An array of mcax_span_t, and an array of the mcax_stride_t that repeat them.
Batch: TypeAlias = tuple[bytes, bytes]

_SIDES = ("local", "remote")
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
    """Returns spans or strides as a C array. Only strides come from the caller unchecked."""
    words = array.array("Q")
    for triple in triples:
        try:
            first, second, third = triple
            words.extend((first, second, third))
        except (OverflowError, TypeError, ValueError):
            raise InvalidError(
                f"each of `strides` must be three integers from 0 to 2**64 - 1, (count, local step, remote step), not "
                f"{triple}"
            ) from None
    return words.tobytes()


def _columns(**columns: Integers) -> list[memoryview]:
    views = [integer_view(values, argument) for argument, values in columns.items()]
    if any(len(view) != len(views[0]) for view in views):
        lengths = ", ".join(f"`{argument}` has {len(view)}" for argument, view in zip(columns, views, strict=True))
        raise InvalidError(f"the arrays must have the same number of entries, but {lengths}")
    return views


def _entry(column: memoryview, index: int) -> int:
    return int.from_bytes(column[index : index + 1].tobytes(), "little", signed=column.format[-1].islower())


def of_block(size: int, remote: Layout, offset: int, argument: str) -> Batch:
    """All `size` bytes of the local side, whose parameter is named `argument`, at `offset` in the region."""
    if offset + size > remote.size:
        raise DeniedError(
            f"`{argument}` has {counted(size, 'byte')}, which at `offset` {offset} would pass the end of the region of "
            f"{counted(remote.size, 'byte')}"
        )
    return pack([(0, offset, size)]), b""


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
    if hasattr(sizes, "__len__") and getattr(sizes, "ndim", 1) != 0:
        *offsets, size = _columns(local_offsets=local_offsets, remote_offsets=remote_offsets, sizes=sizes)
    else:
        offsets = _columns(local_offsets=local_offsets, remote_offsets=remote_offsets)
        size = as_unsigned(sizes, "sizes")
    extent = size if isinstance(size, int) else 0
    sides = [_Side(unit=1, extent=extent, limit=layout.size, start=0) for layout in (local, remote)]
    spans, outside = _core.build_spans(offsets[0], offsets[1], size, *sides)
    if outside:
        index, side = outside
        raise DeniedError(
            f"`{_SIDES[side]}_offsets[{index}]` lies outside {_PLACES[side]} of "
            f"{counted((local, remote)[side].size, 'byte')}: it has the offset "
            f"{_entry(offsets[side], index)} and the size {size if isinstance(size, int) else _entry(size, index)}"
        )
    return spans, pack(strides)


def _layers(layout: Layout, chosen: range | None, side: int) -> range:
    argument, everything = f"{_SIDES[side]}_layers", range(layout.buffer_count)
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
        raise DeniedError(f"`{argument}` is {chosen}, but {_PLACES[side]} has {counted(layout.buffer_count, 'layer')}")
    return chosen


def _head_bytes(heads: HeadSlice, page_bytes: int) -> int:
    if not isinstance(heads, HeadSlice):
        raise TypeError(
            f"`heads` must be a HeadSlice, not {type(heads).__name__}; pass mcax.HeadSlice(count=..., local_heads=..., "
            "remote_heads=..., rows=..., remote_start=...)"
        )
    head_bytes, rest = divmod(page_bytes, heads.rows * heads.local_heads)
    if rest:
        raise InvalidError(
            f"`page_bytes` is {page_bytes}, the size of a local page, which does not divide into "
            f"{counted(heads.rows, 'row')} of {counted(heads.local_heads, 'head')}"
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
    page_bytes = as_unsigned(page_bytes, "page_bytes")
    if page_bytes < 1:
        raise InvalidError(f"`page_bytes` must be 1 or more, not {page_bytes}")
    ours, theirs = _layers(local, local_layers, side=0), _layers(remote, remote_layers, side=1)
    if len(ours) != len(theirs):
        raise InvalidError(
            f"the local side has {counted(len(ours), 'layer')} and the remote {len(theirs)}; pass a buffer for each "
            "layer, or choose as many on each side with `local_layers` and `remote_layers`"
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

    for side, (layout, page) in enumerate(((local, page_bytes), (remote, remote_page))):
        # One flat buffer may end in a part of a page.
        if layout.buffer_size % page and (heads is not None or layout.buffer_count > 1):
            origin = "`heads` and `page_bytes` imply" if side and heads else "`page_bytes` gives"
            raise InvalidError(
                f"a layer of {_PLACES[side]} has {counted(layout.buffer_size, 'byte')}, which is not a whole number of "
                f"the pages of {page} bytes that {origin}; `page_bytes` is the size of one local page of one layer, "
                "and `heads` must give each side's number of heads if those differ"
            )

    sides = (
        _Side(unit=page_bytes, extent=page_bytes, limit=local.buffer_size, start=local_start),
        _Side(unit=remote_page, extent=remote_page, limit=remote.buffer_size, start=remote_start),
    )
    spans, outside = _core.build_spans(ids[0], ids[1], size, *sides)
    if outside:
        index, side = outside
        page, layer_size = sides[side].unit, sides[side].limit
        raise DeniedError(
            f"`{_SIDES[side]}_ids[{index}]` lies outside {_PLACES[side]}: its page id is {_entry(ids[side], index)}, "
            f"and a layer there has {counted(layer_size // page, 'page')} of {counted(page, 'byte')}"
        )
    return spans, pack(strides) if strides else b""
