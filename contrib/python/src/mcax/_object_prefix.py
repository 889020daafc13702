"""The first bytes of an object's message, and the reply for which its sender may wait. _objects.py has the rest."""

import struct
from contextlib import suppress
from typing import TYPE_CHECKING

from ._errors import Error
from ._types import Peer

if TYPE_CHECKING:
    from ._context import Context

MAGIC = b"mcax-ob1"
# The magic string, and the tag on which the sender waits for a reply, or 0 if it does not wait.
PREFIX = struct.Struct("<8sQ")
REPLY_BYTES = 512
NOT_AS_OBJECT = "it took the message with recv or a callback; use recv_object, and give objects a tag of their own"


def release_sender(context: "Context", sender: Peer, data: bytes | bytearray | None, *, fault: str = "") -> None:
    """If `data` begins an object that will not be read, ends its sender's wait. With a `fault`, the send fails."""
    if data and data.startswith(MAGIC) and len(data) >= PREFIX.size and (reply_tag := PREFIX.unpack_from(data)[1]):
        with suppress(Error):  # the sender is lost, or this context is closed
            context.transfer().send(sender, fault.encode(errors="replace")[:REPLY_BYTES], reply_tag)
