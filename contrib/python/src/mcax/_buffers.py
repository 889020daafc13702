"""Finds the memory of arrays and tensors, without copying them, and the CUDA streams that work on it."""

import array
import ctypes
import errno
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _core, _torch
from ._arguments import as_int
from ._errors import InvalidError, UnsupportedError
from ._types import Buffer, Buffers, Integers, Stream
from ._view import (
    CPU_ACCESSIBLE,
    CUDA,
    CUDA_MANAGED,
    CUDA_PINNED,
    DEVICE_NAMES,
    StreamSource,
    View,
    contiguous_strides,
    reject,
)

if TYPE_CHECKING:
    from ._context import Context

# How a buffer is passed to _core: an object that keeps the memory alive, its address, and its size in bytes.
BufferRef: TypeAlias = tuple[object, int, int]

_NOT_CONTIGUOUS = (
    "is not contiguous in C order, and this call moves only bytes; pass a contiguous buffer, address its parts as "
    "pages or spans, or use send_object or publish, which carry the layout"
)
_OF_OBJECTS = "holds Python objects, which mean nothing in another process"
_NOT_A_MASK = "pass the indexes that a mask selects, as numpy.flatnonzero gives them"
READ_ONLY = "is read-only; use a writable one"
_INTEGER_FORMATS = {order + kind for order in ("", "@", "=", "<") for kind in "bhilqnBHILQN"}

# CU_STREAM_LEGACY, which is also DLPack's number for that stream.
_LEGACY_STREAM = 1
# The names of the kinds of number, by their codes in the struct module, in an array interface and in DLPack.
_FORMAT_KINDS = {"bhilqn": "int", "BHILQN": "uint", "efd": "float", "?": "bool"}
_TYPESTR_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex", "b": "bool"}
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


def _dtype_name(kind: str | None, bits: int, otherwise: str) -> str:
    return otherwise if kind is None else kind if kind == "bool" else f"{kind}{bits}"


def _view_of_memory(buffer: Buffer, argument: str, memory: memoryview) -> View:
    if (address := _core.view_address(memory)) is None or memory.suboffsets:
        reject(buffer, argument, _OF_OBJECTS if address is None else _NOT_CONTIGUOUS)
    code = memory.format.lstrip("@=<")
    kinds = [kind for codes, kind in _FORMAT_KINDS.items() if len(code) == 1 and code in codes]
    kind = "complex" if code in ("Zf", "Zd") else kinds[0] if kinds else None
    dtype = _dtype_name(kind, 8 * memory.itemsize, code)
    return View(memory, address, memory.shape or (), memory.strides or (), memory.itemsize, dtype, memory.readonly)


def _named_stream(buffer: Buffer) -> int | None:
    """Returns the stream that the buffer's __cuda_array_interface__ names now, if it has both."""
    with suppress(Exception):  # the property may raise for a type that the interface cannot describe
        return int(buffer.__cuda_array_interface__["stream"])
    return None


def _export_for_legacy_stream(buffer: Buffer) -> int:
    """Has a DLPack producer make the legacy default stream wait for its own, and returns the legacy stream."""
    if hasattr(buffer, "__dlpack_device__"):
        buffer.__dlpack__(stream=_LEGACY_STREAM)
    return _LEGACY_STREAM


