"""The context: peers, messages and callbacks, and where every other object comes from."""

import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, cast

from . import _core
from ._buffers import lend
from ._errors import BusyError, Error, InvalidError, TimedOutError
from ._region import Region
from ._remote import Remote
from ._transfer import ENVELOPE, Transfer, read_envelope
from ._types import ANY_PEER, Buffer, Message, Peer
from ._waiting import SLICE_MS, Attempt, Watcher, check_timeout, is_leaving, wait_for

T = TypeVar("T")
# A message, and the transfer that is filling its bytes.
_Claim: TypeAlias = tuple[Transfer, Message]

# How long a context that nobody closed waits for its peers' goodbyes, as at the interpreter's exit.
_PARTING_MS = 2000


class Component(NamedTuple):
    framework: str
    name: str
    version: str
    file: str | None
    priority: int
    unused_because: str | None


class Parameter(NamedTuple):
    name: str
    value: str
    source: str
    type: str
    allowed: str
    default: str
    help: str
    level: int


def _setting(name: str, value: object) -> bytes:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
    return os.fsencode(f"{name}={text}")


class Context:
    """One for each process is enough. `settings` are parameters by name, and outrank the environment."""

    address: str
    """To hand to peers by any means. It holds a secret."""

    def __init__(self, settings: Mapping[str, object] | None = None) -> None:
        self._events: deque[Any] = deque()  # what the library has handed over for the callbacks
        handle, self.address = _core.open([_setting(*item) for item in (settings or {}).items()], self._events.append)
        self._open_handle: object | None = handle
        self._part = weakref.finalize(self, _core.shutdown, handle, _PARTING_MS)
        self._watcher = Watcher()
        self._abandoned: list[_Claim] = []  # by a recv that was interrupted, for the next one
        self._on_message: dict[int, Callable[[Message], object]] = {}
        self._on_peer_lost: Callable[[Peer], object] | None = None
        self._reporting = threading.RLock()

    @property
    def _handle(self) -> object:
        if (handle := self._open_handle) is None:
            raise InvalidError("the context is closed")
        return handle

    def _watch(self, attempt: Attempt[T]) -> Awaitable[T]:
        return self._watcher.wait_for(self._handle, attempt)

    def close(self, timeout: float | None = None) -> None:
        """Delivers completed sends, fails what is unfinished and revokes every region. Memory from alloc stays."""
        handle = self._open_handle
        if handle is not None and not wait_for(partial(_core.shutdown, handle), timeout):
            raise TimedOutError("a peer has not confirmed the goodbye yet; leave the buffers alone, and close again")
        self._part.detach()
        self._open_handle = None

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with suppress(TimedOutError):
            self.close(_PARTING_MS / 1000 if is_leaving(kind) else None)

    def _prepare(self, timeout: float | None) -> Transfer:
        """For a method that waits, which must refuse a bad timeout before anything starts."""
        check_timeout(timeout)
        return Transfer(self)

    def transfer(self) -> Transfer:
        return Transfer(self)

    # ---- Peers ----

    def connect(self, address: str, *, timeout: float | None = None) -> Peer:
        """One side connects; the other learns the peer from its first message."""
        return Peer(self._prepare(timeout).connect(address)._finish(timeout)[0])

    def join(self, timeout: float | None = None) -> tuple[int, int]:
        """Under a PMIx launcher, waits for every process to call it. Gives this one's rank, and their number."""
        place: tuple[int, int] | Literal[False] = wait_for(partial(_core.join, self._handle), timeout)
        if not place:
            raise TimedOutError("not every rank has joined yet; call again")
        return place

    def connect_rank(self, rank: int, *, timeout: float | None = None) -> Peer:
        return Peer(self._prepare(timeout).connect_rank(rank)._finish(timeout)[0])

    def disconnect(self, peer: Peer) -> None:
        _core.disconnect(self._handle, peer)

    def transport(self, peer: Peer) -> str | None:
        """The component that carries messages to `peer`, or None once it is lost."""
        return _core.transport(self._handle, peer)

    # ---- Messages. A receive's timeout ends only the wait for one to arrive ----

    def send(self, peer: Peer, data: Buffer, tag: int = 0, *, timeout: float | None = None) -> None:
        """Returns when `data` may be reused, which can be as late as the matching receive."""
        check_timeout(timeout)
        done = _core.completion(self._handle)  # a small one has left in less time than it takes to make a Transfer
        try:
            _core.send(done, lend(self, data, "data", False, done), peer, tag, False)
            if not _core.wait(done, 0):
                Transfer(self, done)._finish(timeout)
        except BaseException as error:
            Transfer(self, done)._interrupt(error)
            raise

    def recv_into(self, out: Buffer, tag: int = 0, source: Peer = ANY_PEER, *, timeout: float | None = None) -> Message:
        check_timeout(timeout)
        done, envelope = _core.completion(self._handle), bytearray(ENVELOPE.size)
        try:
            _core.recv(done, lend(self, out, "out", True, done), source, tag, envelope)
            if not _core.wait(done, SLICE_MS if timeout is None else 0):
                Transfer(self, done)._finish(timeout, None)
            return read_envelope(envelope)
        except BaseException as error:
            transfer = Transfer(self, done)
            transfer._outputs.append((read_envelope, envelope))
            transfer._interrupt(error)
            raise

    def recv(self, tag: int = 0, source: Peer = ANY_PEER, *, timeout: float | None = None) -> Message:
        """Receives a message of any size, into bytes. One that is interrupted leaves its message to the next."""
        claims: list[_Claim] = []
        try:
            if not wait_for(partial(self._claim, claims, source, tag), timeout):
                raise TimedOutError(f"no message with the tag {tag} arrived in {timeout} s")
            claims[0][0].wait()
            return claims[0][1]
        except BaseException as error:
            self._abandoned += [] if isinstance(error, Error) else claims
            raise

    async def recv_async(self, tag: int = 0, source: Peer = ANY_PEER) -> Message:
        claims: list[_Claim] = []
        try:
            await self._watch(partial(self._claim, claims, source, tag))
            await claims[0][0]
            return claims[0][1]
        except BaseException as error:
            self._abandoned += [] if isinstance(error, Error) else claims
            raise

    def _claim(self, claims: list[_Claim], source: Peer, tag: int, timeout_ms: int) -> bool:
        for claim in self._abandoned[:]:
            if claim[1].tag == tag and source in (ANY_PEER, claim[1].source):
                with suppress(ValueError):  # another thread was faster
                    self._abandoned.remove(claim)
                    claims.append(claim)
                    return True
        while envelope := _core.probe(self._handle, source, tag, timeout_ms):
            transfer, timeout_ms = Transfer(self), 0
            with suppress(BusyError):  # the same
                data = _core.recv_probed(transfer._done, envelope)
                claims.append((transfer, Message(Peer(envelope[0]), *envelope[1:], data)))
                return True
        return False

    def probe(self, tag: int = 0, source: Peer = ANY_PEER, *, timeout: float | None = 0) -> Message | None:
        """Describes the next such message and leaves it queued. None if there is none in time."""
        envelope: Any = wait_for(partial(_core.probe, self._handle, source, tag), timeout)
        return Message(*envelope) if envelope else None

    # ---- Callbacks ----

    def on_message(self, tag: int, callback: Callable[[Message], object] | None) -> None:
        """Gives the tag's messages to `callback`. One over max_callback_size comes without data, and waits for recv."""
        if callback is not None:
            self._on_message[tag] = callback  # it stays after None, for those that the library has handed over already
        _core.on_message(self._handle, tag, callback is not None)

    def on_peer_lost(self, callback: Callable[[Peer], object] | None) -> None:
        self._on_peer_lost = callback
        _core.on_peer_lost(self._handle, callback is not None)

    def progress(self, timeout: float | None = 0) -> bool:
        """Runs the callbacks that are due, or waits for one; gives whether any ran. They run nowhere else.

        A callback may wait. Its exception leaves through this call, and the remaining ones run in the next.
        """
        return bool(wait_for(self._report, timeout))

    async def progress_async(self) -> None:
        await self._watch(self._report)

    def _report(self, timeout_ms: int) -> bool:
        if not self._events and not _core.progress(self._handle, timeout_ms):
            return False
        if not self._reporting.acquire(timeout=timeout_ms / 1000):
            return False
        try:
            has_run = bool(self._events)
            while self._events:
                event = self._events.popleft()
                if isinstance(event, tuple):
                    self._on_message[event[2]](Message(*event))
                elif self._on_peer_lost:
                    self._on_peer_lost(event)
            return has_run
        finally:
            self._reporting.release()

    # ---- Memory ----

    def alloc(self, size: int) -> _core.Memory:
        """Zeroed bytes that peers on this machine map directly, for numpy.frombuffer or torch.frombuffer."""
        return _core.alloc(self._handle, size)

    def register(self, buffer: Buffer, *, writable: bool = False) -> Region:
        """Lets whoever has the region's key read the buffer, and with `writable` also change it."""
        return Region(self, buffer, writable)

    def attach(self, key: str, *, timeout: float | None = None) -> Remote:
        """Connects to the region's owner where needed."""
        return cast(Remote, self._prepare(timeout).attach(key)._finish(timeout)[0])

    # ---- Inspection ----

    def _rows(self, row_at: Callable[[object, int], tuple[Any, ...] | None]) -> Iterator[list[Any]]:
        for row in itertools.takewhile(bool, map(partial(row_at, self._handle), itertools.count())):
            yield [os.fsdecode(field) if isinstance(field, bytes) else field for field in row or ()]

    def components(self) -> list[Component]:
        return [Component(*row) for row in self._rows(_core.component)]

    @cached_property
    def _accelerators(self) -> list[Component]:
        return [found for found in self.components() if found.framework == "accelerator"]

    def parameters(self) -> dict[str, Parameter]:
        return {row[0]: Parameter(*row) for row in self._rows(_core.parameter)}

    def parameter_files(self) -> list[str]:
        return [row[0] for row in self._rows(_core.parameter_file)]

    def counters(self) -> dict[str, int]:
        return {name: count for name, count in self._rows(_core.counter)}
