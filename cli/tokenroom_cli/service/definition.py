"""Describes a service in terms that suit both systemd and launchd."""

import math
import os
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from tokenroom_cli.service import variables
from tokenroom_cli.settings import Settings
from tokenroom_protocol.errors import SetupError

RESTART_S = 5
_SPARE_STOP_S = 10


class Receipt(BaseModel):
    """Marks a service's file as ours, and names what was installed with it."""

    variables: list[str]
    secrets: list[str]
    secrets_file: Path


@dataclass(frozen=True)
class Service:
    role: str
    arguments: list[str]
    folder: Path
    variables: dict[str, str]
    secrets: dict[str, str] = field(repr=False)
    secrets_file: Path
    stop_s: int

    @classmethod
    def like_this_process(cls, role: str, arguments: list[str], settings: Settings) -> Self:
        """Return a service with this process's Python, folders and variables."""
        public, secret = variables.from_shell(settings)
        limits = settings.limits
        service = cls(
            role,
            arguments,
            Path.cwd(),
            public,
            {} if role == "forward" else secret,  # a forwarder must hold nothing of the room's
            settings.home.absolute() / "services" / f"{role}.env",
            math.ceil(limits.drain_s + limits.engine_stop_s) + _SPARE_STOP_S,
        )
        for text in (*service.command, str(service.folder), *public.values()):
            if not text.isprintable():
                raise SetupError(
                    f"A service's paths and flags cannot have control characters, as {text!r} does."
                )
        return service

    @property
    def command(self) -> list[str]:
        # A shell comes first: launchd cannot read variables from a file, and systemd refuses
        # a program with a quote in its path. `exec` leaves the role as the main process.
        python = [sys.executable, "-P", "-m", "tokenroom_cli", *self.arguments]
        if self.secrets:
            script = '. "$1" && shift && exec "$@"'
            return ["/bin/sh", "-c", script, "tokenroom", str(self.secrets_file), *python]
        return ["/bin/sh", "-c", 'exec "$@"', "tokenroom", *python]

    @property
    def prints_secret(self) -> bool:
        """Whether its standard output must stay out of the log."""
        return self.role == "forward"

    @property
    def secrets_script(self) -> bytes | None:
        lines = (f"export {name}={shlex.quote(value)}\n" for name, value in self.secrets.items())
        return os.fsencode("".join(lines)) or None

    @property
    def receipt(self) -> Receipt:
        return Receipt(
            variables=list(self.variables),
            secrets=list(self.secrets),
            secrets_file=self.secrets_file,
        )
