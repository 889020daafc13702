"""Publishing named tensors, and reading them by name.

A published region begins with a catalog, and the tensors' memory follows as it is. The catalog is a header, which has a
magic string and a length, and then that many bytes of JSON. For each name, it gives the offset of the tensor's first
element from the catalog's end, and its shape, strides, item size and type.
"""

import asyncio
import itertools
import json
import struct
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from . import _batches, _core, _torch
from ._arguments import as_int
from ._batches import Batch
from ._buffers import READ_ONLY, view_of
from ._errors import InvalidError
from ._event_loop import despite_cancellation
from ._ranges import Ranges
from ._steps import Steps, run_steps, run_steps_async
from ._types import Buffer, Shard, Stride, TensorInfo
from ._view import View, contiguous_strides, reject

if TYPE_CHECKING:
    from ._context import Context
    from ._remote import Remote

# The address of each of these views is an offset in the region.
Catalog: TypeAlias = dict[str, View]
# Tensors that have yet to be filled, each with the staging tensor that holds its elements.
_Staged: TypeAlias = list[tuple[Buffer, Buffer]]

_HEADER, _MAGIC = struct.Struct("<8sQ"), b"mcax-sd1"
# How many faults an error message lists.
_FAULTS_SHOWN = 5


def _views_of(context: "Context", state_dict: Mapping[str, Buffer]) -> dict[str, View]:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"`state_dict` ({type(state_dict).__name__}) must map names to tensors, as model.state_dict()")
    views = {}
    for name, tensor in state_dict.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in `state_dict` must be str, but one is {name!r}")
        view = views[name] = view_of(context, tensor, f"state_dict[{name!r}]")
        if any(stride < 0 and length > 1 for length, stride in zip(view.shape, view.strides, strict=True)):
            reject(tensor, f"state_dict[{name!r}]", "has a negative stride; pass a copy of it")
    return views


# ---- The catalog ----


def ranges_to_publish(context: "Context", state_dict: Mapping[str, Buffer]) -> Ranges:
    """Tied tensors share one range."""
    entries, size = {}, 0
    distinct: dict[tuple[int, int], tuple[int, View, str]] = {}
    for name, view in _views_of(context, state_dict).items():
        memory = view.address, view.extent
        if memory not in distinct:
            distinct[memory] = size, view, name
            size += memory[1]
        entries[name] = distinct[memory][0], view.shape, view.strides, view.item_size, view.dtype
    text = json.dumps(entries, separators=(",", ":")).encode()
    ranges = Ranges.of(context, _HEADER.pack(_MAGIC, len(text)) + text, "catalog", writable=False)
    for _, view, name in distinct.values():
        ranges.add_view(view, f"state_dict[{name!r}]")
    return ranges


def _parse_catalog(text: bytearray) -> Catalog:
    start, catalog = _HEADER.size + len(text), {}
    try:
        for name, (offset, shape, strides, item_size, dtype) in json.loads(text).items():
            if len(shape) != len(strides) or any(
                type(each) is not int for each in (offset, item_size, *shape, *strides)
            ):
                raise ValueError(f"the entry for {name!r} is malformed")
            steps = [stride for length, stride in zip(shape, strides, strict=True) if length > 1]
            if min(offset, item_size, *shape, *steps) < 0 or not isinstance(dtype, str):
                raise ValueError(f"the entry for {name!r} has a negative number, or no type")
            catalog[name] = View(None, start + offset, tuple(shape), strides, item_size, dtype)
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise InvalidError(f"the region's catalog is damaged ({error}); publish the tensors again") from None
    return catalog


def _read_catalog(remote: "Remote") -> Steps[Catalog]:
    if remote._catalog is None:
        header = bytearray(_HEADER.size)
        if remote.size >= len(header):
            yield remote._context.transfer().get(remote, header)
        magic, length = _HEADER.unpack(header)
        if magic != _MAGIC or length > remote.size - len(header):
            raise InvalidError("the region has no names and shapes; its owner must make it with publish, not register")
        text = bytearray(length)
        yield remote._context.transfer().get(remote, text, len(header))
        remote._catalog = _parse_catalog(text)
    return remote._catalog


def list_tensors(remote: "Remote") -> Steps[dict[str, TensorInfo]]:
    catalog = yield from _read_catalog(remote)
    return {name: TensorInfo(tuple(view.shape), view.dtype) for name, view in catalog.items()}


