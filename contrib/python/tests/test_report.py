"""The report, as json and Prometheus's own parser read it."""

import ctypes
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from peers import WORDS, attach_and_wait, attach_to_child, on_every_btl, serve_words
from prometheus_client.parser import text_string_to_metric_families

import mcax

# Each name, and the text that a reader should get. Prometheus's format has no escape for other control characters.
HOSTS = [
    (b'a"},x="1"} 2\nmcax_forged 3\n#', 'a"},x="1"} 2\nmcax_forged 3\n#', None),
    (b'back\\slash\\n\\" end\\', 'back\\slash\\n\\" end\\', None),
    (b"\xff\xc3(\xed\xa0\x80 \xc3\xa9 %s%n", "\ufffd\ufffd(\ufffd\ufffd\ufffd é %s%n", None),
    (b"\x1b[2J\r\t\xe2\x80\xa8.", "\x1b[2J\r\t\u2028.", "\ufffd[2J\ufffd\ufffd\ufffd."),
]
REGIONS = [
    (b'a"},x="1"} 2 # {', 'a"},x="1"} 2 # {'),
    (b'back\\slash\\n\\" end\\', 'back\\slash\\n\\" end\\'),
    ("é %s%n 🙂".encode(), "é %s%n 🙂"),
]


def samples(text, name):
    return [each for family in text_string_to_metric_families(text) for each in family.samples if each.name == name]


@on_every_btl
def test_both_formats_count_the_bytes_that_moved(ctx, start):
    child = start(serve_words)
    remote = attach_to_child(ctx, child)
    remote.get(np.zeros(WORDS, np.int64))
    remote.put(bytes(1000))
    (peer,) = ctx.report()["peers"]
    assert (peer["id"], peer["pid"], peer["transport"]) == (child.peer, child.process.pid, ctx.transport(child.peer))
    assert peer["ip_address"] == ("127.0.0.1" if peer["transport"] == "tcp" else None)
    counted = samples(ctx.prometheus_text(), "mcax_peer_bytes_total")
    for kind, size in ("get", 8 * WORDS), ("put", 1000):
        assert sum(path[kind]["bytes"] for path in peer["paths"].values() if kind in path) == size
        assert sum(each.value for each in counted if each.labels["kind"] == kind) == size


def test_it_shows_what_another_thread_waits_for_and_no_secret(ctx, me, soon):
    region = ctx.register(bytes(8))
    ctx.send(me, region.key.encode(), 6)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(ctx.recv_into, bytearray(1), 7, me)
        try:
            soon(lambda: [each["tag"] for each in ctx.report()["operations"]] == [7])
        finally:
            ctx.send(me, b"", 7)
    assert [(each["tag"], each["count"]) for each in ctx.report()["queued_tags"]] == [(6, 1)]
    shown = json.dumps(ctx.report()) + ctx.prometheus_text()
    for secret in region.key, ctx.address:
        assert not any(secret[at : at + 16] in shown for at in range(len(secret) - 15))


def test_a_blocked_call_is_one_wait_in_the_report_and_in_the_log(caplog, soon):
    def operations():
        return ctx.report()["operations"]

    def logged(tag):
        return sum("unfinished after" in line and f"tag {tag}," in line for line in caplog.messages)

    with ThreadPoolExecutor(5) as threads, mcax.Context({"warn_after": "20ms"}) as ctx:
        me, region, began = ctx.connect(ctx.address), ctx.register(bytearray(8), writable=True), time.monotonic()
        threads.submit(ctx.recv, 1, me)
        threads.submit(ctx.recv_object, 2, me)
        threads.submit(ctx.probe, 3, me, timeout=None)
        threads.submit(ctx.recv, 4)
        threads.submit(region.wait_signal, 0, 0)
        soon(lambda: sum(each["seconds"] > 0.3 for each in operations()) == 5 and logged(1) and logged(2) and logged(3))
        assert sorted((each["kind"], each["tag"], each["peer"] and each["peer"]["id"]) for each in operations()) == [
            *(("probe", tag, me) for tag in (1, 2, 3)),
            ("probe", 4, None),
            ("signal wait", None, None),
        ]
        assert operations()[0]["seconds"] <= time.monotonic() - began

        with pytest.raises(mcax.TimedOutError) as kept:
            ctx.recv(5, me, timeout=0.15)
        assert "tag 5" in str(kept.value) and len(operations()) == 5
        assert [logged(tag) for tag in (1, 2, 3, 4)] == [1, 1, 1, 0]
        assert not any("signal wait" in line for line in caplog.messages)


def test_it_names_the_reader_that_holds_up_a_close(ctx, start):
    region, child = ctx.register(ctx.alloc(4096), writable=True), start(attach_and_wait)
    ctx.send(child.peer, region.key.encode())
    ctx.recv(timeout=60)
    child.stop()
    for closing in region, ctx:
        with pytest.raises(mcax.TimedOutError):
            closing.close(0)
        assert [holder["pid"] for holder in ctx.report()["regions"][0]["holders"]] == [child.process.pid]
    child.resume()
    ctx.close()
    with pytest.raises(mcax.InvalidError, match="closed"):
        ctx.report()


def report_under_hostile_names():
    """In a UTS namespace of its own, opens a context under each host name, and prints the last one's reports."""
    contexts = []
    for host, _, _ in HOSTS:
        assert ctypes.CDLL(None).sethostname(host, len(host)) == 0
        contexts.append(mcax.Context())
    ctx = contexts.pop()
    for other in contexts:
        ctx.send(ctx.connect(other.address), b"1")
    for name, _ in REGIONS:
        ctx.register(bytes(8), name=name)
    print(json.dumps([ctx.report(), ctx.prometheus_text()]))


def test_hostile_names_stay_text():
    command = ["unshare", "--uts", "--map-root-user", sys.executable, __file__]
    report, text = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=60).stdout)

    hosts = [each["host"] for each in (*sorted(report["peers"], key=lambda peer: peer["id"]), report)]
    assert hosts == [in_json for _, in_json, _ in HOSTS]
    assert {each["name"] for each in report["regions"]} == {shown for _, shown in REGIONS}

    peers = sorted(samples(text, "mcax_peer_info"), key=lambda each: int(each.labels["peer"]))
    hosts = [each.labels["peer_host"] for each in peers] + [samples(text, "mcax_context_info")[0].labels["host"]]
    assert hosts == [in_prometheus or in_json for _, in_json, in_prometheus in HOSTS]
    assert {each.labels["name"] for each in samples(text, "mcax_region_bytes")} == {shown for _, shown in REGIONS}
    families = list(text_string_to_metric_families(text))
    series = [(each.name, *sorted(each.labels.items())) for family in families for each in family.samples]
    assert len(set(series)) == len(series) and not any(name == "mcax_forged" for name, *_ in series)


if __name__ == "__main__":
    report_under_hostile_names()
