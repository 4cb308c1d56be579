"""`tokenroom service`, against stand-ins for systemctl, loginctl and launchctl."""

import os
import plistlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tokenroom_cli import commands as cli
from tokenroom_cli.service import installer, launchd, systemd
from tokenroom_cli.service.definition import Service
from tokenroom_cli.settings import Settings

AWKWARD = """a b%h$HOME${HOME}'"\\;"""
STAND_IN = """#!/bin/sh
cd "$(dirname "$0")"
call="${0##*/} $*"
echo "$call" >>calls
if [ -f refuse ] && echo "$call" | grep -qf refuse; then rm refuse; echo Denied >&2; exit 1; fi
case $call in
systemctl*" show "*) cat enabled running found 2>/dev/null ;;
systemctl*" enable "*) echo UnitFileState=enabled >enabled ;;
systemctl*" disable "*) rm -f enabled ;;
*" restart "* | *" bootstrap "*) echo ActiveState=active >running ;;
*" stop "* | *" bootout "*) rm -f running ;;
*" print "*tokenroom*) [ -f running ] || exit 113 ;;
esac
exit 0
"""


class Machine:
    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self.bin = folder, folder / "bin"
        self._patch, self._capsys = monkeypatch, capsys
        self.bin.mkdir()
        for name in ("systemctl", "loginctl", "launchctl"):
            (self.bin / name).write_text(STAND_IN)
            (self.bin / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{self.bin}:{os.environ['PATH']}")
        monkeypatch.setenv("HOME", str(folder / "user"))
        monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
        monkeypatch.setattr(systemd, "SYSTEM_FOLDER", folder / "etc")
        monkeypatch.setattr(systemd, "BOOTED_MARK", folder)
        monkeypatch.setattr(launchd, "SYSTEM_LIBRARY", folder / "Library")
        self.become("Linux")

    def become(self, system, uid=1000):
        self._patch.setattr(installer, "system", lambda: system)
        self._patch.setattr(os, "geteuid", lambda: uid)

    def service(self, *words, code=0):
        self._patch.setattr(sys, "argv", ["tokenroom", "service", *words])
        with pytest.raises(SystemExit) as ended:
            cli.run()
        output = "".join(self._capsys.readouterr())
        assert ended.value.code == code, output
        return output

    def refuse_once(self, words):
        (self.bin / "refuse").write_text(words)

    def files(self):
        patterns = ("*.service", "*.plist", "*.env")
        return {path: path.read_bytes() for p in patterns for path in self.folder.rglob(p)}

    @property
    def unit(self):
        (path,) = (path for path in self.files() if path.suffix != ".env")
        return path

    @property
    def calls(self):
        return (self.bin / "calls").read_text()

    @property
    def state(self):
        return {name for name in ("enabled", "running") if (self.bin / name).exists()}


@pytest.fixture
def machine(tmp_path, monkeypatch, capsys):
    return Machine(tmp_path, monkeypatch, capsys)


@pytest.fixture(params=["Linux", "Darwin"])
def either(machine, request):
    machine.become(request.param)
    return machine


def as_started(unit):
    """Return the command, variables and folder that the manager would read from a file."""
    if unit.suffix == ".plist":
        job = plistlib.loads(unit.read_bytes())
        return job["ProgramArguments"], job["EnvironmentVariables"], job["WorkingDirectory"]

    def values(key):
        found = re.findall(rf"^{key}=(.*)", unit.read_text(), re.MULTILINE)
        return [re.sub("%(.)", lambda m: {"%": "%"}[m[1]], value) for value in found]

    line = re.sub(r"\$(.)", lambda m: {"$": "$"}[m[1]], values("ExecStart")[0])
    variables = dict(shlex.split(pair)[0].split("=", 1) for pair in values("Environment"))
    return shlex.split(line), variables, values("WorkingDirectory")[0]


async def test_the_service_runs_as_the_shell_would_have(either, commands, monkeypatch, tmp_path):
    (folder := tmp_path / AWKWARD).mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TOKENROOM_HOME", "state")
    monkeypatch.setenv("RVS_TOKEN", AWKWARD + "x")
    monkeypatch.setenv("TOKENROOM_CURRENCY", "% $ \"'\\x")
    flags = ["--relay-host", "127.0.0.1", "--relay-port=0", "--port", "0", "--node", AWKWARD]
    either.service("install", "hub", *flags[:2], "--", *flags[2:])

    command, variables, start_in = as_started(either.unit)
    program = ["env", "-i", "-C", start_in, *map("=".join, variables.items()), command[0]]
    hub = commands.start(*command[1:], program=program)
    await hub.says("tokenroom is ready")
    process = psutil.Process(hub.popen.pid)
    assert process.cmdline()[0] == sys.executable and process.cmdline()[-len(flags) :] == flags
    assert Path(process.cwd()) == folder and (folder / "state" / "room.toml").exists()
    for name in ("RVS_TOKEN", "TOKENROOM_CURRENCY", "TOKENROOM_CACHE"):
        assert process.environ()[name] == os.environ[name]
    hub.popen.terminate()
    assert await hub.ends() == 0


@pytest.mark.parametrize("uid", [0, 1000])
def test_systemd_finds_no_fault(machine, monkeypatch, tmp_path, program_on_path, uid):
    (folder := tmp_path / (AWKWARD + "\\")).mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TOKENROOM_HOME", str(folder))
    monkeypatch.setenv("RVS_TOKEN", "t")
    monkeypatch.setenv("TOKENROOM_LIMIT_DRAIN_S", "100")
    machine.become("Linux", uid)
    output = machine.service("install", "box", "--node", AWKWARD)
    verify = [program_on_path("systemd-analyze"), "verify", "--man=no", machine.unit]
    done = subprocess.run(verify, capture_output=True, text=True)
    assert done.returncode == 0 and "tokenroom" not in done.stderr, done.stderr
    assert "TimeoutStopSec=115\n" in machine.unit.read_text() and "journalctl" in output
    assert machine.unit.parent == tmp_path / ("user/.config/systemd/user" if uid else "etc")
    assert ("--user" in machine.calls) == ("enable-linger" in machine.calls) == bool(uid)


def test_secrets_go_only_into_a_private_file(either, monkeypatch):
    secrets = {
        "RVS_TOKEN": "hush",
        "RVS_URL": "wss://hub.example.org?token=hush",
        "WRAPPER_API_KEY": "hush",
        "TOKENROOM_SOMETHING_NEW": "hush",
        "TOKENROOM_CHANNELS": "phone=ntfy://example.org/hush",
        "TOKENROOM_NATS": "nats://hush:4222",
        "HF_TOKEN": "hush",
        "HF_ENDPOINT": "https://me:hush@example.org",
        "https_proxy": "me:hush@example.org:3128",
        "FOR_ENGINE": "hush",
        "FOR_STUDIO": "hush too",
    }
    for name, value in (secrets | {"CUDA_VISIBLE_DEVICES": "", "UNRELATED": "x"}).items():
        monkeypatch.setenv(name, value)
    engine = "127.0.0.1:1?key_env=FOR_ENGINE&lmstudio=127.0.0.1:2&lmstudio_key_env=FOR_STUDIO"
    output = either.service("install", "box", "--engine", engine)
    assert "hush" not in output + either.unit.read_text() + either.calls
    assert as_started(either.unit)[1]["CUDA_VISIBLE_DEVICES"] == ""
    (file,) = either.files().keys() - {either.unit}
    assert file.stat().st_mode & 0o777 == 0o600
    assert file.read_text().count("hush") == len(secrets)
    assert b"UNRELATED" not in b"".join(either.files().values())


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("relay --prot 1", "No such option"),
        ("relay --port 70000", "Bad --port"),
        ("up --timeout -1", "Bad --timeout"),
        ("up --engine nonsense", "should look like"),
        ("relay --nats nats://example.org:4222", "Set TOKENROOM_NATS"),
        ("up --model m=https://me:pw@example.org/m.gguf", "Set TOKENROOM_MODELS"),
        ("up --tls-cert a\nb", "control characters"),
        ("hub --model a=b", "no box"),
        ("up --host 0.0.0.0", "keys add"),
        ("box", "No room token"),
        ("chat", "is not one of"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(machine, words, advice):
    assert advice in machine.service("install", *words.split(" "), code=2)
    assert not machine.files() and not machine.state


def test_a_second_install_updates_and_uninstall_undoes_it(either, monkeypatch):
    monkeypatch.setenv("RVS_TOKEN", "t")
    monkeypatch.setenv("TOKENROOM_CTX", "512")
    either.service("install", "box", "--node", "cellar")
    monkeypatch.delenv("TOKENROOM_CTX")
    assert "no longer has TOKENROOM_CTX" in either.service("install", "box", "--node", "attic")
    assert as_started(either.unit)[0][-1] == "attic"
    assert len(re.findall(" (restart|bootstrap) ", either.calls)) == 2

    monkeypatch.delenv("RVS_TOKEN")
    assert "has RVS_TOKEN" in either.service("install", "box", code=2)
    monkeypatch.setenv("TOKENROOM_HOME", "another")
    either.service("uninstall", "box")
    assert not either.files() and not either.state
    assert "There is no" in either.service("uninstall", "box")


@pytest.mark.parametrize("step", [" enable ", " restart \n bootstrap "])
def test_a_failed_install_is_taken_back(either, monkeypatch, step):
    monkeypatch.setenv("RVS_TOKEN", "old")
    either.refuse_once(step)
    assert "Denied" in either.service("install", "relay", code=2)
    assert not either.files() and not either.state

    either.service("install", "relay")
    before = either.files(), either.state
    monkeypatch.setenv("RVS_TOKEN", "new")
    either.refuse_once(step)
    either.service("install", "relay", "--port", "0", code=2)
    assert (either.files(), either.state) == before


def test_another_programs_service_is_left_alone(either):
    either.service("install", "relay")
    either.unit.write_text("[Service]\nExecStart=/bin/true\n")
    before = either.files(), either.state
    for verb in ("install", "uninstall"):
        assert "left alone" in either.service(verb, "relay", code=2)
    assert (either.files(), either.state) == before


def test_a_packages_unit_is_not_hidden(machine):
    (machine.bin / "found").write_text(f"FragmentPath={__file__}\n")
    assert "left alone" in machine.service("install", "relay", code=2)


def test_what_the_machine_refuses_comes_with_its_fix(machine, monkeypatch, tmp_path):
    machine.refuse_once("enable-linger")
    assert "sudo loginctl enable-linger 1000" in machine.service("install", "relay")
    machine.refuse_once(" show ")
    assert "XDG_RUNTIME_DIR" in machine.service("install", "up", code=2)
    monkeypatch.setattr(systemd, "BOOTED_MARK", tmp_path / "missing")
    assert "use Docker" in machine.service("install", "up", code=2)


def test_a_forwarder_gets_no_secret_and_does_not_log_its_line(machine, monkeypatch):
    monkeypatch.setenv("RVS_TOKEN", "t")
    service = Service.like_this_process("forward", ["forward"], Settings.load())
    assert not service.secrets
    unit = systemd.Systemd("forward").render(service)
    assert b"StandardOutput=null\nStandardError=journal\n" in unit
    job = plistlib.loads(launchd.Launchd("forward").render(service))
    assert job["StandardOutPath"] == os.devnull != job["StandardErrorPath"]


def test_installing_a_forwarder_says_how_to_get_its_line(machine):
    flags = ["--host", "127.0.0.1", "--relay-name", "server.example.org"]
    said = machine.service("install", "forward", *flags)
    assert f"uninstall forward`, then `tokenroom forward {' '.join(flags)}`" in said
