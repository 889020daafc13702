"""The Context class: peers, messages and callbacks. It also creates every other object of the package."""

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
from ._buffers import buffer_ref
from ._errors import BusyError, Error, InvalidError, TimedOutError
from ._region import Region
from ._remote import Remote
from ._transfer import ENVELOPE, Transfer, read_envelope
from ._types import ANY_PEER, Buffer, Message, Peer
from ._waiting import SLICE_MS, AsyncWaiter, Attempt, check_timeout, is_interrupt_or_exit, wait_for

T = TypeVar("T")
# A receive that Context.recv has started: the transfer that fills the message's bytes, and the message.
_StartedRecv: TypeAlias = tuple[Transfer, Message]

# How long a context waits for its peers to confirm the close, when it is collected or the program is exiting.
_EXIT_TIMEOUT_MS = 2000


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


def _setting(name: str, value: object) -> bytes:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
    return os.fsencode(f"{name}={text}")


class Context:
    """An instance of the library, with its own address, peers and regions. One for each process is enough.

    `settings` maps parameter names to values, and overrides the environment. A list or tuple is joined with commas. An
    unknown name or a bad value raises InvalidError. Leaving a `with` block closes the context.
    """

    address: str
    """What a peer passes to connect. It contains a secret, so treat it as a password."""

    def __init__(self, settings: Mapping[str, object] | None = None) -> None:
        self._events: deque[Any] = deque()  # messages (tuples) and lost peers (ints) that await their callbacks
        handle, self.address = _core.open([_setting(*item) for item in (settings or {}).items()], self._events.append)
        self._open_handle: object | None = handle
        self._finalizer = weakref.finalize(self, _core.shutdown, handle, _EXIT_TIMEOUT_MS)
        self._async_waiter = AsyncWaiter()
        self._interrupted_recvs: list[_StartedRecv] = []  # the next matching recv takes one over
        self._on_message: dict[int, Callable[[Message], object]] = {}
        self._on_peer_lost: Callable[[Peer], object] | None = None
        self._callback_lock = threading.RLock()

    @property
    def _handle(self) -> object:
        if (handle := self._open_handle) is None:
            raise InvalidError("the context is closed")
        return handle

    def _wait_async(self, attempt: Attempt[T]) -> Awaitable[T]:
        return self._async_waiter.wait_for(self._handle, attempt)

    def close(self, timeout: float | None = None) -> None:
        """Delivers completed sends, cancels unfinished operations and revokes every region.

        Memory from alloc stays valid. Raises TimedOutError if a peer has not confirmed in time; it may then still
        access the buffers, so keep them and call again. Closing a closed context does nothing.
        """
        handle = self._open_handle
        if handle is not None and not wait_for(partial(_core.shutdown, handle), timeout):
            raise TimedOutError("a peer has not confirmed the close yet; leave the buffers alone, and close again")
        self._finalizer.detach()
        self._open_handle = None

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with suppress(TimedOutError):
            self.close(_EXIT_TIMEOUT_MS / 1000 if is_interrupt_or_exit(kind) else None)

    def _new_transfer(self, timeout: float | None) -> Transfer:
        """Returns the transfer for a blocking method. A bad timeout is rejected here, before anything starts."""
        check_timeout(timeout)
        return Transfer(self)

    def transfer(self) -> Transfer:
        """Returns a new Transfer, on which to start operations without waiting for them."""
        return Transfer(self)

    # ---- Peers ----

    def connect(self, address: str, *, timeout: float | None = None) -> Peer:
        """Connects to the context that has this `address`, which may be this one, and returns its peer id.

        Only one side connects. The other learns the id from the `source` of the first message. Raises InvalidError for
        a malformed address, UnreachableError if no transport can connect, or TimedOutError.
        """
        return Peer(self._new_transfer(timeout).connect(address)._wait_or_cancel(timeout)[0])

    def join(self, timeout: float | None = None) -> tuple[int, int]:
        """Waits until every process of a PMIx job has called it, and returns (rank, number of ranks).

        Raises UnsupportedError if no launcher such as mpirun or srun started the process. After TimedOutError, call
        again.
        """
        place: tuple[int, int] | Literal[False] = wait_for(partial(_core.join, self._handle), timeout)
        if not place:
            raise TimedOutError("not every rank has joined yet; call again")
        return place

    def connect_rank(self, rank: int, *, timeout: float | None = None) -> Peer:
        """After join, connects to the process with this `rank` and returns its peer id. It raises as connect does."""
        return Peer(self._new_transfer(timeout).connect_rank(rank)._wait_or_cancel(timeout)[0])

    def disconnect(self, peer: Peer) -> None:
        """Closes the connection without waiting. Completed sends are still delivered; all else with `peer` fails."""
        _core.disconnect(self._handle, peer)

    def transport(self, peer: Peer) -> str | None:
        """Returns the name of the transport (btl) that carries messages to `peer`, or None once the peer is lost."""
        return _core.transport(self._handle, peer)

    # ---- Messages ----

    def send(self, peer: Peer, data: Buffer, tag: int = 0, *, timeout: float | None = None) -> None:
        """Sends the bytes of `data` to `peer`, for a receive with the same `tag`.

        Returns when `data` may be reused, which can be as late as the matching receive. Messages from one thread to one
        peer with one tag arrive in order. Raises PeerLostError or TimedOutError.

        In the library this is a non-blocking send and a wait. So a local peer reads a large buffer of ordinary memory
        with process_vm_readv, where a blocking mcax_send in C can share the copying with the receiver.
        """
        check_timeout(timeout)
        # No Transfer is made unless it is needed: a small send completes in less time than that takes.
        done = _core.completion(self._handle)
        try:
            _core.send(done, buffer_ref(self, data, "data", False, done), peer, tag, False)
            if not _core.wait(done, 0):
                Transfer(self, done)._wait_or_cancel(timeout)
        except BaseException as error:
            Transfer(self, done)._cancel_if_interrupted(error)
            raise

    def recv_into(self, out: Buffer, tag: int = 0, source: Peer = ANY_PEER, *, timeout: float | None = None) -> Message:
        """Receives the next message with `tag` from `source` into `out`. Returns its Message, whose `data` is None.

        `timeout` limits only the wait for a matching message: once one is matched, the call waits for all its bytes.
        Raises TimedOutError, PeerLostError, or TruncatedError if the message is longer than `out`, which then holds its
        start.
        """
        check_timeout(timeout)
        done, envelope = _core.completion(self._handle), bytearray(ENVELOPE.size)
        try:
            _core.recv(done, buffer_ref(self, out, "out", True, done), source, tag, envelope)
            if not _core.wait(done, SLICE_MS if timeout is None else 0):
                Transfer(self, done)._wait_or_cancel(timeout, None)
            return read_envelope(envelope)
        except BaseException as error:
            transfer = Transfer(self, done)
            transfer._outputs.append((read_envelope, envelope))
            transfer._cancel_if_interrupted(error)
            raise

    def recv(self, tag: int = 0, source: Peer = ANY_PEER, *, timeout: float | None = None) -> Message:
        """Receives the next message with `tag` from `source`, of any size. Returns a Message with its bytes in `data`.

        `timeout` limits only the wait for a matching message. Raises TimedOutError or PeerLostError. If the call is
        interrupted, as by Ctrl-C, the next matching recv or recv_async returns its message.
        """
        started: list[_StartedRecv] = []
        try:
            if not wait_for(partial(self._start_recv, started, source, tag), timeout):
                raise TimedOutError(f"no message with the tag {tag} arrived in {timeout} s")
            started[0][0].wait()
            return started[0][1]
        except BaseException as error:
            self._interrupted_recvs += [] if isinstance(error, Error) else started
            raise

    async def recv_async(self, tag: int = 0, source: Peer = ANY_PEER) -> Message:
        """Like recv, as a coroutine. If its task is cancelled, the message goes to the next matching recv."""
        started: list[_StartedRecv] = []
        try:
            await self._wait_async(partial(self._start_recv, started, source, tag))
            await started[0][0]
            return started[0][1]
        except BaseException as error:
            self._interrupted_recvs += [] if isinstance(error, Error) else started
            raise

    def _start_recv(self, started: list[_StartedRecv], source: Peer, tag: int, timeout_ms: int) -> bool:
        """Starts to receive a matching message, or takes over an interrupted receive, and appends it to `started`.

        Returns False if no message arrives in time. The result goes into the caller's list, so that the caller still
        has it if KeyboardInterrupt is raised before this returns.
        """
        for entry in self._interrupted_recvs[:]:
            if entry[1].tag == tag and source in (ANY_PEER, entry[1].source):
                with suppress(ValueError):  # another thread has taken it over
                    self._interrupted_recvs.remove(entry)
                    started.append(entry)
                    return True
        while envelope := _core.probe(self._handle, source, tag, timeout_ms):
            transfer, timeout_ms = Transfer(self), 0
            with suppress(BusyError):  # another thread has received the probed message
                data = _core.recv_probed(transfer._completion, envelope)
                started.append((transfer, Message(Peer(envelope[0]), *envelope[1:], data)))
                return True
        return False

    def probe(self, tag: int = 0, source: Peer = ANY_PEER, *, timeout: float | None = 0) -> Message | None:
        """Returns the next message with `tag` from `source`, without its data, and leaves it queued.

        Returns None if none arrives within `timeout`, which is 0 by default. Raises PeerLostError if `source` is lost
        and has no such message queued.
        """
        envelope: Any = wait_for(partial(_core.probe, self._handle, source, tag), timeout)
        return Message(*envelope) if envelope else None

    # ---- Callbacks ----

    def on_message(self, tag: int, callback: Callable[[Message], object] | None) -> None:
        """Makes progress call `callback(message)` for each message with `tag`, in place of recv. None undoes that.

        A message larger than the parameter max_callback_size is reported with `data` None, and stays queued for recv.
        """
        if callback is not None:
            # The entry is kept after a later None, for messages that are in self._events already.
            self._on_message[tag] = callback
        _core.on_message(self._handle, tag, callback is not None)

    def on_peer_lost(self, callback: Callable[[Peer], object] | None) -> None:
        """Makes progress call `callback(peer)` once for each peer that closes, disconnects or dies. None stops that."""
        self._on_peer_lost = callback
        _core.on_peer_lost(self._handle, callback is not None)

    def progress(self, timeout: float | None = 0) -> bool:
        """Runs the callbacks that are due, waiting up to `timeout` for one, and returns whether any ran.

        Callbacks run only here and in progress_async, one at a time, and may make blocking calls. If one raises, the
        exception propagates from this call, and the remaining callbacks run in the next.
        """
        return bool(wait_for(self._run_callbacks, timeout))

    async def progress_async(self) -> None:
        """Like progress with no timeout, as a coroutine."""
        await self._wait_async(self._run_callbacks)

    def _run_callbacks(self, timeout_ms: int) -> bool:
        if not self._events and not _core.progress(self._handle, timeout_ms):
            return False
        if not self._callback_lock.acquire(timeout=timeout_ms / 1000):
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
            self._callback_lock.release()

    # ---- Memory ----

    def alloc(self, size: int) -> _core.Memory:
        """Returns `size` zeroed bytes of host memory, to wrap with numpy.frombuffer or torch.frombuffer.

        Peers on this machine map it directly, so it is the fastest memory to register or send. Raises NoResourceError
        if there is not enough.
        """
        return _core.alloc(self._handle, size)

    def register(self, buffer: Buffer, *, writable: bool = False) -> Region:
        """Lets any peer that has the returned region's key read `buffer`, and with `writable` also write it.

        Peers then access the buffer with no call by this process, until the region is closed. Raises InvalidError if
        `writable` is set for a read-only buffer, or NoResourceError past the parameter max_regions.
        """
        return Region(self, buffer, writable)

    def attach(self, key: str, *, timeout: float | None = None) -> Remote:
        """Returns a Remote for the region that has this `key`, connecting to its owner if needed.

        Raises InvalidError for a malformed key, UnreachableError or PeerLostError if the owner cannot be reached,
        RevokedError if it has closed the region, or TimedOutError.
        """
        return cast(Remote, self._new_transfer(timeout).attach(key)._wait_or_cancel(timeout)[0])

    # ---- Inspection ----

    def _rows(self, row_at: Callable[[object, int], tuple[Any, ...] | None]) -> Iterator[list[Any]]:
        for row in itertools.takewhile(bool, map(partial(row_at, self._handle), itertools.count())):
            yield [os.fsdecode(field) if isinstance(field, bytes) else field for field in row or ()]

    def components(self) -> list[Component]:
        """Returns every plugin that was found, selected or not. Those of one framework come by falling priority."""
        return [Component(*row) for row in self._rows(_core.component)]

    @cached_property
    def _accelerators(self) -> list[Component]:
        return [found for found in self.components() if found.framework == "accelerator"]

    def parameters(self) -> dict[str, Parameter]:
        """Returns every parameter by name, with the value that is in effect."""
        return {row[0]: Parameter(*row) for row in self._rows(_core.parameter)}

    def parameter_files(self) -> list[str]:
        """Returns the paths of the parameter files that were read."""
        return [row[0] for row in self._rows(_core.parameter_file)]

    def counters(self) -> dict[str, int]:
        """Returns the current value of every counter by name. `mcax info` says what each one counts."""
        return {name: count for name, count in self._rows(_core.counter)}
