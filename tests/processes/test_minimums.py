"""tokenroom works with the oldest version of each library that pyproject.toml allows."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from typer.main import get_command

from tests.support.engine import ScriptedEngine
from tokenroom_cli.commands import app

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info >= (3, 12), reason="the oldest releases need Python 3.11"),
]

ROOT = Path(__file__).parents[2]
EXTRAS = ("alerts", "nats")


def uv(*arguments):
    command = [sys.executable, "-m", "uv", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """An environment with this checkout and the lowest versions of its direct dependencies."""
    folder = tmp_path_factory.mktemp("minimums")
    uv("venv", "--python", sys.executable, folder)
    project = f"{ROOT}[{','.join(EXTRAS)}]"
    uv("pip", "install", "-p", folder, "--resolution", "lowest-direct", "--editable", project)
    return folder


def test_each_minimum_is_the_version_that_gets_tested(venv):
    """Another library may force a newer version on us. Our minimum would then never be run."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = [line for extra in EXTRAS for line in project["optional-dependencies"][extra]]
    listed = json.loads(uv("pip", "list", "-p", venv, "--format", "json"))
    installed = {canonicalize_name(p["name"]): Version(p["version"]) for p in listed}
    for requirement in map(Requirement, project["dependencies"] + optional):
        (minimum,) = [Version(s.version) for s in requirement.specifier if s.operator == ">="]
        version = installed[canonicalize_name(requirement.name)]
        assert version.release[: len(minimum.release)] == minimum.release, requirement


def test_every_command_shows_its_help(commands, venv):
    for words in command_lines(get_command(app)):
        done = commands.run(*words, "--help", program=[venv / "bin" / "tokenroom"])
        assert done.returncode == 0, done.stderr
        assert " ".join(["Usage: tokenroom", *words]) in done.stdout


def command_lines(command, words=()):
    """Yield the words that name a command, and those of every command under it."""
    yield words
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_lines(subcommand, (*words, name))


async def test_a_cluster_answers(commands, venv):
    program = [venv / "bin" / "tokenroom"]
    engine = await ScriptedEngine().start()
    try:
        ports = ("--port", 0, "--relay-port", 0, "--box-port", 0)
        up = commands.start("up", *ports, "--engine", engine.url, program=program)
        await up.says("tokenroom is ready")
        chat = commands.start("chat", "old but sound", program=program)
        assert await chat.ends() == 0, chat.output
        assert "old but sound" in chat.output
    finally:
        await engine.stop()
