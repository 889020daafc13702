"""A peer's region. Each method waits; Transfer has the same ones to start and wait for later."""

from typing import TYPE_CHECKING

from . import _core
from ._errors import InvalidError
from ._types import AtomicOp, Buffer, Integers, Peer

if TYPE_CHECKING:
    from ._context import Context


class Remote:
    """Comes from Context.attach. It is detached when it is closed or collected."""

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
        """How the bytes travel, such as "smcuda:mapped"."""
        return _core.describe(self._attached())[2]

    def get(self, out: Buffer, offset: int = 0, *, timeout: float | None = None) -> None:
        """Fills `out` with the bytes from `offset` on."""
        self._context._prepare(timeout).get(self, out, offset)._finish(timeout)

    def put(self, data: Buffer, offset: int = 0, *, timeout: float | None = None) -> None:
        self._context._prepare(timeout).put(self, data, offset)._finish(timeout)

    def get_pages(
        self, pool: Buffer, local_ids: Integers, remote_ids: Integers, page_bytes: int, *, timeout: float | None = None
    ) -> None:
        """Copies the region's page remote_ids[i] to the pool's page local_ids[i], for every i."""
        self._context._prepare(timeout).get_pages(self, pool, local_ids, remote_ids, page_bytes)._finish(timeout)

    def put_pages(
        self, pool: Buffer, local_ids: Integers, remote_ids: Integers, page_bytes: int, *, timeout: float | None = None
    ) -> None:
        self._context._prepare(timeout).put_pages(self, pool, local_ids, remote_ids, page_bytes)._finish(timeout)

    def get_spans(
        self,
        pool: Buffer,
        local_offsets: Integers,
        remote_offsets: Integers,
        sizes: Integers,
        *,
        timeout: float | None = None,
    ) -> None:
        """Like get_pages, for blocks of any sizes at any offsets, in bytes."""
        self._context._prepare(timeout).get_spans(self, pool, local_offsets, remote_offsets, sizes)._finish(timeout)

    def put_spans(
        self,
        pool: Buffer,
        local_offsets: Integers,
        remote_offsets: Integers,
        sizes: Integers,
        *,
        timeout: float | None = None,
    ) -> None:
        self._context._prepare(timeout).put_spans(self, pool, local_offsets, remote_offsets, sizes)._finish(timeout)

    def atomic(self, offset: int, op: AtomicOp, value: int, *, width: int = 8, timeout: float | None = None) -> int:
        """Changes an aligned word of 4 or 8 bytes, and gives its old value, unsigned."""
        return int(self._context._prepare(timeout).atomic(self, offset, op, value, width=width)._finish(timeout)[0])

    def compare_swap(
        self, offset: int, expected: int, value: int, *, width: int = 8, timeout: float | None = None
    ) -> int:
        transfer = self._context._prepare(timeout).compare_swap(self, offset, expected, value, width=width)
        return int(transfer._finish(timeout)[0])

    def close(self) -> None:
        """Unfinished operations still complete."""
        self._handle = None

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
