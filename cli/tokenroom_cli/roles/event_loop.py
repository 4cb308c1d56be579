"""Runs a role's event loop until a signal or an error stops it."""

import asyncio
import contextlib
import gc
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import structlog

from tokenroom_protocol.errors import TokenroomError

Run = Coroutine[Any, Any, None]


def run_until_stopped(
    main: Run, finish: Callable[[], Run] | None = None, finish_timeout_s: float = 0
) -> None:
    """Run `main` until a signal cancels it. On the first SIGTERM, wait for `finish` before that."""
    loop_factory = None
    if sys.platform != "win32":
        import uvloop

        loop_factory = uvloop.new_event_loop
        _raise_open_file_limit()
    gc.freeze()  # what the imports created lives for ever, so the collector can skip it
    gc.set_threshold(10_000)  # at the usual 700, it keeps walking over requests that still run
    try:
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.run(_run_with_signals(main, finish, finish_timeout_s))
    except BaseExceptionGroup as group:
        # Task groups wrap errors, but the user needs only the one that stopped the role.
        cause: BaseException | None = group.subgroup(TokenroomError)
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise cause or group from None


async def _run_with_signals(main: Run, finish: Callable[[], Run] | None, timeout_s: float) -> None:
    task, loop = asyncio.create_task(main), asyncio.get_running_loop()
    finishing: asyncio.Task[None] | None = None

    async def finish_and_stop(finished: Run) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(finished, timeout_s)
        task.cancel()

    def on_sigterm() -> None:
        nonlocal finishing
        if finish is None or finishing:
            task.cancel()
        else:
            finishing = asyncio.create_task(finish_and_stop(finish()))

    if sys.platform != "win32":
        loop.add_signal_handler(signal.SIGTERM, on_sigterm)
        loop.add_signal_handler(signal.SIGINT, task.cancel)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            loop.add_signal_handler(signal.SIGHUP, task.cancel)
        loop.add_signal_handler(signal.SIGUSR1, _log_task_count)
    with contextlib.suppress(asyncio.CancelledError):
        await task


def _log_task_count() -> None:
    structlog.get_logger().warning("diagnostics", tasks=len(asyncio.all_tasks()))


def _raise_open_file_limit() -> None:
    """Raise the usual soft limit of 1,024 files, which is below our limits on connections."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65536, 10240):  # macOS refuses more than the second
        with contextlib.suppress(ValueError, OSError):
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
            return
