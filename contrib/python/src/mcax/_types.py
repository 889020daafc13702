"""Values that cross the interface."""

from typing import Any, Literal, NamedTuple, NewType, TypeAlias

Peer = NewType("Peer", int)
ANY_PEER = Peer(0)

# Anything contiguous with the buffer protocol, DLPack or __cuda_array_interface__.
Buffer: TypeAlias = Any
# A flat array, tensor or sequence of integers, in host memory.
Integers: TypeAlias = Any
# A CUstream as a number, or an object that wraps one, as PyTorch's and CuPy's do.
Stream: TypeAlias = Any
AtomicOp: TypeAlias = Literal["add", "and", "or", "xor", "swap"]


class Message(NamedTuple):
    source: Peer
    size: int
    tag: int
    data: bytes | None = None
    """None unless mcax made the buffer: in recv, and for a callback up to max_callback_size."""
