"""Real NIXL agents, each in a process of its own, which a test drives by remote calls.

No test judges by time. A call that must not block is made while its peer is stopped, and fails by its deadline.
"""

import ctypes
import gc
import json
import multiprocessing
import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from nixl._api import nixl_agent, nixl_agent_config

FULL = bool(os.environ.get("MCAX_TEST_FULL"))
DEADLINE = 120
MIB = 1 << 20


class NixlError(Exception):
    """Its text begins with the name of NIXL's exception."""


def until(condition, what):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.002)
    return result


def pattern(seed, size):
    return np.random.default_rng(seed).bytes(size)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class Side:
    """The part that runs in an agent's process. Buffers are named by their addresses, and handles by numbers."""

    def __init__(self, name, backend, parameters):
        self.agent = nixl_agent(name, nixl_agent_config(backends=[]))
        self.agent.create_backend(backend, parameters)
        self.buffers, self.handles, self.notifications = {}, [], []

    def run(self, function, *arguments):
        return function(self, *arguments)

    def api(self, method, *arguments):
        return getattr(self.agent, method)(*arguments)

    def register(self, contents):
        buffer = ctypes.create_string_buffer(contents, len(contents))
        self.buffers[ctypes.addressof(buffer)] = buffer
        self.register_range(ctypes.addressof(buffer), len(contents))
        return ctypes.addressof(buffer)

    def register_range(self, address, size, kind="DRAM", device=0):
        self.agent.register_memory([(address, size, device, "")], kind)

    def deregister(self, address, size=None, kind="DRAM"):
        size = len(self.buffers[address]) if size is None else size
        self.agent.deregister_memory(self.agent.get_reg_descs([(address, size, 0, "")], kind))

    def contents(self, address):
        return self.buffers[address].raw

    def wipe(self, address):
        ctypes.memset(address, 0, len(self.buffers[address]))

    def prepare(self, direction, peer, blocks, notification=b"", kinds=("DRAM", "DRAM")):
        """`blocks` are (local address, remote address, size)."""
        lists = [
            self.agent.get_xfer_descs([(block[side], block[2], 0) for block in blocks], kinds[side]) for side in (0, 1)
        ]
        self.handles.append(self.agent.initialize_xfer(direction, *lists, peer, notification))
        return len(self.handles) - 1

    def post(self, handle, notification=b""):
        return self.agent.transfer(self.handles[handle], notification)

    def start(self, *arguments, **options):
        self.post(handle := self.prepare(*arguments, **options))
        return handle

    def check(self, handle):
        return self.agent.check_xfer_state(self.handles[handle])

    def wait(self, handle):
        while (state := self.check(handle)) == "PROC":
            pass
        assert state == "DONE"

    def release(self, handle):
        self.agent.release_xfer_handle(self.handles[handle])

    def transfer(self, *arguments, **options):
        self.wait(handle := self.start(*arguments, **options))
        self.release(handle)

    def poll_notifications(self):
        """All notifications so far that `collect` has not returned, as (sender, payload)."""
        for sender, payloads in self.agent.get_new_notifs().items():
            self.notifications += [(sender, payload) for payload in payloads]
        return self.notifications

    def collect(self, count):
        until(lambda: len(self.poll_notifications()) >= count, f"{count} notifications")
        found, self.notifications = self.notifications, []
        return found

    def close(self):
        for handle in self.handles:
            handle.release()
        del self.handles, self.agent
        gc.collect()


def serve(pipe, folder, env, arguments):
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.stderr = sys.__stderr__
    os.environ.update(env)
    if "MOCK_DRIVER" in env:
        ctypes.CDLL(env["MOCK_DRIVER"])  # the accelerator then finds it by its soname
    side = None
    while True:
        method, positional, named = pipe.recv()
        try:
            side = side or Side(*arguments)
            pipe.send((getattr(side, method)(*positional, **named), None))
        except Exception as error:
            kind = NixlError if type(error).__name__.startswith("nixl") else RuntimeError
            pipe.send((None, kind(f"{type(error).__name__}: {error}")))


class Agent:
    """A proxy for a Side in a forked process, with the same methods. The test's process must not make a NIXL agent."""

    def __init__(self, name, folder, env, backend, parameters):
        self.name, self.folder = name, folder
        self.pipe, theirs = multiprocessing.Pipe()
        env = env | {"NIXL_MCAX_COUNTERS": str(folder)}
        arguments = theirs, folder, env, (name, backend, parameters)
        self.process = multiprocessing.get_context("fork").Process(target=serve, args=arguments)
        self.process.start()
        theirs.close()

    def __getattr__(self, method):
        def call(*positional, **named):
            self.begin(method, *positional, **named)
            return self.result()

        return call

    def begin(self, method, *positional, **named):
        self.pipe.send((method, positional, named))

    def has_returned(self):
        return self.pipe.poll()

    def result(self):
        assert self.pipe.poll(DEADLINE), f"a call in {self.name} has not returned"
        value, error = self.pipe.recv()
        if error:
            raise error
        return value

    def metadata(self):
        return self.api("get_agent_metadata")

    def add(self, other):
        self.api("add_remote_agent", other.metadata())

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def await_log(self, expression):
        return until(lambda: re.search(expression, self.log()), f"{expression!r} in the log of {self.name}")

    def latest_counters(self):
        """Returns the counters that the plugin last wrote, which are up to a second old."""
        return next((json.loads(file.read_text()) for file in self.folder.glob("*.json")), {})

    def counters(self):
        """Destroys the agent, which makes the plugin write its final counters, and returns those."""
        self.close()
        return self.latest_counters()

    def stop(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        with suppress(ProcessLookupError):
            self.process.kill()
        self.process.join()
