#!/usr/bin/env python3
"""Runs a program that uses NIXL on mcax. `mcax nixl` executes this script, which needs only the standard library.

NIXL loads its backends from one folder, which NIXL_PLUGIN_DIR replaces. So the script makes a folder of links to
NIXL's own plugins and to that of mcax, and names it in the program's environment. Whatever touches NIXL itself runs in
a child process, under the program's interpreter: a NIXL with another layout may crash there.
"""

from __future__ import annotations

import argparse
import ctypes
import hashlib
import importlib
import json
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

BIN_TO_LIB = "../lib"  # the build replaces this line
SCRIPT = Path(__file__).resolve()
LIBDIR = (SCRIPT.parent / BIN_TO_LIB).resolve()
PLUGIN = LIBDIR / "mcax-nixl/libplugin_MCAX.so"
TESTED_BUILDS = PLUGIN.with_name("mcax-builds")

# The virtual functions of a backend after its two destructors, in the order of abi.h.
LAYOUT = (
    *("supportsRemote", "supportsLocal", "supportsNotif", "getSupportedMems", "registerMem", "deregisterMem"),
    *("connect", "disconnect", "unloadMD", "prepXfer", "postXfer", "checkXfer", "releaseReqH"),
    *("prepMemView", "prepMemView", "releaseMemView", "getPublicData", "getConnInfo", "loadRemoteConnInfo"),
    *("loadRemoteMD", "loadLocalMD", "getNotifs", "genNotif", "queryMem", "estimateXferCost"),
)
LAYOUT_BY_API_VERSION = {1: LAYOUT, 3: (*LAYOUT, "supportsTraceContext")}
REMEDY = "install a NIXL that mcax supports (pip install 'nixl>=1.4.1,<=1.6.0'), or a newer mcax"
CHILD_SECONDS = 300  # importing NIXL imports PyTorch, which can take minutes from a network file system


class LaunchError(Exception):
    """The program cannot be launched. The message names the cause and the remedy."""


# ---- In child processes ----


