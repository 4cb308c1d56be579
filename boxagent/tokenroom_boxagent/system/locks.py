"""File locks that the kernel lets go of when their process dies."""

import contextlib
import fcntl
import os
from pathlib import Path

from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError


def try_lock(path: Path, stack: contextlib.ExitStack, *, shared: bool = False) -> bool:
    """Holds the lock until `stack` closes. False if another holder is in the way."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # works on other users' files too
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    except OSError:
        pass  # a network file system without locks
    stack.callback(os.close, descriptor)
    return True


def try_lock_state(folder: Path, stack: contextlib.ExitStack) -> bool:
    """Takes a box's state folder, which only one process may change."""
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        return try_lock(folder / "lock", stack)
    except OSError as error:
        raise SetupError(
            f"Cannot keep pins in {folder}: {plain_reason(error)}. "
            "Set TOKENROOM_HOME to a writable folder."
        ) from None
