"""The types of the package's arguments and results."""

from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, NewType, TypeAlias

from ._arguments import as_int
from ._errors import InvalidError

# The id of one connection. It is never reused: a peer that reconnects gets a new one.
Peer = NewType("Peer", int)
# As the `source` of a receive or a probe, it matches every peer.
ANY_PEER = Peer(0)
# The `mask` with which a probe or a discard matches exactly one tag.
EXACT_TAG = (1 << 64) - 1

# A PyTorch tensor, or anything with the buffer protocol, DLPack or __cuda_array_interface__.
Buffer: TypeAlias = Any
# A Buffer, a list, tuple or dict of them, or a Region.
Buffers: TypeAlias = Any
# A flat array, tensor or sequence of integers, in host memory.
Integers: TypeAlias = Any
# A CUstream as a number, or an object that wraps one, as PyTorch's and CuPy's do.
Stream: TypeAlias = Any
# A number of repeats, and the bytes from each repeat to the next on the local side and on the remote side.
Stride: TypeAlias = tuple[int, int, int]
# An address or a key, which is bytes if it came in a message.
Text: TypeAlias = str | bytes | bytearray | memoryview
AtomicOp: TypeAlias = Literal["add", "and", "or", "xor", "swap"]


class Message(NamedTuple):
    """A message that was received or probed. `size` is its length in bytes, as it was sent."""

    source: Peer
    size: int
    tag: int
    data: bytes | None = None
    """The bytes, from recv and in a callback up to max_callback_size. None from probe and recv_into."""

    def __repr__(self) -> str:
        """Leaves out the bytes, which may be a key."""
        data = None if self.data is None else "..."
        return f"Message(source={self.source}, size={self.size}, tag={self.tag}, data={data})"


class ReceivedObject(NamedTuple):
    """The result of Context.recv_object."""

    source: Peer
    value: Any

    def __repr__(self) -> str:
        """Leaves out the value, which may hold a key."""
        return f"ReceivedObject(source={self.source}, value=<{type(self.value).__name__}>)"


@dataclass(frozen=True, kw_only=True)
class HeadSlice:
    """Some of the attention heads in each page, for two sides whose tensor parallelism differs.

    A page consists of `rows` rows. A local row has `local_heads` heads and a remote row `remote_heads`, all of one
    size. From each row, `count` heads move, which begin at head `local_start` here and at `remote_start` there.

    For pages of the shape [tokens, heads, head size], `rows` is the number of tokens. For [heads, tokens, head size]
    it is 1.
    """

    count: int
    local_heads: int
    remote_heads: int
    rows: int
    local_start: int = 0
    remote_start: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, as_int(getattr(self, field.name), field.name))
        if (
            min(self.rows, self.count) < 1
            or not 0 <= self.local_start <= self.local_heads - self.count
            or not 0 <= self.remote_start <= self.remote_heads - self.count
        ):
            raise InvalidError(
                f"{self} must have 1 or more rows and heads, and its heads must lie within both sides' rows"
            )


class Shard(NamedTuple):
    """The part of a published tensor whose index in dimension `dim` is in range(start, stop)."""

    dim: int
    start: int
    stop: int


class TensorInfo(NamedTuple):
    """A published tensor. `dtype` is a name such as "float32" or "bfloat16", the same for NumPy and PyTorch."""

    shape: tuple[int, ...]
    dtype: str


class Component(NamedTuple):
    """A plugin that the library found, as `mcax info` lists it. `unused_because` is None if it is selected."""

    framework: str
    name: str
    version: str
    file: str | None
    priority: int
    unused_because: str | None


class Parameter(NamedTuple):
    """A setting, as `mcax info` lists it. `source` says where `value` came from, and `level` runs from 1 to 9."""

    name: str
    value: str
    source: str
    type: str
    allowed: str
    default: str
    help: str
    level: int
