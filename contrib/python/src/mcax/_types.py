"""The types of the package's arguments and results."""

from typing import Any, Literal, NamedTuple, NewType, TypeAlias

# The id of one connection. It is never reused: a peer that reconnects gets a new one.
Peer = NewType("Peer", int)
# As the `source` of a receive or a probe, it matches every peer.
ANY_PEER = Peer(0)

# Anything contiguous with the buffer protocol, DLPack or __cuda_array_interface__.
Buffer: TypeAlias = Any
# A flat array, tensor or sequence of integers, in host memory.
Integers: TypeAlias = Any
# A CUstream as a number, or an object that wraps one, as PyTorch's and CuPy's do.
Stream: TypeAlias = Any
AtomicOp: TypeAlias = Literal["add", "and", "or", "xor", "swap"]


class Message(NamedTuple):
    """A message that was received or probed. `size` is its length in bytes, as it was sent."""

    source: Peer
    size: int
    tag: int
    data: bytes | None = None
    """The bytes, from recv and in a callback up to max_callback_size. None from probe and recv_into."""
