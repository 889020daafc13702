"""The Remote class: one-sided operations on a peer's region, as blocking methods and as coroutines."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

from . import _core, _reprs, _state_dict
from ._batches import Layout
from ._errors import InvalidError
from ._steps import run_steps, run_steps_async
from ._types import AtomicOp, Buffer, Buffers, HeadSlice, Integers, Peer, Shard, Stride, TensorInfo

if TYPE_CHECKING:
    from ._context import Context


class Remote:
    """A peer's region, from Context.attach. It is detached when it is closed or collected.

    Each operation blocks until its bytes are in place, and has a coroutine whose name ends in _async. Transfer has the
    forms that only start it. Each raises DeniedError for an access outside the region or a write to a read-only one,
    RevokedError once the owner has closed the region, PeerLostError, TimedOutError, or InvalidError once this object is
    closed.
    """

    size: int
    """The region's size in bytes."""
    buffer_count: int
    """How many buffers the owner registered in it."""

    def __init__(self, context: "Context", handle: object, is_attached: bool = True) -> None:
        self._context = context
        self._handle: object | None = handle
        self._layout = Layout(*_core.remote_layout(handle))
        self._catalog: _state_dict.Catalog | None = None  # read at its first use
        self.size, self.buffer_count, _ = self._layout
        if is_attached:
            self.owner = Peer(_core.remote_owner(handle))

    @cached_property
    def owner(self) -> Peer:
        """The peer that registered the region. After attach_later, the first use of this begins to connect."""
        return Peer(_core.remote_owner(self._attached()))

    __repr__ = _reprs.of_remote

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Remote cannot be pickled; send the region's key, which the peer passes to ctx.attach")

    def _attached(self) -> object:
        if (handle := self._handle) is None:
            raise InvalidError("the remote is closed; attach again")
        return handle

    @property
    def path(self) -> str:
        """How the bytes travel, as "transport:method", such as "smcuda:mapped" or "ucx:messages"."""
        return _core.remote_path(self._attached())

    @property
    def path_reason(self) -> str:
        """Why some of the region is not reached by RDMA, or is GPU memory that has to be staged. It may be empty."""
        return _core.remote_path_reason(self._attached())

    # ---- Bytes ----

    def get(self, out: Buffers, offset: int = 0, *, timeout: float | None = None) -> None:
        """Fills all of `out` from the region, starting `offset` bytes into the region."""
        self._context._new_transfer(timeout).get(self, out, offset)._wait_or_cancel(timeout)

    async def get_async(self, out: Buffers, offset: int = 0) -> None:
        """Like get, as a coroutine."""
        await self._context.transfer().get(self, out, offset)

    def put(self, data: Buffers, offset: int = 0, *, timeout: float | None = None) -> None:
        """Writes all of `data` to the region, starting `offset` bytes into the region."""
        self._context._new_transfer(timeout).put(self, data, offset)._wait_or_cancel(timeout)

    async def put_async(self, data: Buffers, offset: int = 0) -> None:
        """Like put, as a coroutine."""
        await self._context.transfer().put(self, data, offset)

    def get_pages(
        self,
        pool: Buffers,
        local_ids: Integers,
        remote_ids: Integers,
        page_bytes: int,
        *,
        heads: HeadSlice | None = None,
        local_layers: range | None = None,
        remote_layers: range | None = None,
        timeout: float | None = None,
    ) -> None:
        """Copies page remote_ids[i] of the region to page local_ids[i] of `pool`, for every i and in every layer.

        `pool` is a buffer, a list or dict of them, or a Region. Each buffer of either side is a layer, in which page n
        starts at byte n * page_bytes. The layers of one side have one size, and both sides have as many, unless
        `local_layers` and `remote_layers` choose some. With `heads`, only some heads of each page move; `page_bytes` is
        then the size of a local page.

        The ids are one-dimensional integer arrays, tensors or lists in host memory, of equal length, or InvalidError is
        raised. If any page lies outside its layer, DeniedError is raised and nothing is copied. A layer must hold
        a whole number of pages, unless it is its side's only buffer and there are no `heads`.
        """
        transfer = self._context._new_transfer(timeout)
        transfer.get_pages(
            self,
            pool,
            local_ids,
            remote_ids,
            page_bytes,
            heads=heads,
            local_layers=local_layers,
            remote_layers=remote_layers,
        )
        transfer._wait_or_cancel(timeout)

    async def get_pages_async(
        self,
        pool: Buffers,
        local_ids: Integers,
        remote_ids: Integers,
        page_bytes: int,
        *,
        heads: HeadSlice | None = None,
        local_layers: range | None = None,
        remote_layers: range | None = None,
    ) -> None:
        """Like get_pages, as a coroutine."""
        transfer = self._context.transfer()
        await transfer.get_pages(
            self,
            pool,
            local_ids,
            remote_ids,
            page_bytes,
            heads=heads,
            local_layers=local_layers,
            remote_layers=remote_layers,
        )

    def put_pages(
        self,
        pool: Buffers,
        local_ids: Integers,
        remote_ids: Integers,
        page_bytes: int,
        *,
        heads: HeadSlice | None = None,
        local_layers: range | None = None,
        remote_layers: range | None = None,
        timeout: float | None = None,
    ) -> None:
        """Copies page local_ids[i] of `pool` to page remote_ids[i] of the region, for every i. See get_pages."""
        transfer = self._context._new_transfer(timeout)
        transfer.put_pages(
            self,
            pool,
            local_ids,
            remote_ids,
            page_bytes,
            heads=heads,
            local_layers=local_layers,
            remote_layers=remote_layers,
        )
        transfer._wait_or_cancel(timeout)

    async def put_pages_async(
        self,
        pool: Buffers,
        local_ids: Integers,
        remote_ids: Integers,
        page_bytes: int,
        *,
        heads: HeadSlice | None = None,
        local_layers: range | None = None,
        remote_layers: range | None = None,
    ) -> None:
        """Like put_pages, as a coroutine."""
        transfer = self._context.transfer()
        await transfer.put_pages(
            self,
            pool,
            local_ids,
            remote_ids,
            page_bytes,
            heads=heads,
            local_layers=local_layers,
            remote_layers=remote_layers,
        )

    def get_spans(
        self,
        pool: Buffers,
        local_offsets: Integers,
        remote_offsets: Integers,
        sizes: Integers | int,
        *,
        strides: Sequence[Stride] = (),
        timeout: float | None = None,
    ) -> None:
        """Copies sizes[i] bytes from remote_offsets[i] in the region to local_offsets[i] in `pool`, for every i.

        Offsets and sizes are in bytes, and offsets run through a side's buffers in order. `sizes` may be one number.
        Each of up to four `strides`, (count, local step, remote step), repeats all that `count` times, further on by
        those steps. The arrays and the errors are as for get_pages.
        """
        transfer = self._context._new_transfer(timeout)
        transfer.get_spans(self, pool, local_offsets, remote_offsets, sizes, strides=strides)
        transfer._wait_or_cancel(timeout)

    async def get_spans_async(
        self,
        pool: Buffers,
        local_offsets: Integers,
        remote_offsets: Integers,
        sizes: Integers | int,
        *,
        strides: Sequence[Stride] = (),
    ) -> None:
        """Like get_spans, as a coroutine."""
        await self._context.transfer().get_spans(self, pool, local_offsets, remote_offsets, sizes, strides=strides)

    def put_spans(
        self,
        pool: Buffers,
        local_offsets: Integers,
        remote_offsets: Integers,
        sizes: Integers | int,
        *,
        strides: Sequence[Stride] = (),
        timeout: float | None = None,
    ) -> None:
        """Copies sizes[i] bytes from local_offsets[i] in `pool` to remote_offsets[i] in the region. See get_spans."""
        transfer = self._context._new_transfer(timeout)
        transfer.put_spans(self, pool, local_offsets, remote_offsets, sizes, strides=strides)
        transfer._wait_or_cancel(timeout)

    async def put_spans_async(
        self,
        pool: Buffers,
        local_offsets: Integers,
        remote_offsets: Integers,
        sizes: Integers | int,
        *,
        strides: Sequence[Stride] = (),
    ) -> None:
        """Like put_spans, as a coroutine."""
        await self._context.transfer().put_spans(self, pool, local_offsets, remote_offsets, sizes, strides=strides)

    # ---- Words ----

    def atomic(self, offset: int, op: AtomicOp, value: int, *, width: int = 8, timeout: float | None = None) -> int:
        """Atomically applies `op` with `value` to the word at byte `offset`, and returns its old value, unsigned.

        `op` is "add", "and", "or", "xor" or "swap". The word has `width` bytes, 4 or 8, and must be aligned and in a
        writable region of host memory. A negative `value` is taken in two's complement. Raises InvalidError for another
        `op` or `width`, or a `value` that does not fit.
        """
        transfer = self._context._new_transfer(timeout)
        transfer.atomic(self, offset, op, value, width=width)
        return int(transfer._wait_or_cancel(timeout)[0])

    async def atomic_async(self, offset: int, op: AtomicOp, value: int, *, width: int = 8) -> int:
        """Like atomic, as a coroutine."""
        return int((await self._context.transfer().atomic(self, offset, op, value, width=width))[0])

    def compare_swap(
        self, offset: int, expected: int, value: int, *, width: int = 8, timeout: float | None = None
    ) -> int:
        """Atomically sets the word at byte `offset` to `value` if it equals `expected`.

        Returns the old value, unsigned, whether or not it was replaced. The word and the errors are as for atomic.
        """
        transfer = self._context._new_transfer(timeout)
        transfer.compare_swap(self, offset, expected, value, width=width)
        return int(transfer._wait_or_cancel(timeout)[0])

    async def compare_swap_async(self, offset: int, expected: int, value: int, *, width: int = 8) -> int:
        """Like compare_swap, as a coroutine."""
        return int((await self._context.transfer().compare_swap(self, offset, expected, value, width=width))[0])

    def put_signal(
        self,
        data: Buffer,
        offset: int,
        signal_offset: int,
        op: AtomicOp = "add",
        value: int = 1,
        *,
        timeout: float | None = None,
    ) -> None:
        """Puts `data` at `offset`, and then applies an atomic to the 8-byte word at `signal_offset`.

        Nobody sees the word change before all the bytes are in place. It ends the owner's Region.wait_signal.
        """
        transfer = self._context._new_transfer(timeout)
        transfer.put_signal(self, data, offset, signal_offset, op, value)
        transfer._wait_or_cancel(timeout)

    async def put_signal_async(
        self, data: Buffer, offset: int, signal_offset: int, op: AtomicOp = "add", value: int = 1
    ) -> None:
        """Like put_signal, as a coroutine."""
        await self._context.transfer().put_signal(self, data, offset, signal_offset, op, value)

    # ---- Published tensors ----

    def catalog(self, *, timeout: float | None = None) -> dict[str, TensorInfo]:
        """Returns the shape and type of each tensor by name. Raises InvalidError unless the region is from publish."""
        return run_steps(_state_dict.list_tensors(self), timeout)

    async def catalog_async(self) -> dict[str, TensorInfo]:
        """Like catalog, as a coroutine."""
        return await run_steps_async(_state_dict.list_tensors(self))

    def get_state_dict(
        self,
        state_dict: Mapping[str, Buffer],
        shards: Mapping[str, Shard] | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Fills each tensor of `state_dict` in place, from the published tensor of the same name.

        A tensor that `shards` names is filled from that part of the published one. The layouts of the two may differ.
        Published tensors that `state_dict` lacks are not read. A name that is not published, or another shape or type,
        raises InvalidError before any tensor is changed. At the timeout, the read is aborted.
        """
        _state_dict.read(self, state_dict, {} if shards is None else shards, timeout)

    async def get_state_dict_async(
        self, state_dict: Mapping[str, Buffer], shards: Mapping[str, Shard] | None = None
    ) -> None:
        """Like get_state_dict, as a coroutine."""
        await _state_dict.read_async(self, state_dict, {} if shards is None else shards)

    # ---- Closing ----

    def close(self) -> None:
        """Detaches from the region, without waiting. Operations that have started still complete."""
        self._handle = None

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> "Remote":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
