"""What the installer needs from systemd or launchd, and how their programs are run."""

import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple, Protocol

from tokenroom_cli.service.definition import Service
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError


class State(NamedTuple):
    enabled: bool
    running: bool
    file: Path | None
    """Where the manager found a service of this name."""


class Manager(Protocol):
    """Controls the service of one role."""

    path: Path
    logs_command: str

    def render(self, service: Service) -> bytes: ...

    def receipt_in(self, content: bytes) -> str:
        """Return the receipt in a service's file, or nothing if it has none."""

    def state(self) -> State:
        """Return the service's state. Raise with the fix if the manager cannot be reached."""

    def reload(self) -> None: ...

    def enable(self) -> None: ...

    def disable(self) -> None: ...

    def restart(self) -> None: ...

    def stop(self) -> None: ...

    def keep_after_logout(self) -> str:
        """Try to make the service independent of logins, and return when it will run."""


def run(*command: str) -> str:
    """Run a program and return its output. It has no timeout, since a stop waits for requests."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise SetupError(f"Cannot run {command[0]}: {plain_reason(error)}.") from None
    if done.returncode:
        reason = " ".join(done.stderr.split()).rstrip(".") or f"exit code {done.returncode}"
        raise SetupError(f"`{shlex.join(command)}` failed: {reason}.")
    return done.stdout
