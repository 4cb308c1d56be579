"""Slow file work, off the event loop and with progress."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, ParamSpec, TypeVar

from filelock import FileLock, Timeout

from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError

P = ParamSpec("P")
T = TypeVar("T")

Progress = Callable[[str, int, int], None]
"""Takes what is being done, and the bytes done and in all; 0 in all means unknown."""

_LONGEST_FETCH_S = 4 * 3600
_READ_PATIENCE_S = 0.5


class _AbandonedError(BaseException):
    pass


async def run_with_progress(work: Callable[[Progress], T], progress: Progress) -> T:
    """Cancelling returns at once, and the work ends at its next report."""
    loop = asyncio.get_running_loop()
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()
    abandoned = threading.Event()

    def report(task: str, done: int, total: int) -> None:
        if abandoned.is_set():
            raise _AbandonedError
        loop.call_soon_threadsafe(progress, task, done, total)

    def run() -> None:
        try:
            outcome.set_result(work(report))
        except _AbandonedError:
            outcome.set_exception(concurrent.futures.CancelledError())
        except OSError as error:
            place = error.filename or "the model folder"
            outcome.set_exception(SetupError(f"Cannot use {place}: {plain_reason(error)}."))
        except Exception as error:
            outcome.set_exception(error)

    # Not the loop's executor: Python would wait for its threads after Ctrl-C.
    threading.Thread(target=run, name="tokenroom-files", daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    finally:
        abandoned.set()


async def run_in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a short piece of file work in a thread, because a busy disk can make it long."""
    return await run_with_progress(lambda _: work(*args, **kwargs), lambda *_: None)


class CachedRead(Generic[T]):
    """A value that is read from disk in a thread. While the disk is busy, the last one serves."""

    def __init__(self, read: Callable[[], T], initial: T) -> None:
        self.latest = initial
        self._read = read
        self._reading: asyncio.Task[None] | None = None

    async def refresh(self) -> T:
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._update())
        await asyncio.wait([self._reading], timeout=_READ_PATIENCE_S)
        return self.latest

    async def _update(self) -> None:
        self.latest = await run_in_thread(self._read)


@contextlib.contextmanager
def exclusively(
    target: Path, progress: Progress, patience_s: int = _LONGEST_FETCH_S
) -> Iterator[None]:
    """Several boxes on one machine share the cache."""
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    for _ in range(patience_s):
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
