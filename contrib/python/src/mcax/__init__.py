"""mcax moves arrays and tensors between processes: messages, one-sided reads and writes, atomics.

    with mcax.Context() as ctx, ctx.register(array) as region:  # the owner of the memory
        print(region.key, flush=True)  # pass the key to the reader by any means
        input()  # the key works until the region is closed

    with mcax.Context() as ctx:  # the reader, in another process
        out = numpy.empty(shape, dtype)
        ctx.attach(key).get(out)

Start at Context. Its methods and those of Remote block, and each that does has a coroutine whose name ends in _async.
Transfer has the same operations in a form that only starts them.

These rules hold for every call:

    Buffers   A PyTorch tensor, or any object with the buffer protocol, DLPack or __cuda_array_interface__, is used in
              place. Another type raises TypeError. A buffer that is not contiguous in C order, holds Python objects, or
              is a read-only destination raises InvalidError. One on a device that no selected accelerator supports
              raises UnsupportedError. Only bytes move. The exceptions are publish, get_state_dict and the calls for
              objects, which take any layout and carry shapes and types.
    Streams   An operation on a GPU buffer begins after the work that is queued on that buffer's current CUDA stream.
    Tasks     Cancelling an asyncio task aborts the puts and gets that it awaits. It ends once their buffers are free.
    Timeouts  They are in seconds, and None has no limit. At its timeout, an operation of Context or Remote is cancelled
              and raises TimedOutError. If it was too late to cancel, its buffer stays in use until the error's
              `transfer` has finished. Transfer.wait cancels nothing.
    Errors    Each status of the C library is a subclass of Error. Using a closed context, or one that was inherited
              through fork, raises InvalidError. An error's `peer` is the peer that it concerns, or None.
    Logging   The library's log goes to logging.getLogger("mcax"). The parameter verbose decides how much there is.
    Threads   Any thread may use a context, a region or a remote. A transfer serves one thread or task at a time.
"""

from . import _core
from ._context import Context
from ._core import Memory
from ._errors import (
    BusyError,
    CancelledError,
    DeniedError,
    Error,
    InvalidError,
    NoResourceError,
    PeerLostError,
    RevokedError,
    SystemFailureError,
    TimedOutError,
    TruncatedError,
    UnreachableError,
    UnsupportedError,
)
from ._queue import TransferQueue
from ._region import Region
from ._remote import Remote
from ._transfer import Transfer
from ._types import (
    ANY_PEER,
    EXACT_TAG,
    Component,
    HeadSlice,
    Message,
    Parameter,
    Peer,
    ReceivedObject,
    Shard,
    TensorInfo,
)

__version__ = _core.version
__all__ = [
    "ANY_PEER",
    "BusyError",
    "CancelledError",
    "Component",
    "Context",
    "DeniedError",
    "EXACT_TAG",
    "Error",
    "HeadSlice",
    "InvalidError",
    "Memory",
    "Message",
    "NoResourceError",
    "Parameter",
    "Peer",
    "PeerLostError",
    "ReceivedObject",
    "Region",
    "Remote",
    "RevokedError",
    "Shard",
    "SystemFailureError",
    "TensorInfo",
    "TimedOutError",
    "Transfer",
    "TransferQueue",
    "TruncatedError",
    "UnreachableError",
    "UnsupportedError",
]
