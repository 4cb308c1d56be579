"""Takes file locks, which the kernel releases when their process dies."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from tokenroom_boxagent.system.threads import Progress
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError

_LONGEST_DOWNLOAD_S = 4 * 3600


def try_lock(path: Path, stack: contextlib.ExitStack, *, shared: bool = False) -> bool:
    """Lock a file until `stack` closes. Return False if someone else holds the lock."""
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
    """Lock a box's state folder, which only one process may change."""
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        return try_lock(folder / "lock", stack)
    except OSError as error:
        raise SetupError(
            f"Cannot keep pins in {folder}: {plain_reason(error)}. "
            "Set TOKENROOM_HOME to a writable folder."
        ) from None


@contextlib.contextmanager
def download_lock(
    target: Path, progress: Progress, timeout_s: int = _LONGEST_DOWNLOAD_S
) -> Iterator[None]:
    """Wait for the lock on a download's folder, which the boxes on one machine share."""
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    for _ in range(timeout_s):
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=1)
            break
        progress(f"Waiting for another process that is fetching {target.name}", 0, 0)
    else:
        raise SetupError(f"Another process is still fetching {target}. Wait for it, or end it.")
    try:
        yield
    finally:
        lock.release()
