"""Represents an installed llama-server, and asks it for its version and its devices."""

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tokenroom_boxagent.builds.failures import backend_error_in, explain
from tokenroom_boxagent.builds.variants import Variant
from tokenroom_boxagent.hardware.gpus import ListedDevice, parse_listing
from tokenroom_boxagent.system.process_guard import guarded
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError

TESTED_TAG = "b11669"
"""The release of llama.cpp that this release of tokenroom was tested with."""

CONDA = "conda-forge"
OWN = "own"

_OUR_VARIABLES = ("RVS_", "WRAPPER_", "TOKENROOM_", "HF_TOKEN")
_ANSWER_S = 60


@dataclass(frozen=True)
class BuildId:
    """Names a build, which need not be installed."""

    channel: str
    """Where it comes from: the tag of one of llama.cpp's releases, CONDA or OWN."""
    variant: Variant | None
    """None for the user's own build."""

    @property
    def key(self) -> str:
        return f"{self.channel} {self.variant}" if self.variant else self.channel

    @property
    def title(self) -> str:
        if self.channel == CONDA:
            return f"conda-forge's {self.variant} build"
        return f"{self.channel} for {self.variant}"


@dataclass(frozen=True)
class Build(BuildId):
    """An installed llama-server."""

    program: Path
    tag: str = ""
    devices: list[ListedDevice] = field(default_factory=list, compare=False)
    """The GPUs that it listed when it was last asked."""

    @property
    def is_own(self) -> bool:
        return self.variant is None

    @property
    def title(self) -> str:
        return str(self.program) if self.is_own else super().title

    @property
    def finds_its_hardware(self) -> bool:
        return bool(self.devices) or self.variant is Variant.CPU

    @property
    def fit_program(self) -> Path:
        return self.program.resolve().with_name("llama-fit-params")


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for an engine: the agent's own, without its secrets."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_OUR_VARIABLES)}
    # At a crash, ggml would otherwise start a debugger, whose output buries the cause.
    return {"GGML_NO_BACKTRACE": "1"} | inherited | dict(extra)


def run(program: Path, arguments: Sequence[str], variables: Mapping[str, str]) -> tuple[str, str]:
    """Run a short-lived program, and return its stdout and stderr. Raise if it fails."""
    watched, kept_open = os.pipe()
    try:
        done = subprocess.run(
            guarded([str(program), *arguments]),
            env=environment(variables),
            stdin=watched,
            start_new_session=True,
            capture_output=True,
            timeout=_ANSWER_S,
            check=False,
            encoding="utf-8",
            errors="replace",
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"{program.name} did not answer within {_ANSWER_S} s") from None
    except OSError as error:
        raise SetupError(f"{program.name} cannot be run: {plain_reason(error)}") from None
    finally:
        os.close(watched)
        os.close(kept_open)
    if done.returncode:
        name = "whisper-server" if "whisper" in program.name else "llama-server"
        raise explain((done.stderr + done.stdout).splitlines(), done.returncode, name)
    return done.stdout, done.stderr


def list_devices(program: Path, variables: Mapping[str, str]) -> tuple[list[ListedDevice], str]:
    """Return the GPUs that a build can use, and its log's reason if a backend did not start."""
    listed, logged = run(program, ["--list-devices"], variables)
    return parse_listing(listed + logged), backend_error_in(logged)


def examine_own(program: Path, variables: Mapping[str, str]) -> Build:
    """Ask the user's own llama-server for its version and GPUs. A wrapper may tell neither."""
    devices: list[ListedDevice] = []
    version = ""
    with contextlib.suppress(SetupError):
        devices, _ = list_devices(program, variables)
        version = "".join(run(program, ["--version"], {}))
    number = re.search(r"(?:\(build|version:) (\d{4,8})\b", version)  # some packagers leave it at 1
    return Build(OWN, None, program, f"b{number[1]}" if number else "", devices)


@functools.lru_cache(maxsize=8)
def mixes_speculation(program: Path) -> bool:
    """Whether --spec-type takes a list, in which a draft model is one kind. Older builds do not."""
    try:
        return "draft-simple" in run(program, ["--help"], {})[0]
    except SetupError:
        return False
