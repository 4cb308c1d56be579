"""Runs a role under launchd on a Mac: as a daemon for root, otherwise as the user's agent."""

import os
import plistlib
import re
import shlex
import time
from pathlib import Path
from xml.parsers.expat import ExpatError

from tokenroom_cli.service.definition import RESTART_S, Service
from tokenroom_cli.service.manager import State, run
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError

SYSTEM_LIBRARY = Path("/Library")
_RECEIPT = "X-Tokenroom"
_POLL_S = 0.1


class Launchd:
    def __init__(self, role: str) -> None:
        self._uid = os.geteuid()
        self._label = f"tokenroom.{role}"
        self._domain = f"gui/{self._uid}" if self._uid else "system"
        self._target = f"{self._domain}/{self._label}"
        library = Path.home() / "Library" if self._uid else SYSTEM_LIBRARY
        folder = library / ("LaunchAgents" if self._uid else "LaunchDaemons")
        self.path = folder / f"{self._label}.plist"
        self._log = library / "Logs" / "tokenroom" / f"{role}.log"
        self.logs_command = f"tail -f {shlex.quote(str(self._log))}"

    def render(self, service: Service) -> bytes:
        return plistlib.dumps(
            {
                "Label": self._label,
                _RECEIPT: service.receipt.model_dump_json(),
                "ProgramArguments": service.command,
                "WorkingDirectory": str(service.folder),
                "EnvironmentVariables": service.variables,
                "StandardOutPath": os.devnull if service.prints_secret else str(self._log),
                "StandardErrorPath": str(self._log),
                "RunAtLoad": True,
                "KeepAlive": True,
                "ThrottleInterval": RESTART_S,
                "ExitTimeOut": service.stop_s,
                "ProcessType": "Interactive",  # or launchd throttles its CPU and disk
            }
        )

    def receipt_in(self, content: bytes) -> str:
        try:
            return str(plistlib.loads(content)[_RECEIPT])
        except (ValueError, LookupError, TypeError, ExpatError):
            return ""

    def state(self) -> State:
        try:
            run("launchctl", "print", self._domain)
        except SetupError as error:
            raise SetupError(
                f"{error.message} An agent needs this user to be logged in at the Mac's screen. "
                "Log in there, or use sudo for a service that needs no login."
            ) from None
        loaded = self._loaded()
        file = re.search(r"^\s*path = (.+)", loaded or "", re.MULTILINE)
        return State(self.path.exists(), loaded is not None, Path(file[1]) if file else None)

    def reload(self) -> None:
        """Do nothing: launchd reads the file at each start."""

    def enable(self) -> None:
        try:
            self._log.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise SetupError(f"Cannot create {self._log.parent}: {plain_reason(error)}.") from None
        run("launchctl", "enable", self._target)

    def disable(self) -> None:
        """Do nothing: deleting the file is enough, and `launchctl disable` would outlast it."""

    def restart(self) -> None:
        self.stop()
        run("launchctl", "bootstrap", self._domain, str(self.path))

    def stop(self) -> None:
        if self._loaded() is None:
            return
        try:
            run("launchctl", "bootout", self._target)
        except SetupError as error:
            if "in progress" not in error.message:
                raise
        # `bootout` returns while the role still drains. launchd kills it after ExitTimeOut.
        while self._loaded() is not None:
            time.sleep(_POLL_S)

    def keep_after_logout(self) -> str:
        if self._uid:
            return "It runs whenever you are logged in. To need no login, install it with sudo."
        return "It starts at every boot, and needs no login."

    def _loaded(self) -> str | None:
        """Return launchd's description of the service, or None if it is not loaded."""
        try:
            return run("launchctl", "print", self._target)
        except SetupError:
            return None
