"""These tests run under an interpreter that has the wheels of mcax and of NIXL, in a network with only loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest
from agents import Agent


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only under contrib/check --full")
    config.addinivalue_line(
        "markers", "on_other_btl: not on smcuda, and so only with the newest NIXL unless under --full"
    )
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run me through contrib/check, with only loopback"


def environment_of(*options):
    printed = subprocess.check_output([sys.executable, "-m", "mcax", "nixl", *options, "--env", "ray"])
    return json.loads(printed)["env_vars"]


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def launched(cache):
    return environment_of()


@pytest.fixture(scope="session")
def launched_without_alias(cache):
    return environment_of("--no-alias")


@pytest.fixture
def settings():
    """Variables for every agent of a test. With this timeout, a call that waited to connect would miss its deadline."""
    return {"MCAX_CONNECT_TIMEOUT": "600s"}


@pytest.fixture(params=["smcuda", *(pytest.param(name, marks=pytest.mark.on_other_btl) for name in ("tcp", "ucx"))])
def btl(request, settings):
    """Leaves out only the btls that would be preferred, so these tests also show the order of the defaults."""
    if request.param != "smcuda":
        settings["MCAX_BTL"] = "^smcuda" if request.param == "tcp" else "^smcuda,tcp"
    return request.param


@pytest.fixture
def spawn(launched, settings, tmp_path):
    agents = []

    def spawn(name, backend="MCAX", parameters=None, **env):
        folder = tmp_path / str(len(agents))
        folder.mkdir()
        agents.append(Agent(name, folder, launched | settings | env, backend, parameters or {}))
        return agents[-1]

    yield spawn
    crashed = [agent.name for agent in agents if agent.process.exitcode not in (None, 0, -9)]
    for agent in agents:
        agent.kill()
        print(f"---- {agent.name}\n{agent.log()[-3000:]}")
    assert not crashed
