"""NIXL's wheel has its own copy of UCX, whose registration cache relies on patches of glibc's munmap."""

import os
import subprocess
import sys

import pytest

# ucm_test_events unmaps some memory, and fails unless that copy's hook has seen it.
LOAD_BOTH = """
import ctypes, re
from nixl._api import nixl_agent, nixl_agent_config

def copies():
    return sorted(set(re.findall(r"/\\S*/libucm[-.]\\S*", open("/proc/self/maps").read())))

agent = nixl_agent("a", nixl_agent_config(backends=["UCX"]))
(path,) = copies()
UCM_EVENT_MUNMAP = 2
test_events = ctypes.CDLL(path).ucm_test_events
test_events.restype = ctypes.c_int8
before = test_events(UCM_EVENT_MUNMAP) == 0

import mcax
one, other = mcax.Context({"btl": "ucx"}), mcax.Context({"btl": "ucx"})
transport = one.transport(one.connect(other.address))
print("result", before, transport, len(copies()), test_events(UCM_EVENT_MUNMAP) == 0, flush=True)
ctypes.CDLL(None)._exit(0)  # the real UCX backend can crash at exit
"""


@pytest.mark.on_other_btl
def test_the_wheels_hooks_still_fire_after_mcax_has_connected_through_ucx():
    def result(**env):
        printed = subprocess.check_output(
            [sys.executable, "-c", LOAD_BOTH], env=os.environ | env, text=True, timeout=600
        )
        return printed.rpartition("result ")[2].split()

    assert result() == ["True", "ucx", "2", "True"]
    # A copy that patches glibc too does silence them, so the probe can tell.
    assert result(UCX_MEM_EVENTS="yes") == ["True", "ucx", "2", "False"]
