"""Runs blocking work in a thread, with progress reports and cancellation."""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, ParamSpec, TypeVar

from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError

P = ParamSpec("P")
T = TypeVar("T")

Progress = Callable[[str, int, int], None]
"""Takes the present step, the bytes done and the total bytes. A total of 0 means unknown."""


class _AbandonedError(BaseException):
    """Ends a thread whose caller was cancelled. No `except Exception` in the work catches it."""


async def run_with_progress(work: Callable[[Progress], T], progress: Progress) -> T:
    """Run `work` in a thread. If cancelled, return at once; it ends at its next report."""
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


@dataclass
class CachedRead(Generic[T]):
    """A value that is read in a thread. If a disk or a driver hangs, the last value serves."""

    source: Callable[[], T]
    latest: T
    timeout_s: float = 0.5
    max_age_s: float = 0
    _read_at: float = field(default_factory=time.monotonic)
    _reading: asyncio.Task[None] | None = None

    async def read(self, max_age_s: float | None = None) -> T:
        if time.monotonic() - self._read_at >= (self.max_age_s if max_age_s is None else max_age_s):
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(self._update())
            await asyncio.wait([self._reading], timeout=self.timeout_s)
        return self.latest

    async def _update(self) -> None:
        self.latest = await run_in_thread(self.source)
        self._read_at = time.monotonic()
