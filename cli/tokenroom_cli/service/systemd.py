"""Runs a role as a systemd unit: the system's for root, otherwise the user's own."""

import os
import re
from pathlib import Path

from tokenroom_cli.service.definition import RESTART_S, Service
from tokenroom_cli.service.manager import State, run
from tokenroom_protocol.errors import SetupError

SYSTEM_FOLDER = Path("/etc/systemd/system")
BOOTED_MARK = Path("/run/systemd/system")
"""Exists only if systemd started this machine."""

_UNIT = """\
# Written by `tokenroom service install`, which replaces it. For changes, use `systemctl edit`.
[Unit]
Description=tokenroom {role}
X-Tokenroom={receipt}
{network}StartLimitIntervalSec=0

[Service]
Type=exec
ExecStart={command}
WorkingDirectory={folder}/
{variables}
SyslogIdentifier=tokenroom-{role}
StandardOutput={output}
StandardError=journal
Restart=always
RestartSec={restart_s}
# Only the role gets SIGTERM: its engines must live until their requests have ended.
KillMode=mixed
TimeoutStopSec={stop_s}
# An engine that runs out of memory is restarted by the box; the other cards carry on.
OOMPolicy=continue

[Install]
WantedBy={target}
"""
_AFTER_NETWORK = "Wants=network-online.target\nAfter=network-online.target\n"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


class Systemd:
    def __init__(self, role: str) -> None:
        self._uid = os.geteuid()
        self._scope = ["--user"] if self._uid else []
        self._name = f"tokenroom-{role}.service"
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.path = (config / "systemd" / "user" if self._uid else SYSTEM_FOLDER) / self._name
        unit_flag = "--user-unit" if self._uid else "--unit"
        self.logs_command = f"journalctl {unit_flag} tokenroom-{role} --follow"

    def render(self, service: Service) -> bytes:
        pairs = (_quoted(f"{name}={value}") for name, value in service.variables.items())
        return _UNIT.format(
            role=service.role,
            receipt=service.receipt.model_dump_json(),
            network="" if self._uid else _AFTER_NETWORK,  # a user's systemd has no such target
            command=" ".join(_quoted(word).replace("$", "$$") for word in service.command),
            # This line takes no quotes. The template's slash protects a final space or backslash.
            folder=str(service.folder).rstrip("/").replace("%", "%%"),
            variables="\n".join(f"Environment={pair}" for pair in pairs),
            output="null" if service.prints_secret else "journal",
            restart_s=RESTART_S,
            stop_s=service.stop_s,
            target="default.target" if self._uid else "multi-user.target",
        ).encode()

    def receipt_in(self, content: bytes) -> str:
        found = re.search(r"^X-Tokenroom=(.*)", content.decode(errors="replace"), re.MULTILINE)
        return found[1] if found else ""

    def state(self) -> State:
        if not BOOTED_MARK.is_dir():
            raise SetupError(
                "systemd does not run this machine. In WSL, set systemd=true under [boot] in "
                "/etc/wsl.conf. Elsewhere, use Docker (see docs/deploy.md), or have your own "
                "supervisor run the role's command."
            )
        wanted = "--property=UnitFileState,ActiveState,FragmentPath"
        try:
            lines = self._systemctl("show", wanted, self._name).splitlines()
        except SetupError as error:
            if not self._uid:
                raise
            raise SetupError(
                f"{error.message} Log in as this user directly, without su or sudo. Or run "
                f"`sudo loginctl enable-linger {self._uid}` and set "
                f"XDG_RUNTIME_DIR=/run/user/{self._uid}."
            ) from None
        shown = {name: value for name, _, value in (line.partition("=") for line in lines)}
        return State(
            enabled=shown.get("UnitFileState") == "enabled",
            running=shown.get("ActiveState") in ("active", "activating"),
            file=Path(file) if (file := shown.get("FragmentPath")) else None,
        )

    def reload(self) -> None:
        self._systemctl("daemon-reload")

    def enable(self) -> None:
        self._systemctl("enable", self._name)

    def disable(self) -> None:
        self._systemctl("disable", self._name)

    def restart(self) -> None:
        self._systemctl("restart", self._name)

    def stop(self) -> None:
        self._systemctl("stop", self._name)

    def keep_after_logout(self) -> str:
        if self._uid and not self._lingers():
            try:
                run("loginctl", "--no-ask-password", "enable-linger", str(self._uid))
            except SetupError:
                return (
                    "It stops when you log out, because lingering was refused. To keep it running "
                    f"and start it at boot, run: sudo loginctl enable-linger {self._uid}"
                )
        return "It starts at every boot, and needs no login."

    def _lingers(self) -> bool:
        try:
            return "Linger=yes" in run("loginctl", "show-user", str(self._uid), "--property=Linger")
        except SetupError:
            return False

    def _systemctl(self, *arguments: str) -> str:
        return run("systemctl", *self._scope, *arguments)
