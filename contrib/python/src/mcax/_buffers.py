"""Finds the address and size of arrays and tensors, without copying them."""

import array
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn, TypeAlias

from . import _core
from ._errors import InvalidError, UnsupportedError
from ._types import Buffer, Integers, Stream

if TYPE_CHECKING:
    from ._context import Context

# How a buffer is passed to _core: an object that keeps the memory alive, its address, and its size in bytes.
BufferRef: TypeAlias = tuple[object, int, int]

_NOT_CONTIGUOUS = "is not contiguous in C order; pass a contiguous buffer, or address its parts as pages or spans"
_OF_OBJECTS = "holds Python objects, which mean nothing in another process"
_READ_ONLY = "is read-only; use a writable one"
_INTEGER_FORMATS = {order + kind for order in ("", "@", "=", "<") for kind in "bhilqnBHILQN"}

# DLPack's device types. The CPU can reach plain memory, CUDA's and ROCm's pinned memory, and CUDA's managed memory.
_CUDA = 2
_CPU_ACCESSIBLE = {1, 3, 11, 13}
_DEVICE_NAMES = {_CUDA: "CUDA", 4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 14: "oneAPI"}


def _reject(buffer: Buffer, argument: str, fault: str) -> NoReturn:
    raise InvalidError(f"`{argument}` ({type(buffer).__name__}) {fault}")


def _is_contiguous(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> bool:
    if strides is None or 0 in shape:
        return True
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent > 1 and stride != step:
            return False
        step *= extent
    return True


def _add_stream_dependency(buffer: Buffer, done: object) -> None:
    """Makes later operations on `done` wait for the CUDA stream that the buffer's interface names, if any."""
    stream = None
    with suppress(Exception):  # PyTorch raises for dtypes that __cuda_array_interface__ cannot describe
        stream = buffer.__cuda_array_interface__["stream"]
    if done and stream:
        _core.after_stream(done, stream)


def _require_accelerator(context: "Context", buffer: Buffer, argument: str, device: int) -> None:
    """Raises UnsupportedError unless a selected accelerator component supports the device.

    The library treats any pointer that its accelerator does not recognise as host memory, and the CPU would fault on
    it.
    """
    accelerators = context._accelerators
    if any(not found.unused_because and (found.name != "cuda" or device == _CUDA) for found in accelerators):
        return
    reasons = [f"{found.name}: {found.unused_because or 'it knows only CUDA memory'}" for found in accelerators]
    raise UnsupportedError(
        f"`{argument}` ({type(buffer).__name__}) is on a {_DEVICE_NAMES.get(device, f'type {device}')} device, and no "
        f"accelerator is selected for that ({'; '.join(reasons) or 'none is installed'}); "
        "copy it to the CPU; for CUDA, install a driver and do not set the parameter accelerator"
    )


def _inspect_tensor(context: "Context", tensor: Buffer, argument: str) -> tuple[BufferRef, bool, bool]:
    if hasattr(tensor, "is_neg") and tensor.is_neg():
        _reject(tensor, argument, "is a negated view, so its bytes have the wrong sign; use its resolve_neg()")
    capsule = tensor.__dlpack__()
    device, address, bits, raw_shape, raw_strides = _core.describe_tensor(capsule)
    shape = array.array("q", raw_shape)
    if device not in _CPU_ACCESSIBLE and 0 not in shape:
        _require_accelerator(context, tensor, argument, device)
    strides = None if raw_strides is None else array.array("q", raw_strides)
    return (capsule, address, (math.prod(shape) * bits + 7) // 8), _is_contiguous(shape, strides, 1), False


def _inspect_cuda_array(context: "Context", cuda_array: Buffer, argument: str) -> tuple[BufferRef, bool, bool]:
    interface = cuda_array.__cuda_array_interface__
    (address, is_read_only), shape = interface["data"], interface["shape"]
    if "O" in interface["typestr"]:
        _reject(cuda_array, argument, _OF_OBJECTS)
    if 0 not in shape:
        _require_accelerator(context, cuda_array, argument, _CUDA)
    item_size = int(re.findall(r"\d+", interface["typestr"])[0])
    ref = cuda_array, address, math.prod(shape) * item_size
    return ref, _is_contiguous(shape, interface.get("strides"), item_size), is_read_only


def _inspect(context: "Context", buffer: Buffer, argument: str, writable: bool) -> tuple[BufferRef, bool, bool]:
    """The slow path, for what plain_buffer_ref declined. Returns (reference, is contiguous, is read-only)."""
    try:
        view = memoryview(buffer)
    except ValueError as error:
        _reject(buffer, argument, f"does not export its bytes ({error}); use a view of it with an integer type")
    except (TypeError, BufferError):
        if hasattr(buffer, "__dlpack__"):
            return _inspect_tensor(context, buffer, argument)
        if hasattr(buffer, "__cuda_array_interface__"):
            return _inspect_cuda_array(context, buffer, argument)
        kind = type(buffer).__name__
        raise TypeError(f"`{argument}` ({kind}) has no buffer protocol, DLPack or __cuda_array_interface__") from None
    if not view.c_contiguous:
        _reject(buffer, argument, _NOT_CONTIGUOUS)
    _reject(buffer, argument, _READ_ONLY if writable and view.readonly else _OF_OBJECTS)


def buffer_ref(context: "Context", buffer: Buffer, argument: str, writable: bool, done: object = None) -> BufferRef:
    """Returns the reference by which _core takes `buffer`, or raises if the buffer cannot be used.

    `argument` is the parameter's name, for error messages. If the buffer names a CUDA stream, later operations on the
    completion `done` wait for that stream.
    """
    if ref := _core.plain_buffer_ref(buffer, writable):
        return ref
    ref, is_contiguous, is_read_only = _inspect(context, buffer, argument, writable)
    if not is_contiguous:
        _reject(buffer, argument, _NOT_CONTIGUOUS)
    if writable and is_read_only:
        _reject(buffer, argument, _READ_ONLY)
    _add_stream_dependency(buffer, done)
    return ref


def integer_view(values: Integers, argument: str) -> memoryview:
    """Returns page ids, offsets or sizes as a one-dimensional view. `argument` names them in error messages."""
    if isinstance(values, list | tuple | range):
        values = array.array("q", values)
    exporter = values.__array__() if hasattr(values, "__array__") else values
    try:
        view = memoryview(exporter)
    except TypeError:
        raise TypeError(f"`{argument}` ({type(values).__name__}) must be a list or an array of integers") from None
    if view.ndim != 1 or (len(view) > 0 and view.format not in _INTEGER_FORMATS):
        _reject(values, argument, "must be a flat array of integers in this machine's byte order")
    return view


def stream_handle(stream: Stream) -> int:
    """Returns the CUstream of a stream object from cuda.core, PyTorch or CuPy, or of a plain integer."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    return int(stream.ptr if hasattr(stream, "ptr") else stream)
