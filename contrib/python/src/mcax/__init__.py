"""mcax moves arrays and tensors between processes: messages, one-sided reads and writes, atomics.

    with mcax.Context() as ctx, ctx.register(array) as region:  # the owner
        publish(region.key)
    with mcax.Context() as ctx:  # a reader
        ctx.attach(key).get(out)

Timeouts are in seconds, and None has no limit. Any thread may use a context, a region or a remote.
"""

from . import _core
from ._context import Component, Context, Parameter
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
from ._region import Region
from ._remote import Remote
from ._transfer import Transfer
from ._types import ANY_PEER, Message, Peer

__version__ = _core.version
__all__ = [
    "ANY_PEER",
    "BusyError",
    "CancelledError",
    "Component",
    "Context",
    "DeniedError",
    "Error",
    "InvalidError",
    "Memory",
    "Message",
    "NoResourceError",
    "Parameter",
    "Peer",
    "PeerLostError",
    "Region",
    "Remote",
    "RevokedError",
    "SystemFailureError",
    "TimedOutError",
    "Transfer",
    "TruncatedError",
    "UnreachableError",
    "UnsupportedError",
]
