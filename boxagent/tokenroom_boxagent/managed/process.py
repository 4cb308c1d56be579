"""Starts and stops an engine's process, and reads its output line by line."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from tokenroom_boxagent.managed.pid_file import PidFile
from tokenroom_boxagent.system.process_guard import guarded

_LINE_BYTES = 1000


class EngineProcess(asyncio.SubprocessProtocol):
    """A running engine. asyncio's `Process` would miss its exit while a child holds its pipes."""

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self.exited = asyncio.Event()
        self.output_ended = asyncio.Event()
        self._on_line = on_line
        self._unfinished_line = b""
        self._transport: asyncio.SubprocessTransport

    @property
    def pid(self) -> int:
        return self._transport.get_pid()

    @property
    def exit_code(self) -> int | None:
        return self._transport.get_returncode()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        lines = [line[:_LINE_BYTES] for line in (self._unfinished_line + data).split(b"\n")]
        self._unfinished_line = lines.pop()
        for line in lines:
            self._on_line(line.decode(errors="replace"))

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.pipe_data_received(fd, b"\n")
            self.output_ended.set()

    def process_exited(self) -> None:
        self.exited.set()

    def signal_group(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    async def stop(self, timeout_s: float) -> None:
        try:
            self.signal_group(signal.SIGTERM)
            await _wait(self.exited, timeout_s)  # llama-server sometimes hangs on SIGTERM
        finally:
            self.signal_group(signal.SIGKILL)
        await _wait(self.exited, timeout_s)
        await _wait(self.output_ended, 1)


@contextlib.asynccontextmanager
async def running(
    command: Sequence[str],
    environment: Mapping[str, str],
    stop_s: float,
    pid_file: PidFile,
    on_line: Callable[[str], None],
) -> AsyncIterator[EngineProcess]:
    """Start the process. Leaving the block ends it, and all that it started."""
    transport, process = await asyncio.get_running_loop().subprocess_exec(
        lambda: EngineProcess(on_line),
        *guarded(command),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=dict(environment),
        start_new_session=True,
    )
    with pid_file.recorded(process.pid):
        try:
            yield process
        finally:
            with contextlib.closing(transport):
                await process.stop(stop_s)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
