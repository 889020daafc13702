"""`mcax nixl`, as the wheel installs it."""

import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

MCAX = Path(sys.executable).with_name("mcax")
NATIVE = next(Path(sys.prefix).glob("lib/*/site-packages/mcax/_native"))
UNTESTED_NIXL = {"PYTHONPATH": os.environ["MCAX_TEST_NIXL_RELEASES"] + "/1.4.0"}
LIST_PLUGINS = """
import ctypes, sys
from nixl._api import nixl_agent, nixl_agent_config
agent = nixl_agent("a", nixl_agent_config(backends=sys.argv[1:]))
print("made", *sorted(agent.backends), "of", *sorted(agent.get_plugin_list()), flush=True)
ctypes.CDLL(None)._exit(0)  # the real UCX backend can crash at exit
"""


def mcax(*arguments, status=0, **env):
    done = subprocess.run([MCAX, *arguments], env=os.environ | env, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done


def environment(*options, **env):
    return json.loads(mcax("nixl", *options, "--env", "ray", **env).stdout)["env_vars"]


@pytest.mark.parametrize(
    ("options", "path"),
    [((), "smcuda:cma"), (("--mca", "btl", "tcp"), "tcp:messages"), (("--mca", "btl", "ucx"), "ucx:messages")],
)
def test_check_names_the_release_the_layout_and_the_path(options, path):
    lines = dict(line.split(":", 1) for line in mcax("nixl", *options, "--check").stdout.splitlines())
    assert lines["NIXL"].split()[0] == importlib.metadata.version("nixl") + ","
    assert lines["Layout"].strip() == "right" and lines["Transfer"].endswith(f"by {path}")


def test_check_reports_a_transfer_that_fails():
    said = mcax("nixl", "--check", status=1, MCAX_SPIN_TIME="soon").stderr
    assert "a transfer between two processes failed" in said and "spin_time" in said.lower()


def test_the_other_backends_stay_and_ucx_is_mcax_unless_told_not_to():
    command = sys.executable, "-c", LIST_PLUGINS, "UCX", "POSIX"
    own = subprocess.check_output(command, text=True).splitlines()[-1].partition(" of ")[2].split()
    for options in (), ("--no-alias",):
        done = mcax("nixl", *options, *command, "MCAX")
        assert done.stdout.splitlines()[-1] == "made MCAX POSIX UCX of " + " ".join(sorted([*own, "MCAX"]))
        assert ("standing in" in done.stderr) == (not options)


def test_the_command_keeps_its_arguments_its_status_and_its_signals():
    script = 'echo "$MCAX_VERBOSE $MCAX_BTL $NIXL_UCX_DEEPBIND ${NIXL_MCAX_PYTHON-} $*"; exit 42'
    arguments = "--mca", "a", "b", "--check", "--", "-h", "--mca"
    line = ("--mca", "verbose", "0", "nixl", "--mca", "btl", "smcuda", "sh", "-c", script, "sh", *arguments)
    assert mcax(*line, status=42, NIXL_UCX_DEEPBIND="1").stdout == f"0 smcuda 0  {' '.join(arguments)}\n"
    mcax("nixl", "--", "sh", "-c", "kill -PIPE $$", status=-signal.SIGPIPE)


def test_each_form_of_the_environment_keeps_odd_text(tmp_path):
    counters, link = tmp_path / "a \"b\" $c 5% 'd'", tmp_path / "stable"
    options = "nixl", "--counters", counters, "--link", link, "--mca", "btl", "^ucx", "--env"
    script = mcax(*options).stdout + 'echo "$NIXL_MCAX_COUNTERS $MCAX_BTL"; exec "$@"'
    output = subprocess.check_output(["sh", "-c", script, "sh", sys.executable, "-c", LIST_PLUGINS, "MCAX"], text=True)
    assert output.startswith(f"{counters} ^ucx\n") and "made MCAX of" in output
    assert f'ENV NIXL_PLUGIN_DIR="{link}"\n' in (docker := mcax(*options, "docker").stdout)
    assert f'ENV NIXL_MCAX_COUNTERS="{tmp_path}/a \\"b\\" \\$c 5% \'d\'"\n' in docker
    assert f'Environment="NIXL_MCAX_COUNTERS={tmp_path}/a \\"b\\" $c 5%% \'d\'"\n' in mcax(*options, "systemd").stdout


def test_a_plugin_folder_of_the_users_is_the_source(tmp_path, launched):
    (tmp_path / "libplugin_THEIRS.so").touch()
    ours = Path(environment(NIXL_PLUGIN_DIR=str(tmp_path))["NIXL_PLUGIN_DIR"])
    names = {file.name for file in ours.glob("libplugin_*")}
    assert names == {"libplugin_THEIRS.so", "libplugin_MCAX.so", "libplugin_UCX.so"}
    # Under the launcher already, it goes back to the source.
    assert environment(NIXL_PLUGIN_DIR=str(ours))["NIXL_PLUGIN_DIR"] == str(ours)
    assert environment("--no-alias", **launched) == environment("--no-alias")


def test_launchers_that_race_agree_and_a_damaged_folder_is_made_again(tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    racers = [subprocess.Popen([MCAX, "nixl", "--env", "ray"], env=env, stdout=subprocess.PIPE) for _ in range(4)]
    (printed,) = {racer.communicate()[0] for racer in racers}
    assert len(os.listdir(tmp_path / "mcax/nixl")) == 1
    link = Path(json.loads(printed)["env_vars"]["NIXL_PLUGIN_DIR"], "libplugin_UCX.so")
    link.unlink()
    environment(XDG_CACHE_HOME=str(tmp_path))
    assert link.exists()
    shutil.rmtree(tmp_path / "mcax")
    environment(XDG_CACHE_HOME=str(tmp_path), NIXL_PLUGIN_DIR=str(link.parent))
    assert link.exists()


def test_an_untested_build_is_tried_once(launched):
    command = sys.executable, "-c", LIST_PLUGINS, "MCAX"
    untried = subprocess.run(command, env=os.environ | launched | UNTESTED_NIXL, capture_output=True, text=True)
    assert "refusing to load the plugin: NIXL 1.4.0" in untried.stderr
    assert untried.returncode in (0, 1) and "made MCAX" not in untried.stdout

    # A trial that fails records nothing.
    mcax("nixl", *command, status=1, MCAX_SPIN_TIME="soon", **UNTESTED_NIXL)
    for is_first in True, False:
        done = mcax("nixl", *command, **UNTESTED_NIXL)
        assert "made MCAX" in done.stdout and ("trying NIXL 1.4.0" in done.stderr) == is_first


def test_an_unlisted_build_gets_the_api_version_that_it_demands(tmp_path):
    """The installed NIXL, under a copy of mcax that knows no build. NIXL refuses a plugin of any other version."""
    native = shutil.copytree(NATIVE, tmp_path / "native")
    (native / "lib/mcax-nixl/mcax-builds").write_text("")
    command = native / "bin/mcax", "nixl", sys.executable, "-c", LIST_PLUGINS, "MCAX"
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert "trying NIXL" in done.stderr and "made MCAX" in done.stdout


def test_the_interpreter_is_the_commands_own(tmp_path):
    """The installed command, with a python3 that has no NIXL, as from a Debian package."""
    native = NATIVE / "bin/mcax"
    script = tmp_path / "server"
    script.write_text(f"#!{sys.executable}\n{LIST_PLUGINS}")
    script.chmod(0o755)
    env = os.environ | {"PATH": "/usr/bin:/bin"}
    for command in [script], [sys.executable, script], ["--python", sys.executable, "env", script]:
        assert b"made MCAX" in subprocess.check_output([native, "nixl", *command, "MCAX"], env=env)
    refused = subprocess.run([native, "nixl", shutil.which("true")], env=env, capture_output=True, text=True)
    assert refused.returncode == 1 and "pip install nixl" in refused.stderr and "--python" in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "env", "status", "words"),
    [
        ((), {}, 2, "give one of a command, --env and --check"),
        (("--check", "true"), {}, 2, "give one of"),
        (("--env", "yaml"), {}, 2, "systemd"),
        (("--mca", "btl=ucx", "true", "true"), {}, 2, "two words"),
        (("no-such-program",), {}, 127, "there is no program 'no-such-program'"),
        (("A=1", "true"), {}, 127, "put variables before `mcax`"),
        ((__file__,), {}, 127, "name its interpreter first"),
        (("--counters", "/dev/null/x", "true"), {}, 1, "give --counters a folder"),
        (("--mca", "btll", "ucx", "--check"), {}, 0, "the nearest is btl"),
        (("--python", "/absent", "true"), {}, 1, "give --python the path"),
        (("--link", "/usr", "true"), {}, 1, "is not a link"),
        (("true",), {"NIXL_PLUGIN_DIR": "/absent"}, 1, "not a folder"),
        (("true",), {"XDG_CACHE_HOME": "/dev/null/cache"}, 1, "set XDG_CACHE_HOME"),
    ],
)
def test_bad_input_is_named(arguments, env, status, words):
    said = mcax("nixl", *arguments, status=status, **env).stderr
    assert words in said and "Traceback" not in said
