"""Two versions of tokenroom to run as processes: the last release, and this checkout."""

import asyncio
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tests.support.commands import Commands

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests" / "release" / "programs"
RELEASED_COMMIT = "5456c99a9f019574d47e8f764fe1c03e9064d029"


def has_released_commit():
    """A shallow clone lacks it, and so does a copy without `.git`."""
    command = ["git", "-C", ROOT, "cat-file", "-e", RELEASED_COMMIT]
    return shutil.which("git") and not subprocess.run(command, capture_output=True).returncode


def install_release(cache):
    """Install the release once, with the libraries that it pinned, and return its Python."""
    folder = cache / f"test-release-{RELEASED_COMMIT[:7]}-{sys.implementation.cache_tag}"
    source, python = folder / "source", folder / "venv" / "bin" / "python"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not ((folder / ".complete").exists() and python.exists()):
            shutil.rmtree(folder, ignore_errors=True)
            source.mkdir(parents=True)
            uv = (sys.executable, "-m", "uv")
            pins = ("--constraint", source / "constraints.txt")
            for command in (
                ["git", "-C", ROOT, "archive", "--output", folder / "source.tar", RELEASED_COMMIT],
                ["tar", "-x", "-f", folder / "source.tar", "-C", source],
                [*uv, "venv", "--python", sys.executable, folder / "venv"],
                [*uv, "pip", "install", "--python", python, "--compile-bytecode", *pins, source],
            ):
                subprocess.run(command, check=True, timeout=900)
            (folder / ".complete").touch()
    return python


@dataclass(frozen=True)
class Version:
    """Runs the `tokenroom` command, or one of tests/release/programs, on one version."""

    commands: Commands
    python: Path

    def start(self, *arguments, **environment):
        return self.commands.start(*arguments, program=[self._tokenroom], **environment)

    async def run(self, *arguments, **options):
        """Run a command that must succeed, and return its standard output."""
        return await self._output_of([self._tokenroom], arguments, options)

    def start_program(self, name, *arguments):
        return self.commands.start(*arguments, program=[self.python, PROGRAMS / name])

    async def run_program(self, name, *arguments, **options):
        """Run a program that must succeed, and return the JSON that it prints."""
        return json.loads(await self._output_of([self.python, PROGRAMS / name], arguments, options))

    @property
    def _tokenroom(self):
        return self.python.with_name("tokenroom")

    async def _output_of(self, program, arguments, options):
        # In a thread, because the scripted engines answer on this loop.
        done = await asyncio.to_thread(self.commands.run, *arguments, program=program, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout


def losses(old, new, path=""):
    """List what the JSON value `old` has, and `new` lacks or has changed. Objects may grow."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{path}/{key} is gone" for key in old if key not in new]
        kept = [key for key in old if key in new]
        return gone + [loss for key in kept for loss in losses(old[key], new[key], f"{path}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return losses(dict(enumerate(old)), dict(enumerate(new)), path)
    return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]
