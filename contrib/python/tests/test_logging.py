"""The library's log, as the module logging gets it."""

import logging
import os
import re
import subprocess
import sys
import threading

import pytest

import mcax

# Opening a context warns of this variable.
WARNED = {"MCAX_NO_SUCH_THING": "%s %d"}
WARNING = r"\S+Z \S+ mcax\[\d+]: warning: .*MCAX_NO_SUCH_THING"


class Recorder(logging.Handler):
    """Keeps records. While `may_go_on` is clear, it holds up the delivery of the next."""

    def __init__(self):
        super().__init__()
        self.records, self.may_go_on = [], threading.Event()
        self.may_go_on.set()

    def emit(self, record):
        self.records.append(record)
        assert self.may_go_on.wait(60)

    def lines(self, pattern):
        return [record.getMessage() for record in self.records if re.search(pattern, record.getMessage())]


@pytest.fixture
def recorder():
    logger, handler = logging.getLogger("mcax"), Recorder()
    logger.addHandler(handler)
    logger.propagate = False
    yield handler
    handler.may_go_on.set()
    logger.removeHandler(handler)
    logger.propagate = True
    logger.setLevel(logging.NOTSET)


def run(script, **environment):
    ended = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True, timeout=60
    )
    assert ended.returncode == 0, ended.stderr
    return ended


def log_threads():
    return subprocess.getoutput(f"cat /proc/{os.getpid()}/task/*/comm").split().count("mcax-log")


def test_the_warnings_of_an_open_go_to_the_logger_and_not_to_stderr(recorder, monkeypatch, capfd):
    for name, value in WARNED.items():
        monkeypatch.setenv(name, value)
    mcax.Context().close()
    (record,) = recorder.records
    assert (record.name, record.levelno) == ("mcax", logging.WARNING) and re.match(WARNING, record.getMessage())
    assert capfd.readouterr().err == ""


def test_verbose_chooses_the_lines_unless_the_logger_has_a_level(recorder):
    def levels(verbose):
        recorder.records.clear()
        with mcax.Context({"verbose": verbose}) as ctx, mcax.Context() as other:
            ctx.connect(other.address)
        return {record.levelno for record in recorder.records}

    assert [levels(0), levels(1), levels(2)] == [set(), {logging.INFO}, {logging.INFO, logging.DEBUG}]
    logging.getLogger("mcax").setLevel(logging.INFO)
    assert levels(2) == {logging.INFO}


def test_lines_are_seen_once_with_no_logging_configured():
    said = run("import mcax; mcax.Context({'verbose': 1})", **WARNED).stderr.splitlines()
    assert sum(bool(re.match(WARNING, line)) for line in said) == 1 and any("warning" not in line for line in said)


@pytest.mark.parametrize("settings", [{"verbose": 1}], indirect=True)
def test_a_line_is_delivered_while_the_application_is_blocked_and_a_handler_may_call_mcax(ctx, me, recorder, soon):
    def wake(record):
        if re.search(rf"connected to .*pid (?!{os.getpid()}\b)", record.getMessage()):
            ctx.send(me, b"logged", 5)
        return True

    recorder.addFilter(wake)
    script = "import sys, mcax; mcax.Context().connect(sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", script, ctx.address]):
        assert ctx.recv(5, timeout=60).data == b"logged"
    ctx.close()
    soon(lambda: log_threads() == 0)


def test_there_is_no_thread_until_something_is_logged():
    script = "import os, mcax; ctx = mcax.Context(); os.system(f'cat /proc/{os.getpid()}/task/*/comm')"
    threads = run(script).stdout
    assert "python" in threads and "mcax-log" not in threads


def test_a_stuck_handler_holds_up_nothing_and_the_excess_is_counted(recorder, soon, monkeypatch):
    settings = {"verbose": 1, "btl": "smcuda"} | {f"btl_absent_{i}": 0 for i in range(1000)}  # each is logged
    mcax.Context(settings).close()
    each = len(recorder.records)
    opens = 10_500 // each
    recorder.records.clear()
    recorder.may_go_on.clear()
    for _ in range(opens):
        mcax.Context(settings).close(timeout=0)
        soon(lambda: recorder.records)  # the handler must have taken its line before the queue is full
    for name, value in WARNED.items():
        monkeypatch.setenv(name, value)
    mcax.Context().close(timeout=0)
    recorder.may_go_on.set()
    soon(lambda: recorder.lines(WARNING))
    (notice,) = recorder.lines("lines of mcax's log were dropped")
    kept = len(recorder.records) - 2
    assert kept == 10_001 and kept + int(notice.split()[0]) == opens * each  # one was with the handler


SLOW_HANDLER = """
import atexit, logging, multiprocessing, os, sys, time
atexit.register(lambda: late.connect(other.address))  # it runs after mcax's own
import mcax

class Slow(logging.StreamHandler):
    def emit(self, record):
        time.sleep(0.02)
        super().emit(record)

def connect_and_leave_open(count):
    global contexts
    contexts = [mcax.Context({"verbose": 1}), *(mcax.Context() for _ in range(count))]
    for context in contexts[1:]:
        contexts[0].connect(context.address)

late, other = mcax.Context({"verbose": 1}), mcax.Context()
logging.basicConfig(handlers=[Slow(sys.stdout)], format="%(process)d %(message)s")
"""


def connections(text):
    """Returns, for each logged connection, the process that delivered the line and the one that logged it."""
    return re.findall(r"^(\d*).*mcax\[(\d+)].* connected", text, re.M)


def test_no_line_is_lost_at_exit():
    ended = run(SLOW_HANDLER + "connect_and_leave_open(5)")
    assert (len(connections(ended.stdout)), len(connections(ended.stderr))) == (5, 1)


def test_a_forked_child_delivers_all_of_its_own_lines_and_none_of_its_parents():
    script = """
connect_and_leave_open(5)
child = multiprocessing.get_context("fork").Process(target=connect_and_leave_open, args=(3,))
child.start()
child.join()
"""
    found = connections(run(SLOW_HANDLER + script).stdout)
    assert all(delivering == logging_ for delivering, logging_ in found)
    assert sorted(map(found.count, set(found))) == [3, 5]


def test_a_fork_waits_for_a_handler_that_holds_a_lock():
    script = """
import logging, os, threading, time, mcax
lock, is_inside = threading.Lock(), threading.Event()

def hold_lock(record):
    with lock:
        is_inside.set()
        time.sleep(0.05)

ctx, other = mcax.Context({"verbose": 1}), mcax.Context()
logging.getLogger("mcax").addFilter(hold_lock)
ctx.connect(other.address)
is_inside.wait()
if os.fork() == 0:
    os._exit(lock.locked())
assert os.wait()[1] == 0
"""
    run(script)