def _view_of_dlpack(buffer: Buffer, argument: str) -> View:
    try:
        capsule = buffer.__dlpack__()
    except (BufferError, RuntimeError, TypeError) as error:
        reject(buffer, argument, f"refuses to export its memory through DLPack: {error}")
    device, index, address, type_code, bits, raw_shape, raw_strides = _core.describe_tensor(capsule)
    shape, steps = tuple(array.array("q", raw_shape)), array.array("q", raw_strides or b"")
    item_size, strides = bits // 8, [step * (bits // 8) for step in steps]
    if bits % 8:  # the elements are packed, so they can be described only as a row of bytes
        if steps and not View(None, 0, shape, steps, 1, "").is_contiguous:
            reject(buffer, argument, f"has elements of {bits} bits and is not contiguous; pass a contiguous copy")
        shape, item_size, strides = ((math.prod(shape) * bits + 7) // 8,), 1, [1]
    stream = None
    if device in (CUDA, CUDA_MANAGED):
        named = _named_stream(buffer)
        stream = StreamSource(
            (type(buffer), index, named), partial(_named_stream if named else _export_for_legacy_stream, buffer)
        )
    dtype = _dtype_name(_DLPACK_KINDS.get(type_code), bits, f"DLPack type {type_code} of {bits} bits")
    strides = strides or contiguous_strides(shape, item_size)
    return View(capsule, address, shape, strides, item_size, dtype, False, device, stream)


def _view_of_cuda_array(buffer: Buffer, argument: str) -> View:
    interface = buffer.__cuda_array_interface__
    (address, is_read_only), typestr = interface["data"], interface["typestr"]
    address, shape = int(address), tuple(map(int, interface["shape"]))
    if "O" in typestr:
        reject(buffer, argument, _OF_OBJECTS)
    item_size = int(re.findall(r"\d+", typestr)[0])
    strides = list(map(int, interface.get("strides") or ())) or contiguous_strides(shape, item_size)
    dtype = _dtype_name(None if typestr[0] == ">" else _TYPESTR_KINDS.get(typestr[1]), 8 * item_size, typestr)
    # The interface names no device, and a default stream has the same number on each, so it cannot be a key.
    named = interface.get("stream")
    key = (type(buffer), named, address if named in (1, 2) else None)
    stream = StreamSource(key, partial(_named_stream, buffer))
    return View(buffer, address, shape, strides, item_size, dtype, is_read_only, CUDA, stream, may_be_pinned=True)


def _remedy_for(value: object, argument: str) -> str:
    """Says what to pass in place of a value that is not a buffer."""
    if argument.startswith("state_dict["):
        return "pass a flat dict of tensors, such as model.state_dict(), and send other values with send_object"
    if isinstance(value, str):
        return "pass its encode()"
    if is_collection(value) and argument.endswith("]"):
        return "pass one flat list of buffers, such as [half for layer in layers for half in layer]"
    if is_collection(value):
        return "pass one array or tensor, or use send_object"
    if isinstance(value, Iterable):
        return "if it yields buffers and the call takes several, pass list() of it"
    return "pass an array, a tensor or bytes, such as region.key.encode(), or use send_object"


def _view_of(buffer: Buffer, argument: str) -> View:
    if _torch.is_tensor(buffer):
        return _torch.view_of(buffer, argument)
    try:
        memory = memoryview(buffer)
    except ValueError as error:
        reject(buffer, argument, f"does not export its bytes ({error}); use a view of it with an integer type")
    except (TypeError, BufferError):
        if hasattr(buffer, "__dlpack__"):
            return _view_of_dlpack(buffer, argument)
        if hasattr(buffer, "__cuda_array_interface__"):
            return _view_of_cuda_array(buffer, argument)
        raise TypeError(
            f"`{argument}` ({type(buffer).__name__}) has no buffer protocol, DLPack or __cuda_array_interface__; "
            f"{_remedy_for(buffer, argument)}"
        ) from None
    return _view_of_memory(buffer, argument, memory)


def _why_unclaimed(context: "Context", view: View) -> str | None:
    """Returns why no accelerator takes the view's memory for a device's, or None if one does."""
    accelerators = context._accelerators
    if not any(not found.unused_because and (found.name != "cuda" or view.device == CUDA) for found in accelerators):
        reasons = [f"{found.name}: {found.unused_because or 'it knows only CUDA memory'}" for found in accelerators]
        return (
            f"no accelerator is selected for that ({'; '.join(reasons) or 'none is installed'}); "
            "copy it to the CPU; for CUDA, install a driver and do not set the parameter accelerator"
        )
    try:
        _core.check_gpu_memory(context._handle, view.address)
    except UnsupportedError as error:
        return str(error)
    return None


def _cpu_can_read(address: int) -> bool:
    """The kernel reports a bad address where a read by this process would crash it."""
    reader, writer = os.pipe()
    try:
        return os.write(writer, (ctypes.c_char * 1).from_address(address)) == 1
    except OSError as error:
        if error.errno != errno.EFAULT:
            raise
        return False
    finally:
        os.close(reader)
        os.close(writer)


def view_of(context: "Context", buffer: Buffer, argument: str) -> View:
    """Describes a buffer of any layout, or raises. `argument` is the parameter's name, for error messages.

    Device memory that no accelerator claims is refused, since the library would take it for host memory, and the CPU
    would fault on it.
    """
    view = _view_of(buffer, argument)
    if view.device in CPU_ACCESSIBLE:
        has_unusable_stream = view.stream and _why_unclaimed(context, view._replace(device=CUDA))
        return view._replace(stream=None) if has_unusable_stream else view
    if 0 in view.shape:
        return view._replace(stream=None)
    if reason := _why_unclaimed(context, view):
        if view.may_be_pinned and _cpu_can_read(view.address):
            return view._replace(device=CUDA_PINNED)
        device = DEVICE_NAMES.get(view.device, f"type {view.device}")
        raise UnsupportedError(f"`{argument}` ({type(buffer).__name__}) is on a {device} device, and {reason}")
    return view


def contiguous_view_of(context: "Context", buffer: Buffer, argument: str, writable: bool) -> View:
    view = view_of(context, buffer, argument)
    if not view.is_contiguous:
        reject(buffer, argument, _NOT_CONTIGUOUS)
    if writable and view.is_read_only:
        reject(buffer, argument, READ_ONLY)
    return view


def follow_stream(done: object, source: StreamSource, address: int) -> None:
    """Makes later operations on the completion wait for the work now on the stream. `address` tells its GPU."""
    if (stream := source.current()) is not None:
        _core.after_stream(done, stream, address)


def buffer_ref(context: "Context", buffer: Buffer, argument: str, writable: bool, done: object) -> BufferRef:
    """Returns the reference by which _core takes a contiguous buffer, or raises if the buffer cannot be used.

    Later operations on the completion `done` follow the buffer's CUDA stream, unless `done` is None.
    """
    if ref := _core.plain_buffer_ref(buffer, writable):
        return ref
    view = contiguous_view_of(context, buffer, argument, writable)
    if done and view.stream:
        follow_stream(done, view.stream, view.gpu_address)
    return view.keepalive, view.address, view.extent


def is_collection(buffers: Buffers) -> bool:
    return isinstance(buffers, (list, tuple, Mapping))


def named_buffers(buffers: Buffers, argument: str) -> Iterator[tuple[str, Buffer]]:
    """Yields the buffers of a collection in order, or a single buffer, each with its name for error messages."""
    if not is_collection(buffers):
        yield argument, buffers
        return
    for index, buffer in buffers.items() if isinstance(buffers, Mapping) else enumerate(buffers):
        yield f"{argument}[{index!r}]", buffer


def integer_view(values: Integers, argument: str) -> memoryview:
    """Returns page ids, offsets or sizes as a one-dimensional view. `argument` names them in error messages."""
    exporter: Any = values
    if isinstance(values, list | tuple | range):
        if values and isinstance(values[0], bool):
            raise TypeError(f"`{argument}[0]` must be an integer, not bool; {_NOT_A_MASK}")
        try:
            exporter = array.array("q", values)
        except TypeError:
            for index, value in enumerate(values):
                as_int(value, f"{argument}[{index}]")
            raise
        except OverflowError:
            raise InvalidError(f"`{argument}` has {max(values, key=abs)}, which does not fit 64 bits") from None
    elif hasattr(values, "__array__"):
        exporter = values.__array__()
    try:
        view = memoryview(exporter)
    except TypeError:
        raise TypeError(f"`{argument}` ({type(values).__name__}) must be a list or an array of integers") from None
    if view.ndim != 1:
        reject(values, argument, f"must be a flat array of integers, but has the shape {view.shape}; use reshape(-1)")
    if len(view) > 0 and view.format not in _INTEGER_FORMATS:
        kind = getattr(exporter, "dtype", view.format)
        fault = f"must be a flat array of integers in this machine's byte order, but has the type {kind}"
        reject(values, argument, f"{fault}; {_NOT_A_MASK if view.format == '?' else 'convert it to int64'}")
    return view


def stream_handle(stream: Stream) -> int:
    """Returns the CUstream of a stream object from cuda.core, PyTorch or CuPy, or of a plain integer."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    return int(stream.ptr if hasattr(stream, "ptr") else stream)