def find_libnixl() -> str:
    """Returns the path of the libnixl in use. NIXL's wheels have one for each CUDA release, and choose at import."""
    importlib.import_module("nixl._api")
    mapped = re.findall(r"/.*/libnixl\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return str(mapped[0])


def read_layout(plugin: str) -> tuple[int, list[str]]:
    """The API version of NIXL's own POSIX backend, and the names in its virtual function table."""

    class SymbolInfo(ctypes.Structure):
        _fields_ = [(field, ctypes.c_char_p) for field in ("file", "base", "name", "address")]

    importlib.import_module("nixl._api")  # loads what the plugin links to
    library = ctypes.CDLL(plugin)
    library.nixl_plugin_init.restype = ctypes.POINTER(ctypes.c_int)
    table = (ctypes.c_void_p * 256).in_dll(library, "_ZTV15nixlPosixEngine")
    names: list[str] = []
    while True:
        symbol = SymbolInfo()  # the table begins with an offset, the type and the two destructors
        ctypes.CDLL(None).dladdr(ctypes.c_void_p(table[4 + len(names)]), ctypes.byref(symbol))
        method = re.match(r"_ZNK?\d+nixl(?:Posix|Backend)Engine(\d+)(.*)", (symbol.name or b"").decode())
        if not method:
            return library.nixl_plugin_init()[0], names
        names.append(method[2][: int(method[1])])


TRIAL_BYTES = 1 << 20
TRIAL_NOTIFICATIONS = [b"read\0\xff", b"written", b"alone"]


def make_agent(name: str, backend: str, memory: ctypes.Array[ctypes.c_char]) -> Any:
    api = importlib.import_module("nixl._api")
    agent = api.nixl_agent(name, api.nixl_agent_config(backends=[]))
    agent.create_backend(backend, {})
    agent.register_memory([(ctypes.addressof(memory), len(memory), 0, "")], "DRAM")
    return agent


def run_target(pipe: Connection, backend: str, memory: ctypes.Array[ctypes.c_char]) -> None:
    agent = make_agent("target", backend, memory)
    pipe.send(agent.get_agent_metadata())
    received: list[bytes] = []
    while len(received) < len(TRIAL_NOTIFICATIONS) and not pipe.poll(0.001):
        received += agent.get_new_notifs().get("initiator", [])
    pipe.send((received, memory.raw))
    pipe.poll(CHILD_SECONDS)


def try_transfers(backend: str) -> None:
    """Reads one half of another process's buffer, writes the other half, and notifies.

    check_layout compares only the names of functions, so it takes real transfers to show that no field has moved.
    """
    importlib.import_module("nixl._api")
    half, ours, theirs = TRIAL_BYTES // 2, os.urandom(TRIAL_BYTES), os.urandom(TRIAL_BYTES)
    local, remote = (ctypes.create_string_buffer(contents, TRIAL_BYTES) for contents in (ours, theirs))
    pipe, target_pipe = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(
        target=run_target, args=(target_pipe, backend, remote), daemon=True
    ).start()
    target_pipe.close()

    agent = make_agent("initiator", backend, local)
    agent.add_remote_agent(pipe.recv())
    for direction, start, notification in zip(("READ", "WRITE"), (0, half), TRIAL_NOTIFICATIONS, strict=False):
        lists = [
            agent.get_xfer_descs([(ctypes.addressof(side) + start + at, half // 2, 0) for at in (half // 2, 0)], "DRAM")
            for side in (local, remote)
        ]
        handle = agent.initialize_xfer(direction, *lists, "target", notification)
        state = agent.transfer(handle)
        while state == "PROC":
            time.sleep(0.001)
            state = agent.check_xfer_state(handle)
        agent.release_xfer_handle(handle)
    agent.send_notif("target", TRIAL_NOTIFICATIONS[-1])
    expected = theirs[:half] + ours[half:]
    if pipe.recv() != (TRIAL_NOTIFICATIONS, expected) or local.raw != expected:
        sys.exit("the bytes or the notifications arrived changed")


def in_child(python: str, job: Callable[..., object], *arguments: str, env: dict[str, str] | None = None) -> Any:
    """Returns the job's result. Raises ChildProcessError with the reason for a failure."""
    with tempfile.NamedTemporaryFile("r") as result, tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [python, str(SCRIPT), "--in-child", job.__name__, result.name, *arguments]
        child = subprocess.Popen(
            command,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = child.wait(CHILD_SECONDS)
        except subprocess.TimeoutExpired:
            raise ChildProcessError(f"it did not finish in {CHILD_SECONDS} s") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        output.seek(0)
        lines = output.read().strip().splitlines()
        causes = [line.partition("warning: ")[2] for line in lines if re.search(r"mcax\[\d+].* warning: ", line)]
        if status == 0:
            for warning in dict.fromkeys(causes):
                print(f"mcax nixl: warning: {warning}", file=sys.stderr)
            return json.load(result)
        ending = [f"it crashed ({signal.strsignal(-status)})"] if status < 0 else lines[-1:]
        raise ChildProcessError("; ".join(causes[:1] or ending) or f"it exited with status {status}")


# ---- The installed NIXL ----


@dataclass(frozen=True)
class Nixl:
    python: str
    library: Path
    release: str
    build_id: str
    chosen_plugins: Path | None  # where the user has set NIXL_PLUGIN_DIR

    @property
    def plugins(self) -> Path:
        return self.chosen_plugins or self.library.with_name("plugins")

    def __str__(self) -> str:
        return f"NIXL {self.release} ({self.library})"

    def is_tested(self) -> bool:
        return any(line.split()[:1] == [self.build_id] for line in TESTED_BUILDS.read_text().splitlines())


def chosen_plugins() -> Path | None:
    """Returns the plugin folder that the user has set in NIXL_PLUGIN_DIR, or None.

    Under another `mcax nixl`, the variable names that launcher's folder of links, whose link mcax-source leads to the
    user's folder.
    """
    if not (chosen := os.environ.get("NIXL_PLUGIN_DIR")):
        return None
    folder = Path(chosen)
    if not folder.is_dir() and folder.name != PLUGINS_IN_MIRROR.name:
        raise LaunchError(f"NIXL_PLUGIN_DIR is {chosen}, which is not a folder; unset it, or name NIXL's plugins")
    if (folder / "mcax-source").exists():
        return (folder / "mcax-source").resolve()
    return None if folder.name == PLUGINS_IN_MIRROR.name or (folder / "mcax-lib").is_symlink() else folder.resolve()


def find_nixl(python: str) -> Nixl:
    try:
        library = Path(in_child(python, find_libnixl))
    except ChildProcessError as error:
        raise LaunchError(
            f"{python} cannot import NIXL: {error}; "
            "install or mend it there with `pip install nixl`, or name the program's interpreter with --python"
        ) from None
    common = library.with_name("libnixl_common.so")
    release = re.search(rb"NIXL version: \0+([ -~]+)", common.read_bytes() if common.exists() else b"")
    contents = library.read_bytes()
    note = re.search(rb"\x04\0\0\0(.)\0\0\0\x03\0\0\0GNU\0", contents, re.DOTALL)  # the header of NT_GNU_BUILD_ID
    if not note:
        raise LaunchError(f"{library} has no build id, by which the plugin knows it; link it with -Wl,--build-id")
    build_id = contents[note.end() :][: note[1][0]].hex()
    return Nixl(python, library, release[1].decode() if release else "of unknown release", build_id, chosen_plugins())


def check_layout(nixl: Nixl) -> int:
    """Returns the API version that it demands of a plugin."""
    posix = nixl.plugins / "libplugin_POSIX.so"
    if not posix.exists():
        posix = nixl.library.with_name("plugins") / posix.name
    try:
        version, found = in_child(nixl.python, read_layout, str(posix))
    except ChildProcessError as error:
        raise LaunchError(f"cannot learn the layout of {nixl} from its POSIX backend: {error}; {REMEDY}") from None
    if not (expected := LAYOUT_BY_API_VERSION.get(version)):
        raise LaunchError(f"{nixl} has version {version} of the API for backends, which mcax does not know; {REMEDY}")
    for place, (theirs, ours) in enumerate(zip([*found, "missing"], [*expected, "missing"], strict=False)):
        if theirs != ours:
            raise LaunchError(
                f"{nixl} has another layout for backends than mcax was built for: its virtual function {place + 2} is "
                f"{theirs}, not {ours}; {REMEDY}"
            )
    return int(version)


def run_trial(nixl: Nixl, plugins: Path, alias: bool) -> list[str]:
    """Returns the paths by which the bytes went."""
    with tempfile.TemporaryDirectory() as counters:
        try:
            in_child(
                nixl.python,
                try_transfers,
                "UCX" if alias else "MCAX",
                env={"NIXL_PLUGIN_DIR": str(plugins), "NIXL_MCAX_COUNTERS": counters},
            )
        except ChildProcessError as error:
            remedy = "" if nixl.is_tested() else f". If NIXL is the cause, {REMEDY}"
            raise LaunchError(f"a transfer between two processes failed with {nixl}: {error}{remedy}") from None
        files = Path(counters).glob("*.json")
        return sorted(path for file in files for path in json.loads(file.read_text())["bytes_by_path"])


# ---- The folder of links ----

# A plugin finds its libraries by paths such as $ORIGIN/../../nixl_cu12.libs, and through a link $ORIGIN is the link's
# folder. So the two folders above the plugins are mirrored too.
PLUGINS_IN_MIRROR = Path("mcax-nixl/mcax-plugins")


def fill_mirror(root: Path, nixl: Nixl, alias: bool) -> None:
    """Adds whatever is missing, so that any number of launchers may do this to one folder at once."""
    plugins = root / PLUGINS_IN_MIRROR
    links = {
        mirror / entry.name: entry
        for mirror, original in zip(
            (plugins, *plugins.parents[:2]), (nixl.plugins, *nixl.plugins.parents), strict=False
        )
        for entry in original.glob("*")
    }
    links |= {plugins / f"libplugin_{name}.so": PLUGIN for name in (("MCAX", "UCX") if alias else ("MCAX",))}
    links[plugins / "mcax-lib"] = LIBDIR
    if nixl.chosen_plugins:
        links[plugins / "mcax-source"] = nixl.chosen_plugins

    plugins.mkdir(parents=True, exist_ok=True)
    if not nixl.is_tested() and not (plugins / "mcax-builds").exists():
        (plugins / "mcax-builds").write_text(f"{nixl.build_id} {check_layout(nixl)} NIXL {nixl.release}\n")
    for link, target in links.items():
        with suppress(FileExistsError):
            link.symlink_to(target)


def make_plugin_folder(nixl: Nixl, alias: bool) -> Path:
    """Returns the cached folder of links for this NIXL, and makes it if needed.

    A new folder is filled under a temporary name and then renamed, so that it appears complete. For a build of NIXL
    that mcax was not tested with, it appears only after the layout check and a trial transfer have passed.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "mcax/nixl"
    inputs = nixl.library, nixl.build_id, sorted(nixl.plugins.glob("*")), PLUGIN, PLUGIN.stat().st_mtime_ns, alias
    root = cache / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    if root.exists():
        with suppress(OSError):  # it may be read-only, as in a container's image
            fill_mirror(root, nixl, alias)  # restores links that a cleaner of old files has removed
        return root / PLUGINS_IN_MIRROR

    try:
        cache.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=cache)
    except OSError as error:
        raise LaunchError(
            f"cannot write to {cache}: {error.strerror}; set XDG_CACHE_HOME to a writable folder"
        ) from None
    with scratch:
        draft = Path(scratch.name, "draft")
        if not nixl.is_tested():
            print(f"mcax nixl: trying {nixl}, a build that mcax was not tested with", file=sys.stderr)
        fill_mirror(draft, nixl, alias)
        if not nixl.is_tested():
            run_trial(nixl, draft / PLUGINS_IN_MIRROR, alias)
        try:
            draft.rename(root)
        except OSError:
            if not root.exists():  # else another launcher was first
                raise
    return root / PLUGINS_IN_MIRROR


def point_link(link: Path, folder: Path) -> None:
    if os.path.lexists(link) and not (link.is_symlink() and link.readlink().name == folder.name):
        raise LaunchError(f"{link} exists and is not a link of this launcher's; give --link a path that is free")
    link.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=link.parent) as scratch:
        Path(scratch, "link").symlink_to(folder)
        Path(scratch, "link").replace(link)


# ---- The command ----


def escaped(text: str, specials: str) -> str:
    return "".join(f"\\{letter}" if letter in specials else letter for letter in text)


def format_environment(variables: dict[str, str], form: str) -> str:
    if form == "ray":
        return json.dumps({"env_vars": variables})
    if form == "sh":
        return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    if any("\n" in value for value in variables.values()):
        raise LaunchError(f"a value holds a line break, which the format {form} cannot express; take it out")
    if form == "docker":
        return "\n".join('ENV {}="{}"'.format(name, escaped(value, '\\"$')) for name, value in variables.items())
    assignments = (escaped(f"{name}={value}", '\\"').replace("%", "%%") for name, value in variables.items())
    return "\n".join(f'Environment="{assignment}"' for assignment in assignments)


def interpreter_of(program: str) -> str | None:
    """The program itself if it is Python, or the Python on the first line of a script such as `vllm`."""
    is_python = re.compile(r"python[\d.]*t?").fullmatch
    if is_python(Path(program).name):
        return program
    with suppress(OSError), open(program, "rb") as script:
        first_line = os.fsdecode(script.readline(4096))
        words = first_line[2:].split() if first_line.startswith("#!") else []
        return next((shutil.which(word) for word in words if is_python(Path(word).name)), None)
    return None


def find_program(name: str) -> str:
    if program := shutil.which(name):
        return program
    if os.path.isfile(name):
        advice = "name its interpreter first, as in `python FILE`, or give the path of an executable file"
    else:
        advice = "put variables before `mcax`" if "=" in name else "check its name and PATH"
    print(f"mcax nixl: there is no program '{name}'; {advice}", file=sys.stderr)
    sys.exit(127)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="mcax nixl",
        usage="mcax nixl [OPTION]... COMMAND [ARGUMENT]...\n"
        "       mcax nixl [OPTION]... --env [FORMAT]\n"
        "       mcax nixl [OPTION]... --check",
        description="Run a program that uses NIXL on mcax, as the backend MCAX and in place of the backend UCX.",
        epilog="Example: mcax nixl vllm serve MODEL --kv-transfer-config ...",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--env", nargs="?", const="sh", choices=("sh", "docker", "systemd", "ray"), help="print the environment instead"
    )
    add("--check", action="store_true", help="say which NIXL is found, and try a transfer between two processes")
    add("--no-alias", action="store_true", help="leave the backend UCX as NIXL's own; the program must ask for MCAX")
    add("--counters", type=Path, metavar="FOLDER", help="have each agent write its counters there, as JSON")
    add("--python", metavar="PROGRAM", help="the interpreter that has NIXL, if it is not COMMAND's or this one")
    add("--link", type=Path, metavar="PATH", help="reach the plugins through this link, whose path never changes")
    add(
        "--mca", "-mca", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="set a parameter of mcax"
    )
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.command[:1] == ["--"]:
        del options.command[0]
    if bool(options.command) + bool(options.env) + options.check != 1:
        parser.error("give one of a command, --env and --check")
    if not all(re.fullmatch(r"\w+", name, re.ASCII) for name, _ in options.mca):
        parser.error("--mca takes a name and a value as two words, as in '--mca btl smcuda'")
    return options


def report_check(nixl: Nixl, alias: bool) -> None:
    print(f"Python:    {nixl.python}")
    print(f"NIXL:      {nixl.release}, {nixl.library}")
    print(f"Build:     {nixl.build_id}, {'tested' if nixl.is_tested() else 'not tested'} with this release of mcax")
    sys.stdout.flush()
    check_layout(nixl)
    print("Layout:    right", flush=True)
    plugins = make_plugin_folder(nixl, alias)
    print(f"Plugins:   {plugins}")
    print(f"Backends:  MCAX{', and UCX as its alias' if alias else ''}", flush=True)
    paths = ", ".join(run_trial(nixl, plugins, alias))
    print(f"Transfer:  a read, a write and their notifications went between two processes by {paths}")


def launch(options: argparse.Namespace) -> None:
    program = find_program(options.command[0]) if options.command else ""
    python = shutil.which(options.python or interpreter_of(program) or sys.executable)
    if not python:
        raise LaunchError(f"there is no program '{options.python}'; give --python the path of an interpreter")
    variables = {f"MCAX_{name.upper()}": value for name, value in options.mca}
    os.environ.update(variables)  # for the trial
    nixl, alias = find_nixl(python), not options.no_alias
    if options.check:
        report_check(nixl, alias)
        return

    plugins = make_plugin_folder(nixl, alias)
    if options.link:
        point_link(options.link, plugins)
    variables["NIXL_PLUGIN_DIR"] = str(options.link.absolute() if options.link else plugins)
    if alias:
        variables["NIXL_UCX_DEEPBIND"] = "0"  # or a preloaded allocator would free what the plugin got from glibc
    if options.counters:
        try:
            options.counters.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LaunchError(f"cannot make {options.counters}: {error.strerror}; give --counters a folder") from None
        variables["NIXL_MCAX_COUNTERS"] = str(options.counters.absolute())
    if options.env:
        print(format_environment(variables, options.env))
        return
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execve(program, options.command, os.environ | variables)


def main() -> None:
    if sys.argv[1:2] == ["--in-child"]:
        job, result, *arguments = sys.argv[2:]
        Path(result).write_text(json.dumps(globals()[job](*arguments)))
        return
    try:
        launch(parse_arguments())
    except (LaunchError, OSError) as error:
        sys.exit(f"mcax nixl: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
