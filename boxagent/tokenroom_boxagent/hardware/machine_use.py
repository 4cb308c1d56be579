"""Finds out whether somebody is using this machine, so that it must not sleep."""

import contextlib
import re
import sys
import time
from pathlib import Path

import psutil

from tokenroom_boxagent.system.tools import output_of
from tokenroom_protocol.commands import Device


class MachineUse:
    """Each reading covers the time since the last one. They block, so use a thread."""

    def __init__(self, busy_percent: float) -> None:
        self._busy_percent = busy_percent
        self._read_at = time.monotonic()
        self._cpu_s = _busy_cpu_seconds()
        self._terminals = _terminal_times()

    def read(self, gpus: list[Device]) -> str | None:
        """Return how the machine has been used, or None if it has not."""
        now, cpu_s, terminals = time.monotonic(), _busy_cpu_seconds(), _terminal_times()
        elapsed_s = now - self._read_at
        cpu_percent = 100 * (cpu_s - self._cpu_s) / elapsed_s
        # Times are only compared for a change, so it does not matter if the clock is set.
        has_typed = bool(terminals.items() - self._terminals.items())
        self._read_at, self._cpu_s, self._terminals = now, cpu_s, terminals
        if has_typed:
            return "somebody is using a terminal"
        if _mac_has_input(elapsed_s) if sys.platform == "darwin" else _has_busy_desktop():
            return "somebody is using the desktop"
        if any((gpu.load_percent or 0) >= self._busy_percent for gpu in gpus):
            return "a GPU is busy"
        return "the CPU is busy" if cpu_percent >= self._busy_percent else None


def _busy_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def _terminal_times() -> dict[str, int]:
    """Return when each login's terminal was last typed into, which is how `w` tells idleness."""
    times = {}
    for login in psutil.users():
        with contextlib.suppress(OSError):
            if login.terminal:
                times[login.terminal] = Path("/dev", login.terminal).stat().st_atime_ns
    return times


def _has_busy_desktop() -> bool:
    """Ask logind. A desktop tells it once its user has been away for a while."""
    sessions = re.findall(
        r"^\s*(\w+)\s", output_of("loginctl", "list-sessions", "--no-legend"), re.M
    )
    if not sessions:
        return False
    wanted = (f"--property={name}" for name in ("Type", "Class", "Active", "IdleHint"))
    described = output_of("loginctl", "show-session", *wanted, *sessions).split("\n\n")
    return any(
        {"Class=user", "Active=yes", "IdleHint=no"} <= lines
        and not lines.isdisjoint({"Type=x11", "Type=wayland"})
        for lines in (set(session.split()) for session in described)
    )


def _mac_has_input(within_s: float) -> bool:
    idle_ns = re.search(r'"HIDIdleTime" = (\d+)', output_of("ioreg", "-r", "-c", "IOHIDSystem"))
    return idle_ns is not None and int(idle_ns[1]) / 1e9 < within_s
