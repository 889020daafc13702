"""The Remote class: blocking one-sided operations on a peer's region."""

from typing import TYPE_CHECKING

from . import _core
from ._errors import InvalidError
from ._types import AtomicOp, Buffer, Integers, Peer

if TYPE_CHECKING:
    from ._context import Context


class Remote:
    """A peer's region, from Context.attach. It is detached when it is closed or collected.

    `size` is the region's size in bytes, and `owner` is the peer that registered it.

    Each operation blocks until its bytes are in place; Transfer has the non-blocking forms. Each raises DeniedError for
    an access outside the region or a write to a read-only one, RevokedError once the owner has closed the region,
    PeerLostError, TimedOutError, or InvalidError once this object is closed.
    """

    def __init__(self, context: "Context", handle: object) -> None:
        self._context = context
        self._handle: object | None = handle
        owner, self.size, _ = _core.describe(handle)
        self.owner = Peer(owner)

    def _attached(self) -> object:
        if (handle := self._handle) is None:
            raise InvalidError("the remote is closed; attach again")
        return handle

    @property
    def path(self) -> str:
        """How the bytes travel, as "transport:method", such as "smcuda:mapped" or "ucx:messages"."""
        return _core.describe(self._attached())[2]

    def get(self, out: Buffer, offset: int = 0, *, timeout: float | None = None) -> None:
        """Fills all of `out` from the region, starting `offset` bytes into the region."""
        self._context._new_transfer(timeout).get(self, out, offset)._wait_or_cancel(timeout)

    def put(self, data: Buffer, offset: int = 0, *, timeout: float | None = None) -> None:
        """Writes all of `data` to the region, starting `offset` bytes into the region."""
        self._context._new_transfer(timeout).put(self, data, offset)._wait_or_cancel(timeout)

    def get_pages(
        self, pool: Buffer, local_ids: Integers, remote_ids: Integers, page_bytes: int, *, timeout: float | None = None
    ) -> None:
        """Copies page remote_ids[i] of the region to page local_ids[i] of the local buffer `pool`, for every i.

        Page n starts at byte n * page_bytes. The ids are one-dimensional integer arrays, tensors or lists in host
        memory, of equal length, or InvalidError is raised. If any page lies outside `pool` or the region, DeniedError
        is raised and nothing is copied.
        """
        self._context._new_transfer(timeout).get_pages(self, pool, local_ids, remote_ids, page_bytes)._wait_or_cancel(
            timeout
        )

    def put_pages(
        self, pool: Buffer, local_ids: Integers, remote_ids: Integers, page_bytes: int, *, timeout: float | None = None
    ) -> None:
        """Copies page local_ids[i] of `pool` to page remote_ids[i] of the region, for every i. See get_pages."""
        self._context._new_transfer(timeout).put_pages(self, pool, local_ids, remote_ids, page_bytes)._wait_or_cancel(
            timeout
        )

    def get_spans(
        self,
        pool: Buffer,
        local_offsets: Integers,
        remote_offsets: Integers,
        sizes: Integers,
        *,
        timeout: float | None = None,
    ) -> None:
        """Copies sizes[i] bytes from remote_offsets[i] in the region to local_offsets[i] in `pool`, for every i.

        Offsets and sizes are in bytes. The arrays and the errors are as for get_pages.
        """
        self._context._new_transfer(timeout).get_spans(
            self, pool, local_offsets, remote_offsets, sizes
        )._wait_or_cancel(timeout)

    def put_spans(
        self,
        pool: Buffer,
        local_offsets: Integers,
        remote_offsets: Integers,
        sizes: Integers,
        *,
        timeout: float | None = None,
    ) -> None:
        """Copies sizes[i] bytes from local_offsets[i] in `pool` to remote_offsets[i] in the region. See get_spans."""
        self._context._new_transfer(timeout).put_spans(
            self, pool, local_offsets, remote_offsets, sizes
        )._wait_or_cancel(timeout)

    def atomic(self, offset: int, op: AtomicOp, value: int, *, width: int = 8, timeout: float | None = None) -> int:
        """Atomically applies `op` with `value` to the word at byte `offset`, and returns its old value, unsigned.

        `op` is "add", "and", "or", "xor" or "swap". The word has `width` bytes, 4 or 8, and must be aligned and in a
        writable region of host memory. A negative `value` is taken in two's complement. Raises InvalidError for another
        `op` or `width`, or a `value` that does not fit.
        """
        return int(
            self._context._new_transfer(timeout)
            .atomic(self, offset, op, value, width=width)
            ._wait_or_cancel(timeout)[0]
        )

    def compare_swap(
        self, offset: int, expected: int, value: int, *, width: int = 8, timeout: float | None = None
    ) -> int:
        """Atomically sets the word at byte `offset` to `value` if it equals `expected`.

        Returns the old value, unsigned, whether or not it was replaced. The word and the errors are as for atomic.
        """
        transfer = self._context._new_transfer(timeout).compare_swap(self, offset, expected, value, width=width)
        return int(transfer._wait_or_cancel(timeout)[0])

    def close(self) -> None:
        """Detaches from the region, without waiting. Operations that have started still complete."""
        self._handle = None

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
