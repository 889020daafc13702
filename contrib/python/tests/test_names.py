"""Peers as HOST:PORT, and regions as HOST:PORT/NAME."""

import asyncio
import multiprocessing
import socket

import numpy as np
import pytest

import mcax


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "secret").write_text("nXh0b2JlZ3Vlc3NlZGJ5YW55b25l\n")
    return {"secret_file": tmp_path / "secret", "link_interfaces": "lo"}


def read_weights(settings, port):
    weights = {"bias": np.zeros(5, np.int64)}
    with mcax.Context(settings) as ctx, ctx.attach(f"127.0.0.1:{port}/latest") as remote:
        remote.get_state_dict(weights)
        assert ctx.connect(f"127.0.0.1:{port}\n") == remote.owner
        ctx.send(remote.owner, weights["bias"])


def test_a_worker_needs_only_a_port_and_a_name(ctx, settings):
    with ctx.publish({"bias": np.arange(5)}, name="latest"):
        worker = multiprocessing.get_context("spawn").Process(target=read_weights, args=(settings, ctx.port))
        worker.start()
        assert ctx.recv(timeout=60).data == np.arange(5).tobytes()
        worker.join(60)
    assert worker.exitcode == 0 and ctx.counters()["lookups_answered"] == 2


def test_a_name_moves_and_is_dropped(ctx):
    name = f"{ctx.host_port}/modèle"
    first, second = ctx.register(b"1", name="modèle"), ctx.register(b"22")
    attached = ctx.attach(name.encode())
    second.add_name("modèle")
    assert (attached.size, ctx.attach(name).size) == (1, 2)
    first.close()
    assert ctx.attach(name).size == 2
    second.drop_names()
    with pytest.raises(mcax.RevokedError, match="no region of that name"):
        ctx.attach(name)
    assert ctx.attach(second.key).size == 2
    with pytest.raises(mcax.InvalidError, match="closed"):
        first.add_name("late")


def test_a_refused_name_leaves_no_region(ctx):
    with pytest.raises(mcax.InvalidError, match="name is empty"):
        ctx.register(b"1", name="")
    with pytest.raises(TypeError, match="`name` must be str"):
        ctx.publish({}, name=7)
    assert ctx.counters()["regions"] == 0


def test_each_mistake_has_its_exception(ctx, tmp_path):
    (tmp_path / "other").write_text("some other secret, as long\n")
    with mcax.Context({"secret_file": tmp_path / "other"}) as other, pytest.raises(mcax.DeniedError, match="another"):
        other.connect(ctx.host_port)
    with mcax.Context() as bare, pytest.raises(mcax.InvalidError, match="secret_file"):
        bare.connect(ctx.host_port)
    with pytest.raises(mcax.InvalidError, match="No such file"):
        mcax.Context({"secret_file": tmp_path / "absent"})
    with pytest.raises(mcax.InvalidError, match="needs a key"):
        ctx.attach_later(f"{ctx.host_port}/a")


def test_coroutines_take_names_and_do_not_block_the_loop(ctx):
    async def main(silent_port):
        stuck = asyncio.create_task(ctx.attach_async(f"127.0.0.1:{silent_port}/a"))
        await ctx.register_async(b"abc", name="a")
        await ctx.publish_async({"x": np.arange(3)}, name="b")
        remote = await ctx.attach_async(f"localhost:{ctx.port}/a")
        assert remote.size == 3 and await ctx.connect_async(ctx.host_port) == remote.owner
        assert list(await (await ctx.attach_async(f"{ctx.host_port}/b")).catalog_async()) == ["x"]
        assert not stuck.done()
        stuck.cancel()
        with pytest.raises(asyncio.CancelledError):
            await stuck

    with socket.create_server(("127.0.0.1", 0)) as silent:
        asyncio.run(main(silent.getsockname()[1]))
        place = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(mcax.TimedOutError, match=f"^the peer at {place} did not answer.*firewall"):
            ctx.connect(place, timeout=0.05)
        with pytest.raises(mcax.TimedOutError, match=f"^the peer at {place} did not answer"):
            ctx.attach(f"tcp://{place}/a".encode(), timeout=0.05)
