"""PyTorch's tensors. The package never imports PyTorch: whoever has a tensor has imported it already.

A tensor is read directly instead of through DLPack, whose export refuses parameters, some types and every GPU but the
thread's current one, and which names no stream.
"""

import os
import sys
import threading
from functools import cache
from typing import Any, ClassVar, NoReturn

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
    """Keeps a storage alive, and makes it refuse the calls that would free its bytes.

    A reference alone does not keep the bytes, since those calls replace the pointer inside the storage. So the guard
    shadows them with attributes of this one storage object. That works from PyTorch 2.1 on. Earlier releases make a new
    Python object for a storage each time, which does not have the attributes.
    """

    __slots__ = ("_key",)
    # Tensor.share_memory_ and multiprocessing's pickler call the first two.
    _REFUSALS = dict.fromkeys(("_share_fd_cpu_", "_share_filename_cpu_", "resize_"), _refuse_move)
    # Each guarded storage and the ids of its guards, by the storage's id.
    _guarded: ClassVar[dict[int, tuple[Any, set[int]]]] = {}
    # It is re-entrant because the garbage collector can free a guard in the thread that holds it.
    _lock = threading.RLock()

    def __init__(self, storage: Any) -> None:
        self._key = id(storage)
        entry = storage, {id(self)}
        with self._lock:
            self._guarded.setdefault(self._key, entry)[1].add(id(self))
            vars(storage).update(self._REFUSALS)

    def __del__(self) -> None:
        with self._lock:
            if entry := self._guarded.get(self._key):
                entry[1].discard(id(self))
                if not entry[1]:
                    self._allow_moves(self._guarded.pop(self._key)[0])

    @classmethod
    def _allow_moves(cls, storage: Any) -> None:
        for name in cls._REFUSALS:
            vars(storage).pop(name, None)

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
    keepalive = storage if device != CPU or storage.is_shared() else _StorageGuard(storage)
    item_size = tensor.element_size()
    strides = [stride * item_size for stride in tensor.stride()]
    view = View(
        keepalive, address, tuple(tensor.shape), strides, item_size, _dtype_name(tensor.dtype), False, device, stream
    )
    if (extent := view.extent) and (start == 0 or address + extent > start + size):
        reject(tensor, argument, "has no memory for its elements: its storage was freed, or it wraps another tensor")
    return view
