"""A context's settings, counters, errors and close, and ranks under a launcher."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import mcax


def test_settings_take_python_values():
    with mcax.Context({"btl": ["smcuda"], "require_direct": True, "max_regions": 77}) as ctx:
        parameters = ctx.parameters()
        assert [parameters[name].value for name in ("btl", "require_direct", "max_regions")] == ["smcuda", "true", "77"]
        assert [each.name for each in ctx.components() if each.framework == "btl" and not each.unused_because] == [
            "smcuda"
        ]


def test_counters_and_files(tmp_path, monkeypatch):
    file = tmp_path / "é.conf"
    file.write_text("max_regions = 5\n")
    monkeypatch.setenv("MCAX_PARAM_FILES", str(file))
    with mcax.Context() as ctx:
        assert ctx.parameter_files() == [str(file)] and ctx.counters()["peers"] == 0
        ctx.connect(ctx.address)
        assert ctx.counters()["peers"] == 1


def test_every_status_has_an_exception():
    header = (Path(mcax.__file__).parent / "_native/include/mcax.h").read_text()
    statuses = {int(number) for number in re.findall(r"MCAX_\w+ = (-\d+)", header)}
    assert {kind.status for kind in mcax.Error.__subclasses__()} == statuses


def test_errors_carry_the_librarys_message(ctx):
    with pytest.raises(mcax.InvalidError, match="max_regoins"):
        mcax.Context({"max_regoins": 1})
    with pytest.raises(ValueError, match="address"):
        ctx.connect("nonsense")
    with mcax.Context() as gone:
        pass
    with pytest.raises(mcax.UnreachableError):
        ctx.connect(gone.address)
    with pytest.raises(mcax.UnsupportedError, match="launcher"):
        ctx.join()
    with pytest.raises(mcax.NoResourceError):
        ctx.alloc(1 << 62)


@pytest.mark.parametrize("timeout", [-1, float("nan")])
def test_a_bad_timeout_is_refused_before_anything_moves(ctx, me, timeout):
    word = bytearray(8)
    remote = ctx.attach(ctx.register(word, writable=True).key)
    for use in (
        ctx.recv,
        partial(remote.atomic, 0, "add", 1),
        partial(ctx.send, me, b""),
        partial(ctx.recv_into, word),
    ):
        with pytest.raises(mcax.InvalidError, match="timeout"):
            use(timeout=timeout)
    assert word == bytes(8) and ctx.probe() is None


def test_an_address_or_key_may_be_bytes(ctx):
    key = ctx.register(bytes(8)).key.encode()
    assert ctx.attach(key).owner == ctx.attach(bytearray(key)).owner == ctx.connect(ctx.address.encode())
    with pytest.raises(mcax.InvalidError, match="`key` has a zero byte"):
        ctx.attach(key + bytes(4))
    with pytest.raises(mcax.InvalidError, match="key"):
        ctx.attach(b"\xff" + key)
    with pytest.raises(TypeError, match="`key` must be str or bytes, not Region$"):
        ctx.attach(ctx.register(bytes(8)))


def test_a_closed_context_refuses():
    with mcax.Context() as ctx:
        region = ctx.register(bytes(8))
        remote, transfer = ctx.attach(region.key), ctx.transfer().recv_into(bytearray(1))
        unused = ctx.transfer()
    for use in (ctx.recv, ctx.transfer, lambda: remote.get(bytearray(8)), lambda: unused.send(remote.owner, b"")):
        with pytest.raises(mcax.InvalidError, match="closed"):
            use()
    with pytest.raises(mcax.CancelledError):
        transfer.wait()
    region.close()
    ctx.close()


RANKS = """
import asyncio, os, mcax
with mcax.Context() as ctx:
    rank, size = asyncio.run(ctx.join_async()) if os.environ["PMIX_RANK"] == "1" else ctx.join()
    ctx.send(ctx.connect_rank((rank + 1) % size), bytes([rank]))
    assert asyncio.run(ctx.connect_rank_async(rank)) == ctx.connect(ctx.address)
    assert ctx.recv().data == bytes([(rank - 1) % size]) and size == 3
"""


def test_ranks_under_mpirun():
    root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_oob_tcp_if_include": "lo"}
    launcher = ["mpirun", "--oversubscribe", "--host", "localhost:3", "-n", "3"]
    subprocess.run([*launcher, sys.executable, "-c", RANKS], env=os.environ | root, check=True)
