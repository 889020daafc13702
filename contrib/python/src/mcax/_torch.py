"""PyTorch's tensors. The package never imports PyTorch: whoever has a tensor has imported it already.

A tensor is read directly instead of through DLPack, whose export refuses parameters, some types and every GPU but the
thread's current one, and which names no stream.
"""

import operator
import os
import sys
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple, NoReturn

from ._errors import BusyError, UnsupportedError
from ._types import Buffer, Stream
from ._view import CPU, CUDA, ROCM, StreamSource, View, reject


def module() -> Any:
    return sys.modules.get("torch")


def is_tensor(buffer: Buffer) -> bool:
    return isinstance(buffer, getattr(module(), "Tensor", ()))


def _refuse_move(*_: object) -> NoReturn:
    raise BusyError(
        "this would free a tensor's memory while an mcax region or transfer uses it; close the region or wait for the "
        "transfer first, or call share_memory_() before giving the tensor to mcax"
    )


class _StorageGuard:
    """Keeps storages alive, and makes them refuse the calls that would free their bytes.

    A reference alone does not keep the bytes, since those calls replace the pointer inside the storage. So the guard
    shadows them with attributes of each storage object. That works from PyTorch 2.1 on. Earlier releases make a new
    Python object for a storage each time, which does not have the attributes.
    """

    __slots__ = ("_keys",)
    # Tensor.share_memory_ and multiprocessing's pickler call the first two.
    _REFUSALS = dict.fromkeys(("_share_fd_cpu_", "_share_filename_cpu_", "resize_"), _refuse_move)
    # Each guarded storage and the ids of its guards, by the storage's id.
    _guarded: ClassVar[dict[int, tuple[Any, set[int]]]] = {}
    # It is re-entrant because the garbage collector can free a guard in the thread that holds it.
    _lock = threading.RLock()

    def __init__(self, storages: Sequence[Any]) -> None:
        self._keys, name, guarded = list(map(id, storages)), id(self), self._guarded
        with self._lock:
            for key, storage in zip(self._keys, storages, strict=True):
                if entry := guarded.get(key):
                    entry[1].add(name)
                if not entry or key not in guarded:  # the collector may just have freed the storage's last guard
                    guarded[key] = storage, {name}
                    storage.__dict__.update(self._REFUSALS)

    def __del__(self) -> None:
        name, guarded = id(self), self._guarded
        with self._lock:
            for key in self._keys:
                if entry := guarded.get(key):
                    entry[1].discard(name)
                    if not entry[1]:
                        self._allow_moves(guarded.pop(key)[0])

    @classmethod
    def _allow_moves(cls, storage: Any) -> None:
        for name in cls._REFUSALS:
            storage.__dict__.pop(name, None)

    @classmethod
    def forget_parents_guards(cls) -> None:
        """No peer reaches a forked child's copy of the memory, so a DataLoader's worker may move it."""
        cls._lock = threading.RLock()
        while cls._guarded:
            cls._allow_moves(cls._guarded.popitem()[1][0])


os.register_at_fork(after_in_child=_StorageGuard.forget_parents_guards)


@cache
def _current_stream_of(device: Any) -> StreamSource:
    return StreamSource(device, lambda: int(module().cuda.current_stream(device).cuda_stream))


def tensor_on_gpu_of(stream: Stream) -> Buffer:
    """For a default stream of PyTorch's, returns a tensor on that stream's GPU. For any other stream, returns None."""
    torch = module()
    is_default = torch and isinstance(stream, torch.cuda.Stream) and stream.cuda_stream == 0
    return torch.empty(1, device=stream.device) if is_default else None


@cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class PlainTensors(NamedTuple):
    keepalive: object
    addresses: list[int]
    sizes: list[int]
    one_of_each_gpu: list[int]
    """Indexes of tensors. The others on a GPU have the same stream and the same accelerator."""


_KIND = operator.attrgetter("is_cpu", "is_cuda", "layout", "is_quantized", "is_nested")


def describe_plain(tensors: Sequence[Buffer]) -> PlainTensors | None:
    """The fast path of view_of, for many tensors that are contiguous, not empty, and all on the CPU or all on GPUs.

    It makes the same checks. For anything else it returns None, and view_of finds out why.
    """
    torch = module()
    if not (
        tensors and is_tensor(tensors[0]) and all(issubclass(kind, torch.Tensor) for kind in set(map(type, tensors)))
    ):
        return None
    kinds = set(map(_KIND, tensors))
    is_cpu, is_cuda, layout, is_quantized, is_nested = kinds.pop()
    if kinds or not (is_cpu or is_cuda) or layout is not torch.strided or is_quantized or is_nested:
        return None
    is_recent = hasattr(tensors[0], "untyped_storage")
    addresses, sizes, storages = [], [], []
    try:
        for tensor in tensors:
            storage = tensor.untyped_storage() if is_recent else tensor._storage()
            address, start, size = tensor.data_ptr(), storage.data_ptr(), tensor.numel() * tensor.element_size()
            has_memory = size and start and address + size <= start + storage.nbytes()
            if not (has_memory and tensor.is_contiguous()) or tensor.is_neg() or tensor.is_conj():
                return None
            addresses.append(address)
            sizes.append(size)
            storages.append(storage)
    except RuntimeError:
        return None
    if is_cuda:
        by_device = {tensor.device: index for index, tensor in enumerate(tensors)}
        return PlainTensors(storages, addresses, sizes, list(by_device.values()))
    guard = _StorageGuard([storage for storage in storages if not storage.is_shared()])
    return PlainTensors((storages, guard), addresses, sizes, [])


def view_of(tensor: Buffer, argument: str) -> View:
    torch = module()
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        reject(tensor, argument, "is sparse, quantized or nested; pass the plain tensors that it consists of")
    if tensor.is_neg():
        reject(tensor, argument, "is a negated view, so its bytes have the wrong sign; use its resolve_neg()")
    if tensor.is_conj():
        reject(tensor, argument, "is a conjugated view, so its bytes have the wrong sign; use its resolve_conj()")
    device, stream = CPU, None
    if tensor.is_cuda:
        device, stream = (ROCM, None) if torch.version.hip else (CUDA, _current_stream_of(tensor.device))
    elif not tensor.is_cpu:
        raise UnsupportedError(
            f"`{argument}` ({type(tensor).__name__}) is on the device {tensor.device}, which mcax has no accelerator "
            "for; copy it to the CPU"
        )

    try:
        storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor._storage()
        address, start, size = tensor.data_ptr(), storage.data_ptr(), storage.nbytes()
    except RuntimeError as error:
        reject(tensor, argument, f"has no memory of its own ({error}); pass the plain tensor that it wraps")
    # A shared or GPU storage is never moved, and multiprocessing must still be able to pass it.
    keepalive = storage if device != CPU or storage.is_shared() else _StorageGuard([storage])
    item_size = tensor.element_size()
    strides = [stride * item_size for stride in tensor.stride()]
    view = View(
        keepalive, address, tuple(tensor.shape), strides, item_size, _dtype_name(tensor.dtype), False, device, stream
    )
    if (extent := view.extent) and (start == 0 or address + extent > start + size):
        reject(tensor, argument, "has no memory for its elements: its storage was freed, or it wraps another tensor")
    return view