# ---- Pairing the reader's tensors with published ones ----


def _checked_shard(shard: Shard, argument: str) -> Shard:
    if not isinstance(shard, tuple | list) or len(shard) != len(Shard._fields):
        raise TypeError(f"`{argument}` must be a Shard, not {shard!r}; pass mcax.Shard(dim, start, stop)")
    remedy = "; give all three numbers, for which remote.catalog() has the published shapes"
    return Shard(*(as_int(each, f"{argument}.{name}", remedy) for name, each in zip(Shard._fields, shard, strict=True)))


def _checked_shards(shards: Mapping[str, Shard | None]) -> dict[str, Shard | None]:
    """None stands for the whole tensor."""
    if not isinstance(shards, Mapping):
        raise TypeError(
            f'`shards` ({type(shards).__name__}) must map names to shards, as {{"fc.weight": mcax.Shard(0, 0, 512)}}'
        )
    return {name: None if each is None else _checked_shard(each, f"shards[{name!r}]") for name, each in shards.items()}


def _source_of(name: str, ours: View, catalog: Catalog, shard: Shard | None) -> View | str:
    """Returns the part of the region that fills `ours`, or else why there is none."""
    if (theirs := catalog.get(name)) is None:
        return f"{name!r} is not published"
    if (ours.dtype, ours.item_size) != (theirs.dtype, theirs.item_size):
        return f"{name!r} is {ours.dtype} here, but is published as {theirs.dtype}"
    shape, address = list(theirs.shape), theirs.address
    if shard is not None:
        dim, start, stop = shard
        if not -len(shape) <= dim < len(shape) or not 0 <= start <= stop <= shape[dim]:
            return f"{name!r} is published with the shape {theirs.shape}, which has no {shard}"
        shape[dim], address = stop - start, address + start * theirs.strides[dim]
    if list(ours.shape) != shape:
        what = "is published with" if shard is None else f"its {shard} has"
        return f"{name!r} has the shape {tuple(ours.shape)} here, but {what} the shape {tuple(shape)}"
    return theirs._replace(shape=shape, address=address)


def _pair(views: dict[str, View], catalog: Catalog, shards: Mapping[str, Shard | None]) -> dict[str, View]:
    """Returns the source of each name. Of tied tensors only the last is read, as in PyTorch's load_state_dict."""
    faults = [f"`shards` names {name!r}, which is not in `state_dict`" for name in shards if name not in views]
    by_memory = {}
    for name, ours in views.items():
        source = _source_of(name, ours, catalog, shards.get(name))
        if isinstance(source, str):
            faults.append(source)
        elif 0 not in ours.shape:
            by_memory[ours.address, tuple(ours.shape), tuple(ours.strides)] = name, source
    if faults:
        more = f"; and {len(faults) - _FAULTS_SHOWN} more" if len(faults) > _FAULTS_SHOWN else ""
        raise InvalidError(f"`state_dict` does not fit the published one: {'; '.join(faults[:_FAULTS_SHOWN])}{more}")
    return dict(by_memory.values())


# ---- Reading ----


class _Copy(NamedTuple):
    """A copy between two layouts: a run of bytes that is contiguous in both, and the strides that repeat it."""

    run: int
    strides: list[Stride]


def _plan_copy(ours: View, theirs: View) -> _Copy:
    dimensions = [each for each in zip(ours.shape, ours.strides, theirs.strides, strict=True) if each[0] > 1]
    merged = [(ours.item_size, 1, 1)]  # from the innermost dimension, which is an element's bytes, outwards
    for count, local, remote in sorted(dimensions, key=lambda each: each[1]):
        inner_count, inner_local, inner_remote = merged[-1]
        if (local, remote) == (inner_count * inner_local, inner_count * inner_remote):
            merged[-1] = count * inner_count, inner_local, inner_remote
        else:
            merged.append((count, local, remote))
    return _Copy(merged[0][0], merged[:0:-1])


