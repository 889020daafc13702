"""Pickles an object without its large arrays and tensors, which are called its parts, and puts it together again."""

import ctypes
import importlib
import io
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from . import _core, _torch
from ._types import Buffer

# Host arrays below this size are always copied into the pickle.
_SMALLEST_PART = 32 << 10
# So are larger ones while they total less than this. Up to there, the copies are faster than the attach and the round
# trips of a read, which an object pays once for all its parts.
_MOST_COPIED = 256 << 10


class _TensorLayout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device_type: str


# What the receiver must allocate for a part: a number of bytes, or a tensor.
Description: TypeAlias = int | _TensorLayout


def allocate(description: Description) -> Buffer:
    """Returns memory for a part. A GPU tensor is put on the calling thread's current device."""
    if isinstance(description, int):
        return _core.unfilled_bytearray(description)
    torch = importlib.import_module("torch")
    dtype, shape, strides, device_type = description
    return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device_type)


# ---- What a pickle refers to ----


def _part(index: int) -> Buffer:
    """Is only ever named. _Unpickler resolves the name to a function that returns the part with this index."""
    raise pickle.UnpicklingError(f"part {index} of this object was sent apart from it; use recv_object")


class _PartReference(NamedTuple):
    position: int

    def __reduce__(self) -> tuple[object, ...]:
        return _part, (self.position,)


def _rebuild_tensor(layout: _TensorLayout, data: Buffer, is_parameter: bool, requires_grad: bool) -> Buffer:
    """`data` is the tensor if it is a part, and otherwise its bytes."""
    tensor = data
    if isinstance(data, bytes):
        tensor = allocate(layout)
        ctypes.memmove(tensor.data_ptr(), data, min(len(data), tensor.numel() * tensor.element_size()))
    return _torch.module().nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: Buffer, attributes: dict[str, object]) -> None:
    tensor.__dict__.update(attributes)


# ---- Pickling ----


@dataclass(slots=True)
class Pickled:
    body: bytes = b""
    parts: list[Buffer] = field(default_factory=list)
    """Each is dense, so its bytes have no gaps."""
    descriptions: list[Description] = field(default_factory=list)
    large_bytes: int = 0
    """The total size of the host arrays so far that are large enough to be parts."""

    def takes_as_part(self, size: int) -> bool:
        """Decides for the next host array, and so must be called once for each."""
        if size < _SMALLEST_PART:
            return False
        self.large_bytes += size
        return self.large_bytes >= _MOST_COPIED


def _is_plain_tensor(value: Any) -> bool:
    torch = _torch.module()
    return (
        _torch.is_tensor(value)
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and (value.is_cpu or value.is_cuda)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def _is_large_strided_array(value: Any) -> bool:
    """NumPy offers its contiguous arrays as out-of-band buffers, but would copy such a one into the pickle."""
    return (
        type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
        and value.nbytes >= _SMALLEST_PART
        and not (value.flags.forc or value.dtype.hasobject)
    )


def _add_part(pickled: Pickled, part: Buffer, description: Description) -> int:
    pickled.parts.append(part)
    pickled.descriptions.append(description)
    return len(pickled.parts) - 1


def _reduce_tensor(pickled: Pickled, value: Buffer) -> tuple[object, ...]:
    tensor = value.detach().resolve_conj().resolve_neg()
    if not _torch.view_of(tensor, "value").is_dense:
        tensor = tensor.contiguous()
    view = _torch.view_of(tensor, "value")
    layout = _TensorLayout(view.dtype, tuple(view.shape), tensor.stride(), tensor.device.type)
    data: object
    if view.extent and (tensor.is_cuda or pickled.takes_as_part(view.extent)):
        data = _PartReference(_add_part(pickled, tensor, layout))
    else:
        data = ctypes.string_at(view.address, view.extent) if view.extent else b""
    arguments = layout, data, type(value) is _torch.module().nn.Parameter, value.requires_grad
    return _rebuild_tensor, arguments, vars(value) or None, None, None, _set_attributes


class _Pickler(pickle.Pickler):
    """It refers to the parts, but nothing there refers back, so that they are released as soon as they are sent."""

    def __init__(self, file: io.BytesIO, pickled: Pickled) -> None:
        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if is_part := pickled.takes_as_part(raw.nbytes):
                _add_part(pickled, raw, raw.nbytes)
            return not is_part

        super().__init__(file, 5, buffer_callback=stays_in_band)
        self._pickled = pickled

    def reducer_override(self, value: Any) -> Any:
        if _is_plain_tensor(value):
            return _reduce_tensor(self._pickled, value)
        return value.copy().__reduce_ex__(5) if _is_large_strided_array(value) else NotImplemented


def dumps(value: object) -> Pickled:
    file, pickled = io.BytesIO(), Pickled()
    _Pickler(file, pickled).dump(value)
    pickled.body = file.getvalue()
    return pickled


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, parts: Sequence[Buffer]) -> None:
        super().__init__(file, buffers=[part for part in parts if isinstance(part, bytearray)])
        self._parts = parts

    def find_class(self, module: str, name: str) -> Any:
        is_part = (module, name) == (__name__, _part.__name__)
        return self._parts.__getitem__ if is_part else super().find_class(module, name)


def load(file: io.BytesIO, parts: Sequence[Buffer]) -> object:
    return _Unpickler(file, parts).load()
