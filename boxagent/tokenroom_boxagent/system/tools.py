"""Asks the system's own programs, such as loginctl or rocm-smi."""

import contextlib
import os
import shutil
import subprocess

_TIMEOUT_S = 5
_MORE_FOLDERS = ("/opt/rocm/bin", "/usr/sbin")


def output_of(tool: str, *arguments: str) -> str:
    """Return what a tool prints, or nothing if it is missing or hangs."""
    path = os.pathsep.join([os.environ.get("PATH", ""), *_MORE_FOLDERS])
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if program := shutil.which(tool, path=path):
            done = subprocess.run(
                [program, *arguments], capture_output=True, timeout=_TIMEOUT_S, check=False
            )
            return done.stdout.decode(errors="replace")
    return ""
