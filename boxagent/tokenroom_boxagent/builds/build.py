"""One installed llama-server, and the questions that it answers without a model."""

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenroom_boxagent.builds.failures import complaint_in, explain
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
class Build:
    channel: str
    """Where it comes from: the tag of one of llama.cpp's releases, CONDA or OWN."""
    variant: Variant | None
    """None for the user's own build."""
    program: Path
    tag: str = ""

    @property
    def is_own(self) -> bool:
        return self.variant is None

    @property
    def key(self) -> str:
        return f"{self.channel} {self.variant}" if self.variant else self.channel

    @property
    def title(self) -> str:
        if self.variant is None:
            return str(self.program)
        return title_of(self.channel, self.variant)

    @property
    def fit_program(self) -> Path:
        return self.program.resolve().with_name("llama-fit-params")


@dataclass(frozen=True)
class DeviceList:
    devices: list[ListedDevice]
    complaint: str = ""
    """What the engine said beside the list, such as why a backend did not start."""


def title_of(channel: str, variant: Variant) -> str:
    return f"conda-forge's {variant} build" if channel == CONDA else f"{channel} for {variant}"


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """The agent's variables without its secrets."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_OUR_VARIABLES)}
    # At a crash, ggml would otherwise start a debugger, whose output buries the cause.
    return {"GGML_NO_BACKTRACE": "1"} | inherited | dict(extra)


def run(program: Path, arguments: Sequence[str], variables: Mapping[str, str]) -> tuple[str, str]:
    """Runs a short-lived program, and returns its stdout and stderr. Raises if it fails."""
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
        raise explain((done.stderr + done.stdout).splitlines(), done.returncode)
    return done.stdout, done.stderr


def list_devices(program: Path, variables: Mapping[str, str]) -> DeviceList:
    listed, logged = run(program, ["--list-devices"], variables)
    return DeviceList(parse_listing(listed + logged), complaint_in(logged))


def examine_own(program: Path, variables: Mapping[str, str]) -> tuple[Build, list[ListedDevice]]:
    """The user's program may be a wrapper that answers neither question, and still serves."""
    devices, said = [], ""
    with contextlib.suppress(SetupError):
        devices = list_devices(program, variables).devices
        said = "".join(run(program, ["--version"], {}))
    number = re.search(r"(?:\(build|version:) (\d{4,8})\b", said)  # some packagers leave it at 1
    return Build(OWN, None, program, f"b{number[1]}" if number else ""), devices


@functools.lru_cache(maxsize=8)
def mixes_speculation(program: Path) -> bool:
    """Whether --spec-type takes a list, in which a draft model is one kind. Older builds do not."""
    try:
        return "draft-simple" in run(program, ["--help"], {})[0]
    except SetupError:
        return False
