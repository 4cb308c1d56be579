"""Runs an MCP server as a child process, and carries the SDK's messages over its pipes.

The SDK's own `stdio_client` buffers a line of any length, sends the server's errors to our log,
and leaves a hung server running if the gateway is killed.
"""

import asyncio
import contextlib
import os
import re
import signal
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from tokenroom_common.os_errors import plain_reason
from tokenroom_gateway.agents.config import ServerConfig
from tokenroom_gateway.agents.servers.faults import ServerDownError, too_large
from tokenroom_protocol.limits import Limits

Streams = tuple[
    MemoryObjectReceiveStream[SessionMessage | Exception], MemoryObjectSendStream[SessionMessage]
]

_ALSO_INHERITED = ("LANG", "LC_ALL", "SSL_CERT_DIR", "SSL_CERT_FILE", "TMPDIR", "TZ")
# However the gateway ends, the watcher's input closes, and it kills the server's process group.
_WATCHER = 'read _; kill -s KILL -- "-$0"'
_EXIT_WAIT_S = 1
_EXIT_POLL_S = 0.02
_IDLE_POLL_S = 0.5
_STDERR_BYTES = 2048
_SHORTEST_SECRET = 6


class StdioTransport:
    def __init__(
        self, config: ServerConfig, limits: Limits, on_down: Callable[[str], None]
    ) -> None:
        """`on_down` is told why the server has gone."""
        self._config = config
        self._limits = limits
        self._on_down = on_down
        self._stderr = b""

    def last_error(self) -> str:
        """Return the last line of its standard error, without its `env` and URLs' passwords."""
        text = self._stderr.decode(errors="replace").strip()
        for value in self._config.env.values():
            text = text.replace(value, "...") if len(value) >= _SHORTEST_SECRET else text
        return re.sub(r"://[^\s/]*@", "://...@", text.rpartition("\n")[2])

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Streams]:
        to_sdk, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, from_sdk = anyio.create_memory_object_stream[SessionMessage]()
        async with contextlib.AsyncExitStack() as stack:
            for stream in (to_sdk, incoming, outgoing, from_sdk):
                stack.enter_context(stream)

            def start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
                stack.callback((task := asyncio.create_task(work)).cancel)
                return task

            process = await self._spawn()
            stack.push_async_callback(_kill, process)
            watcher = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _WATCHER, str(process.pid)),
                stdin=PIPE,
                stdout=DEVNULL,
                stderr=DEVNULL,
                env={},
                start_new_session=True,
            )
            stack.push_async_callback(watcher.communicate, b"\n")
            start(self._keep_stderr(process))
            start(_write(process, from_sdk))
            start(self._report_end(process, start(self._read(process, to_sdk)), to_sdk))
            stack.push_async_callback(_ask_to_stop, process)
            yield incoming, outgoing

    async def _spawn(self) -> Process:
        config = self._config
        assert config.command is not None
        inherited = {name: os.environ[name] for name in _ALSO_INHERITED if name in os.environ}
        try:
            return await asyncio.create_subprocess_exec(
                *map(os.path.expanduser, config.command),
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                cwd=config.cwd,
                env=get_default_environment() | inherited | config.env,
                limit=self._limits.tool_message_bytes,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            reason = plain_reason(error) if isinstance(error, OSError) else error
            program, *arguments = config.command[0].split() or [""]
            fix = "check its `command` and `cwd`" if config.cwd else "check its `command`"
            fix = "give each word of its `command` its own quotes" if arguments else fix
            raise ServerDownError(f"cannot be started as {program!r}: {reason} ({fix})") from None

    async def _read(
        self, process: Process, to_sdk: MemoryObjectSendStream[SessionMessage | Exception]
    ) -> None:
        assert process.stdout is not None
        with contextlib.suppress(asyncio.IncompleteReadError, anyio.BrokenResourceError):
            while True:
                try:
                    line = await process.stdout.readuntil()
                    message = jsonrpc_message_adapter.validate_json(line, by_name=False)
                except asyncio.LimitOverrunError:
                    self._on_down(too_large(self._limits))
                    return
                except ValueError:  # many servers print more than their messages
                    await asyncio.sleep(0)
                else:
                    await to_sdk.send(SessionMessage(message))

    async def _report_end(
        self,
        process: Process,
        reading: asyncio.Task[None],
        to_sdk: MemoryObjectSendStream[SessionMessage | Exception],
    ) -> None:
        # A child of the server may hold its output open, so watch the process too.
        while process.returncode is None and not reading.done():
            await asyncio.wait([reading], timeout=_IDLE_POLL_S)
        await asyncio.wait([reading], timeout=_EXIT_POLL_S)
        status = await _exit_status(process)
        self._on_down("closed its output" if status is None else f"exited with status {status}")
        to_sdk.close()

    async def _keep_stderr(self, process: Process) -> None:
        assert process.stderr is not None
        while data := await process.stderr.read(2**20):
            self._stderr = (self._stderr + data[-_STDERR_BYTES:])[-_STDERR_BYTES:]


async def _write(process: Process, from_sdk: MemoryObjectReceiveStream[SessionMessage]) -> None:
    assert process.stdin is not None
    with from_sdk, contextlib.suppress(OSError, RuntimeError, anyio.ClosedResourceError):
        async for sent in from_sdk:
            line = sent.message.model_dump_json(by_alias=True, exclude_unset=True)
            process.stdin.write(line.encode() + b"\n")
            await process.stdin.drain()


async def _ask_to_stop(process: Process) -> None:
    """Close the server's input, and then send SIGTERM, as MCP's specification says."""
    assert process.stdin is not None
    process.stdin.close()
    if await _exit_status(process) is None:
        _signal_group(process, signal.SIGTERM)
        await _exit_status(process)


async def _kill(process: Process) -> None:
    """Kill the server's process group, and read its pipes to their end, which closes them."""
    _signal_group(process, signal.SIGKILL)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_EXIT_WAIT_S):
            for pipe in (process.stdout, process.stderr):
                while pipe is not None and await pipe.read(2**20):
                    pass
            await process.wait()


async def _exit_status(process: Process) -> int | None:
    """Wait briefly for the exit. `Process.wait` would also wait for the pipes to close."""
    for _ in range(round(_EXIT_WAIT_S / _EXIT_POLL_S)):
        if process.returncode is not None:
            break
        await asyncio.sleep(_EXIT_POLL_S)
    return process.returncode


def _signal_group(process: Process, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
