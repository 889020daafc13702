"""View: where the elements of an array or tensor lie, whichever library it comes from."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, NoReturn

from ._errors import InvalidError
from ._types import Buffer

# DLPack's numbers for the types of device. They are used for every kind of buffer.
CPU, CUDA, CUDA_PINNED, ROCM, CUDA_MANAGED = 1, 2, 3, 10, 13
DEVICE_NAMES = {CUDA: "CUDA", 4: "OpenCL", 7: "Vulkan", 8: "Metal", ROCM: "ROCm", 14: "oneAPI"}
# Plain memory, CUDA's and ROCm's pinned memory, and CUDA's managed memory.
CPU_ACCESSIBLE = {CPU, CUDA_PINNED, 11, CUDA_MANAGED}


class StreamSource(NamedTuple):
    """How to find the CUDA stream on which a buffer's library queues its work."""

    key: Hashable
    """Buffers with equal keys use the same stream, so only one of them need be asked."""
    current: Callable[[], int | None]
    """Returns the CUstream that is current in the calling thread, or None if there is no work to wait for."""


class View(NamedTuple):
    keepalive: object
    """The memory is valid for as long as this object lives."""
    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    """In bytes."""
    item_size: int
    dtype: str
    is_read_only: bool = False
    device: int = CPU
    stream: StreamSource | None = None
    may_be_pinned: bool = False
    """Its library does not say whether it is on a GPU or in pinned host memory."""

    @property
    def gpu_address(self) -> int:
        """An address that tells the GPU of its stream, or 0 for the calling thread's GPU."""
        return 0 if self.device == CUDA_PINNED else self.address

    @property
    def extent(self) -> int:
        """The bytes from the start of the first element to the end of the last. No stride may be negative."""
        last = 0
        for length, stride in zip(self.shape, self.strides, strict=True):
            if length == 0:
                return 0
            last += (length - 1) * stride
        return last + self.item_size

    @property
    def is_contiguous(self) -> bool:
        step = self.item_size
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if length > 1 and stride != step:
                return 0 in self.shape
            step *= length
        return True

    @property
    def is_dense(self) -> bool:
        """Whether it is contiguous in some order of its dimensions, as a transposed or channels-last tensor is."""
        order = sorted(zip(self.strides, self.shape, strict=True), reverse=True)
        return self._replace(shape=[length for _, length in order], strides=[step for step, _ in order]).is_contiguous


def contiguous_strides(shape: Sequence[int], item_size: int) -> list[int]:
    strides = []
    for length in shape[::-1]:
        strides.append(item_size)
        item_size *= length
    return strides[::-1]


def reject(buffer: Buffer, argument: str, fault: str) -> NoReturn:
    """Raises InvalidError for a buffer. `argument` is the name of the parameter that it was passed as."""
    raise InvalidError(f"`{argument}` ({type(buffer).__name__}) {fault}")
