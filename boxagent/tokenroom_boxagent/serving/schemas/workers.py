"""Hands jobs to the processes of `worker.py`, which start when they are first needed."""

import asyncio
import atexit
import contextlib
import queue
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import orjson

from tokenroom_protocol.errors import ModelError

_WORKERS = 2  # so that one slow schema holds up no other request
_COMMAND = (sys.executable, "-P", "-m", f"{__package__}.worker")

_threads = ThreadPoolExecutor(_WORKERS, "tokenroom-schemas")
_idle = queue.LifoQueue[subprocess.Popen[bytes]]()


class TooSlowError(Exception):
    """The job used up its CPU time."""


async def run(tasks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the reply to each task."""
    line = orjson.dumps(tasks) + b"\n"
    replies: list[dict[str, Any]] = orjson.loads(
        await asyncio.get_running_loop().run_in_executor(_threads, _exchange, line)
    )
    return replies


def _exchange(line: bytes) -> bytes:
    process = _take()
    assert process.stdin is not None and process.stdout is not None
    with contextlib.suppress(OSError):
        process.stdin.write(line)
        process.stdin.flush()
        if (reply := process.stdout.readline()).endswith(b"\n"):
            _idle.put(process)
            return reply
    if _end(process) == -signal.SIGPROF:
        raise TooSlowError
    raise ModelError("The box's process for JSON Schemas has failed. The box's log says why.")


def _take() -> subprocess.Popen[bytes]:
    with contextlib.suppress(queue.Empty):
        while (process := _idle.get_nowait()).poll() is not None:
            _end(process)
        return process
    pipe = subprocess.PIPE
    try:
        # In its own session, so that Ctrl-C reaches only the box.
        return subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, start_new_session=True)
    except OSError as error:
        raise ModelError(f"The box cannot start its process for JSON Schemas: {error}.") from None


def _end(process: subprocess.Popen[bytes]) -> int:
    with contextlib.suppress(OSError), process:  # which closes the pipes, and waits
        process.kill()
    return process.wait()


@atexit.register
def _end_all() -> None:
    while not _idle.empty():
        _end(_idle.get())
