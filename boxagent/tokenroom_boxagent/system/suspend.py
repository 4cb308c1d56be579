"""Suspends this machine, and notices when it has been suspended."""

import asyncio
import contextlib
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.text import shorten

_SYSTEMD = ("systemctl", "--no-ask-password", "--check-inhibitors=yes", "suspend")
_MAC = ("pmset", "sleepnow")
_FIX = "Let this user suspend the machine, or set TOKENROOM_SLEEP_COMMAND."
_POLL_S = 0.02
_STALL_S = 0.5
_CLOCK_NOISE_S = 0.5


def sleep_command(own: str | None) -> list[str]:
    """Return the user's command or else the system's, or raise why there is none."""
    try:
        command = shlex.split(own) if own else list(_MAC if sys.platform == "darwin" else _SYSTEMD)
    except ValueError as error:
        raise SetupError(f"Bad TOKENROOM_SLEEP_COMMAND: {str(error).lower()}.") from None
    if not shutil.which(command[0]):
        raise SetupError(
            f"--sleep-after needs the program {shorten(command[0])!r}, which is not here. "
            "Set TOKENROOM_SLEEP_COMMAND to a command that suspends this machine."
        )
    return command


def _suspended_s() -> float:
    """Return the difference of two clocks. One stops during a suspend, and nobody sets either."""
    if sys.platform == "darwin":
        return time.clock_gettime(time.CLOCK_MONOTONIC_RAW) - time.monotonic()
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()


class SuspendClock:
    def __init__(self) -> None:
        self._suspended_s = _suspended_s()

    def has_slept(self) -> bool:
        """Return whether the machine has been suspended since the last call."""
        before, self._suspended_s = self._suspended_s, _suspended_s()
        return self._suspended_s - before > _CLOCK_NOISE_S


async def suspend(
    command: Sequence[str], clock: SuspendClock, is_wanted: Callable[[], bool], start_s: float
) -> bool:
    """Run the command, and return once the machine is awake again. Raise if it does not sleep.

    Some commands end before the machine sleeps, and others after it has woken. Return True only if
    the kernel confirms a suspend. Otherwise, as in a virtual machine, it may be yet to come.
    """
    with tempfile.TemporaryFile() as output:
        try:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        except OSError as error:
            raise SetupError(f"Cannot run {command[0]}: {plain_reason(error)}. {_FIX}") from None
        started_at = looked_at = time.monotonic()
        while not clock.has_slept():
            now, code = time.monotonic(), process.returncode
            is_overdue = now - started_at >= start_s
            if code:
                output.seek(0)
                said = shorten(" ".join(output.read(4096).decode(errors="replace").split()), 300)
                raise SetupError(f"{command[0]} exited with code {code}: {said!r}. {_FIX}")
            if now - looked_at >= _STALL_S or (code == 0 and is_wanted()):
                return False
            if is_overdue and (code == 0 or is_wanted()):
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                raise SetupError(
                    f"{command[0]} ran, but the machine did not sleep "
                    f"(limit sleep_start_s: {start_s:g})."
                )
            looked_at = now
            await asyncio.sleep(_POLL_S)
        return True
