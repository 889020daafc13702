"""Checks arguments where they enter the package, and turns them into plain ints and strs.

NumPy's and PyTorch's integers must go no further: arithmetic on them wraps around, or gives floats.
"""

import operator
from typing import TYPE_CHECKING, SupportsIndex

from ._errors import InvalidError

if TYPE_CHECKING:
    from ._types import Peer, Text

_LIMIT = 1 << 64
_PEER_REMEDY = "; pass a peer's id, which is the result of ctx.connect(address), a message's source or remote.owner"


def as_int(value: SupportsIndex, argument: str, remedy: str = "") -> int:
    """`argument` is the parameter's name, for the error message."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"`{argument}` must be an integer, not {type(value).__name__}{remedy}") from None


def as_unsigned(value: SupportsIndex, argument: str, remedy: str = "") -> int:
    number = value if type(value) is int else as_int(value, argument, remedy)
    if not 0 <= number < _LIMIT:
        raise InvalidError(f"`{argument}` must be from 0 to 2**64 - 1, not {number}{remedy}")
    return number


def as_peer(value: SupportsIndex, argument: str = "peer") -> "Peer":
    return as_unsigned(value, argument, _PEER_REMEDY)  # type: ignore[return-value]  # Peer() would cost a call


def as_word(value: SupportsIndex, argument: str, width: int = 8) -> int:
    """Returns the unsigned word of `width` bytes. A negative value, such as ~0xFF, is taken in two's complement."""
    number, bits = as_int(value, argument), 8 * width
    if not -(1 << bits - 1) <= number < 1 << bits:
        raise InvalidError(f"`{argument}` is {number}, which does not fit a word of {width} bytes")
    return number % (1 << bits)


def as_mask(value: SupportsIndex) -> int:
    """The complement of any 64 bits is a mask too, though Python makes it as low as -2**64."""
    number = as_int(value, "mask")
    if not -_LIMIT <= number < _LIMIT:
        raise InvalidError(f"`mask` is {number:#x}, but a tag has only 64 bits")
    return number % _LIMIT


def as_str(value: "Text", argument: str) -> str:
    if isinstance(value, bytes | bytearray | memoryview):
        value = str(value, "utf-8", "replace")
    if not isinstance(value, str):
        raise TypeError(f"`{argument}` must be str or bytes, not {type(value).__name__}")
    if "\0" in value:
        raise InvalidError(f"`{argument}` has a zero byte; pass only as much of a buffer as the message filled")
    return value


def counted(number: int, noun: str) -> str:
    """Returns "1 page" or "2 pages", for an error message."""
    return f"{number} {noun}{'' if number == 1 else 's'}"
