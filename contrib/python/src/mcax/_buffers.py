"""Finds the bytes of arrays and tensors, without copying them."""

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

# What keeps the bytes alive, their address and their number.
Loan: TypeAlias = tuple[object, int, int]

_NOT_CONTIGUOUS = "is not contiguous in C order; use a contiguous one, or name its parts as pages or spans"
_OF_OBJECTS = "holds Python objects, which mean nothing in another process"
_READ_ONLY = "is read-only; use a writable one"
_INTEGER_FORMATS = {order + kind for order in ("", "@", "=", "<") for kind in "bhilqnBHILQN"}

# DLPack's device types. The CPU can reach plain memory, CUDA's and ROCm's pinned memory, and CUDA's managed memory.
_CUDA = 2
_REACHED_BY_CPU = {1, 3, 11, 13}
_DEVICE_NAMES = {_CUDA: "CUDA", 4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 14: "oneAPI"}


def _refuse(buffer: Buffer, role: str, fault: str) -> NoReturn:
    raise InvalidError(f"`{role}` ({type(buffer).__name__}) {fault}")


def _is_contiguous(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> bool:
    if strides is None or 0 in shape:
        return True
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent > 1 and stride != step:
            return False
        step *= extent
    return True


def _follow_stream(buffer: Buffer, done: object) -> None:
    stream = None
    with suppress(Exception):  # PyTorch raises for the types that the interface lacks
        stream = buffer.__cuda_array_interface__["stream"]
    if done and stream:
        _core.after_stream(done, stream)


def _require_accelerator(context: "Context", buffer: Buffer, role: str, device: int) -> None:
    """The library takes for host memory whatever its accelerator does not know, and the CPU would fault on it."""
    accelerators = context._accelerators
    if any(not found.unused_because and (found.name != "cuda" or device == _CUDA) for found in accelerators):
        return
    reasons = [f"{found.name}: {found.unused_because or 'it knows only CUDA memory'}" for found in accelerators]
    raise UnsupportedError(
        f"`{role}` ({type(buffer).__name__}) is on a {_DEVICE_NAMES.get(device, f'type {device}')} device, and no "
        f"accelerator is selected for that ({'; '.join(reasons) or 'none is installed'}); "
        "copy it to the CPU; for CUDA, install a driver and do not set the parameter accelerator"
    )


def _inspect_tensor(context: "Context", tensor: Buffer, role: str) -> tuple[Loan, bool, bool]:
    if hasattr(tensor, "is_neg") and tensor.is_neg():
        _refuse(tensor, role, "is a view whose sign is not in its bytes; use its resolve_neg()")
    capsule = tensor.__dlpack__()
    device, address, bits, raw_shape, raw_strides = _core.tensor(capsule)
    shape = array.array("q", raw_shape)
    if device not in _REACHED_BY_CPU and 0 not in shape:
        _require_accelerator(context, tensor, role, device)
    strides = None if raw_strides is None else array.array("q", raw_strides)
    return (capsule, address, (math.prod(shape) * bits + 7) // 8), _is_contiguous(shape, strides, 1), False


def _inspect_cuda_array(context: "Context", cuda_array: Buffer, role: str) -> tuple[Loan, bool, bool]:
    interface = cuda_array.__cuda_array_interface__
    (address, is_read_only), shape = interface["data"], interface["shape"]
    if "O" in interface["typestr"]:
        _refuse(cuda_array, role, _OF_OBJECTS)
    if 0 not in shape:
        _require_accelerator(context, cuda_array, role, _CUDA)
    item_size = int(re.findall(r"\d+", interface["typestr"])[0])
    loan = cuda_array, address, math.prod(shape) * item_size
    return loan, _is_contiguous(shape, interface.get("strides"), item_size), is_read_only


def _inspect(context: "Context", buffer: Buffer, role: str, writable: bool) -> tuple[Loan, bool, bool]:
    """For what lend_plain has passed over. Gives the loan, whether it is contiguous, and whether it is read-only."""
    try:
        view = memoryview(buffer)
    except ValueError as error:
        _refuse(buffer, role, f"does not lend its bytes ({error}); use a view of it with an integer type")
    except (TypeError, BufferError):
        if hasattr(buffer, "__dlpack__"):
            return _inspect_tensor(context, buffer, role)
        if hasattr(buffer, "__cuda_array_interface__"):
            return _inspect_cuda_array(context, buffer, role)
        kind = type(buffer).__name__
        raise TypeError(f"`{role}` ({kind}) has no buffer protocol, DLPack or __cuda_array_interface__") from None
    if not view.c_contiguous:
        _refuse(buffer, role, _NOT_CONTIGUOUS)
    _refuse(buffer, role, _READ_ONLY if writable and view.readonly else _OF_OBJECTS)


def lend(context: "Context", buffer: Buffer, role: str, writable: bool, done: object = None) -> Loan:
    """`role` names the argument in a refusal. `done` is made to follow a stream that the buffer names."""
    if loan := _core.lend_plain(buffer, writable):
        return loan
    loan, is_contiguous, is_read_only = _inspect(context, buffer, role, writable)
    if not is_contiguous:
        _refuse(buffer, role, _NOT_CONTIGUOUS)
    if writable and is_read_only:
        _refuse(buffer, role, _READ_ONLY)
    _follow_stream(buffer, done)
    return loan


def integers(values: Integers, role: str) -> memoryview:
    if isinstance(values, list | tuple | range):
        values = array.array("q", values)
    view = memoryview(values.__array__() if hasattr(values, "__array__") else values)
    if view.ndim != 1 or (len(view) > 0 and view.format not in _INTEGER_FORMATS):
        _refuse(values, role, "must be a flat array of integers in this machine's byte order")
    return view


def stream_handle(stream: Stream) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    return int(stream.ptr if hasattr(stream, "ptr") else stream)