def _staging_tensor(tensor: Buffer, ours: View, theirs: View) -> Buffer:
    """Returns a new tensor with the published order of dimensions, if `tensor` would be read element by element.

    That is so when only one of the two is transposed. Reading whole runs, and then letting PyTorch or NumPy rearrange
    them, is far faster. Otherwise it returns None.
    """
    if _plan_copy(ours, theirs).run > ours.item_size:
        return None
    order = sorted(range(len(ours.shape)), key=lambda dim: theirs.strides[dim], reverse=True)
    by_dim = dict(zip(order, contiguous_strides([ours.shape[dim] for dim in order], ours.item_size), strict=True))
    staged = ours._replace(strides=[by_dim[dim] for dim in range(len(order))])
    if _plan_copy(staged, theirs).run == ours.item_size:
        return None
    if _torch.is_tensor(tensor):
        return tensor.new_empty_strided(staged.shape, [stride // ours.item_size for stride in staged.strides])
    if isinstance(tensor, getattr(numpy := sys.modules.get("numpy"), "ndarray", ())) and numpy:
        return numpy.ndarray(staged.shape, tensor.dtype, _core.unfilled_bytearray(staged.extent), 0, staged.strides)
    return None


def _copy_staged(pairs: _Staged) -> None:
    for tensor, staged in pairs:
        if _torch.is_tensor(tensor):
            with _torch.module().inference_mode():  # which may write to parameters and to inference tensors alike
                tensor.copy_(staged)
        else:
            tensor[...] = staged


def _batch_of(copy: _Copy, local: int, remote: int) -> Batch:
    """The outer dimensions for which a batch has no stride left become spans."""
    outer, inner = copy.strides[: -_core.MCAX_MAX_STRIDES], copy.strides[-_core.MCAX_MAX_STRIDES :]
    steps = itertools.product(*([(i * ours, i * theirs) for i in range(count)] for count, ours, theirs in outer))
    spans = [
        (local + sum(each[0] for each in step), remote + sum(each[1] for each in step), copy.run) for step in steps
    ]
    return _batches.pack(spans), _batches.pack(inner)


def _read(remote: "Remote", state_dict: Mapping[str, Buffer], shards: Mapping[str, Shard]) -> Steps[_Staged]:
    context = remote._context
    views, checked_shards = _views_of(context, state_dict), _checked_shards(shards)
    for name, view in views.items():
        if view.is_read_only:
            reject(state_dict[name], f"state_dict[{name!r}]", READ_ONLY)
        if view.extent and any(step == 0 and length > 1 for length, step in zip(view.shape, view.strides, strict=True)):
            reject(state_dict[name], f"state_dict[{name!r}]", "is expanded, so its elements overlap; use a clone of it")
    catalog = yield from _read_catalog(remote)

    ranges, batches, staged = Ranges(), [], {}
    for name, theirs in _pair(views, catalog, checked_shards).items():
        ours = views[name]
        if (tensor := _staging_tensor(state_dict[name], ours, theirs)) is not None:
            staged[name], ours = tensor, view_of(context, tensor, name)
        batches.append(_batch_of(_plan_copy(ours, theirs), ranges.add_view(ours, name), theirs.address))
    whole_tensors = b"".join(spans for spans, strides in batches if not strides), b""
    # Earlier kernels may still use the memory that PyTorch gave to a staging tensor, and the caller cannot know that.
    transfer = context.transfer(follow_streams=True if staged else None)
    yield transfer._start_batches(
        remote, [whole_tensors, *(batch for batch in batches if batch[1])], ranges, is_put=False
    )
    return [(state_dict[name], tensor) for name, tensor in staged.items()]


def read(
    remote: "Remote", state_dict: Mapping[str, Buffer], shards: Mapping[str, Shard], timeout: float | None
) -> None:
    _copy_staged(run_steps(_read(remote, state_dict, shards), timeout))


async def read_async(remote: "Remote", state_dict: Mapping[str, Buffer], shards: Mapping[str, Shard]) -> None:
    """A copy on a GPU is only queued, and must go on this thread's stream. One in host memory would block the loop."""
    pairs = await run_steps_async(_read(remote, state_dict, shards))
    _copy_staged([pair for pair in pairs if getattr(pair[0], "is_cuda", False)])
    if on_host := [pair for pair in pairs if not getattr(pair[0], "is_cuda", False)]:
        copying = asyncio.get_running_loop().run_in_executor(None, _copy_staged, on_host)
        await despite_cancellation(lambda: asyncio.shield(copying))
