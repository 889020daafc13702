"""GPU memory of each kind that PyTorch hands over, made through ctypes on any libcuda.so.1, real or mock."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

import numpy as np

MIB = 1 << 20
HANDLE_BYTES = 20 * MIB  # as in PyTorch's expandable segments


@cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if error := getattr(driver(), name)(*arguments):
        raise RuntimeError(f"{name} gave CUDA error {error}")


def start_cuda(device: int = 0) -> None:
    """Makes the device's primary context current in this thread."""
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxSetCurrent", context)


def write(address: int, array: np.ndarray) -> None:
    call("cuMemcpyHtoD_v2", c_uint64(address), array.ctypes, c_size_t(array.nbytes))
    call("cuCtxSynchronize")


def read(address: int, like: np.ndarray) -> np.ndarray:
    array = np.empty_like(like, order="C")
    call("cuMemcpyDtoH_v2", array.ctypes, c_uint64(address), c_size_t(array.nbytes))
    return array


def allocate(size: int) -> int:
    """As cudaMalloc does."""
    address = c_uint64()
    call("cuMemAlloc_v2", byref(address), c_size_t(size))
    return address.value


def allocate_from_pool(size: int) -> int:
    """As cudaMallocAsync does, from the device's default pool."""
    address = c_uint64()
    call("cuMemAllocAsync", byref(address), c_size_t(size), None)
    call("cuCtxSynchronize")
    return address.value


class _AllocationProperties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = (
        *((name, c_int) for name in ("type", "handle_types", "location_type", "device")),
        ("windows_metadata", c_void_p),
        ("flags", c_uint64),
    )


class ExpandableSegment:
    """A reserved range of addresses. Its start is backed by handles from cuMemCreate, as far as it has been filled."""

    _PINNED = _ON_DEVICE = _POSIX_DESCRIPTOR = 1
    _READ_WRITE = 3

    def __init__(self, device: int = 0, handle_bytes: int = HANDLE_BYTES, is_exportable: bool = True) -> None:
        address = c_uint64()
        call("cuMemAddressReserve", byref(address), c_size_t(64 * handle_bytes), c_size_t(0), c_uint64(0), c_uint64(0))
        self.address, self.device, self.handle_bytes = address.value, device, handle_bytes
        self.handle_types = self._POSIX_DESCRIPTOR if is_exportable else 0
        self.handles: list[c_uint64] = []
        self.used = 0

    def allocate(self, size: int) -> int:
        """Returns the next `size` bytes, which may straddle handles. PyTorch aligns to 512 bytes too."""
        address = self.address + self.used
        self.used += -(-size // 512) * 512
        while len(self.handles) * self.handle_bytes < self.used:
            self._grow()
        return address

    def free_from(self, address: int) -> None:
        """Frees what lies from `address` on, and unmaps the handles that are then empty, as empty_cache does."""
        self.used = address - self.address
        while (len(self.handles) - 1) * self.handle_bytes >= self.used:
            handle = self.handles.pop()
            call("cuMemUnmap", self._end(), c_size_t(self.handle_bytes))
            call("cuMemRelease", handle)

    def _end(self) -> c_uint64:
        return c_uint64(self.address + len(self.handles) * self.handle_bytes)

    def _grow(self) -> None:
        handle, size = c_uint64(), c_size_t(self.handle_bytes)
        properties = _AllocationProperties(self._PINNED, self.handle_types, self._ON_DEVICE, self.device)
        access = (c_int * 3)(self._ON_DEVICE, self.device, self._READ_WRITE)  # a CUmemAccessDesc
        call("cuMemCreate", byref(handle), size, byref(properties), c_uint64(0))
        call("cuMemMap", self._end(), size, c_size_t(0), handle, c_uint64(0))
        call("cuMemSetAccess", self._end(), size, access, c_size_t(1))
        self.handles.append(handle)


@cache
def segment(name: str, device: int) -> ExpandableSegment:
    """This process's "expandable" or "unexportable" segment on a device. Its handles are small, so tests cross them."""
    return ExpandableSegment(device, 2 * MIB, is_exportable=name == "expandable")


def allocator(name: str, device: int) -> Callable[[int], int]:
    """`name` is "cudaMalloc", "pool" or that of a segment. The device's context must be current."""
    return {"cudaMalloc": allocate, "pool": allocate_from_pool}.get(name) or segment(name, device).allocate
