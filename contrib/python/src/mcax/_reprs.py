"""The repr of each object.

A repr ends up in logs, tracebacks and debuggers. So it holds no Context.address or key, which are secrets, nor any
content, which could be one. It takes no lock of the library's, and works on an object that is closed, was inherited
through fork, or failed to open.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _core
from ._arguments import counted

if TYPE_CHECKING:
    from ._context import Context
    from ._queue import TransferQueue
    from ._region import Region
    from ._remote import Remote
    from ._transfer import Transfer


def _state(handle: object | None) -> str:
    """Returns "open", "closing", "closed" or "inherited", for the context to which a handle belongs."""
    return "closed" if handle is None else _core.context_state(handle)


def _context(context: "Context") -> list[str]:
    state = _state(context._open_handle)
    return [state, context.host_port and f"at {context.host_port}"] if state == "open" else [state]


def _region(region: "Region") -> list[str]:
    state = _state(region._handle)
    rights = ("local only", "readable", "writable", "readable and writable")[region._access]
    return [_core.region_state(region._handle) if state == "open" else state, counted(region.size, "byte"), rights]


def _remote(remote: "Remote") -> list[str]:
    handle, owner = remote._handle, vars(remote).get("owner")  # the property would begin to connect
    facts = [_state(handle), f"{counted(remote.size, 'byte')} in {counted(remote.buffer_count, 'buffer')}"]
    if owner:
        facts.append(f"of peer {owner}")
    if facts[0] == "open":
        facts.append(f"by {path}" if (path := _core.remote_path(handle)) else "not attached")
    return facts


def _transfer(transfer: "Transfer") -> list[str]:
    state, started, error = _state(transfer._completion), _core.started_count(transfer._completion), transfer._error
    return [
        "" if state == "open" else f"context {state}",
        f"{counted(started, 'operation')} to wait for",
        f"failed with {type(error).__name__}" if error else "",
    ]


def _queue(queue: "TransferQueue") -> list[str]:
    state = _state(queue._handle)
    return ["" if state == "open" else f"context {state}", counted(len(queue), "transfer")]


def _as_method(name: str, facts_of: Callable[[Any], list[str]]) -> Callable[[Any], str]:
    def describe(self: Any) -> str:
        try:
            facts = facts_of(self)
        except AttributeError:  # __init__ has raised, or is still running
            facts = ["not opened"]
        return f"<mcax.{name} {id(self):#x}: {', '.join(filter(None, facts))}>"

    return describe


of_context = _as_method("Context", _context)
of_region = _as_method("Region", _region)
of_remote = _as_method("Remote", _remote)
of_transfer = _as_method("Transfer", _transfer)
of_queue = _as_method("TransferQueue", _queue)
