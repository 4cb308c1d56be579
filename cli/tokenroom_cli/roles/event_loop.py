"""Runs a command's coroutine: the event loop, signals, and errors that end the process."""

import asyncio
import contextlib
import gc
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import structlog

from tokenroom_protocol.errors import TokenroomError

Work = Coroutine[Any, Any, None]


def run_until_stopped(
    work: Work, finish: Callable[[], Work] | None = None, finish_s: float = 0
) -> None:
    """A signal cancels the work. The first SIGTERM runs `finish` before that, for `finish_s`."""
    if sys.platform == "win32":
        factory = None
    else:
        import uvloop

        factory = uvloop.new_event_loop
        _allow_many_connections()
    try:
        with asyncio.Runner(loop_factory=factory) as runner:
            runner.run(_stoppable(work, finish, finish_s))
    except BaseExceptionGroup as group:
        # Task groups wrap errors; the user needs only the one that ended the rest.
        cause: BaseException | None = group.subgroup(TokenroomError)
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise cause or group from None


async def _stoppable(work: Work, finish: Callable[[], Work] | None, finish_s: float) -> None:
    # What the imports made lives for ever, so the collector need not look at it again.
    gc.freeze()
    task = asyncio.create_task(work)
    finishing: list[asyncio.Task[None]] = []

    async def finish_and_stop(first: Work) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(first, finish_s)
        task.cancel()

    def on_signal(number: int) -> None:
        if number == signal.SIGTERM and finish is not None and not finishing:
            finishing.append(asyncio.create_task(finish_and_stop(finish())))
        else:
            task.cancel()

    if sys.platform != "win32":
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, _log_tasks)
    with contextlib.suppress(asyncio.CancelledError):
        await task


def _log_tasks() -> None:
    structlog.get_logger().warning("diagnostics", tasks=len(asyncio.all_tasks()))


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is below our limits on peers and clients."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65536, 10240):  # macOS refuses more than the second
        with contextlib.suppress(ValueError, OSError):
            most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
            return
