"""Keeps one MCP server connected, starts it again when it dies, and calls its tools."""

import asyncio
import contextlib
import logging
import time
from typing import Any

import structlog
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError

from tokenroom_common.backoff import Backoff
from tokenroom_gateway.agents.config import ServerConfig
from tokenroom_gateway.agents.servers.faults import ServerDownError
from tokenroom_gateway.agents.servers.http import HttpTransport
from tokenroom_gateway.agents.servers.outputs import output_of
from tokenroom_gateway.agents.servers.stdio import StdioTransport
from tokenroom_gateway.agents.tools import ToolOutput
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.chat import Function

log = structlog.get_logger()

_MOST_PAGES = 100
_CHECK_S = 5
_MAY_HAVE_RUN = "The tool may or may not have done its work."


class _Connection:
    """One try at a server, from its start to its end."""

    def __init__(self) -> None:
        self.client: Client | None = None
        self.end_reason = ""
        self.has_answered = False
        self.settled = asyncio.Event()
        """Set once it is ready, or has failed."""
        self.needs_check = asyncio.Event()
        self.check_s = 0.0

    def check_within(self, seconds: float) -> None:
        """Have the connection ended, unless the server answers a question within this time."""
        self.check_s = seconds
        self.needs_check.set()

    def end(self, reason: str) -> None:
        self.client, self.end_reason = None, self.end_reason or reason
        self.needs_check.set()


class McpServer:
    """A `ToolServer`. All runs of its agent share one connection."""

    def __init__(self, agent: str, name: str, config: ServerConfig, limits: Limits) -> None:
        for library in map(logging.getLogger, ("mcp", "client")):  # the SDK quotes messages
            library.handlers, library.propagate = [logging.NullHandler()], False
        self.functions: dict[str, Function] = {}
        self.problem = "has not answered yet"
        self._name = name
        self._names = {"agent": agent, "server": name}
        self._config = config
        self._limits = limits
        self._connection = self._first = _Connection()
        self._next = _Connection()
        self._is_needed = asyncio.Event()
        self._logged_problem = ""

    async def run(self) -> None:
        backoff = Backoff(first_s=0.5, longest_s=30, healthy_s=30)
        while True:
            began = time.monotonic()
            await self._serve(self._connection)
            self._connection, self._next = self._next, _Connection()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(backoff.next_delay(time.monotonic() - began)):
                    await self._is_needed.wait()
            self._is_needed.clear()

    async def wait_for_first_try(self) -> None:
        await self._first.settled.wait()

    async def try_again(self) -> None:
        await self._ready_connection()

    async def _ready_connection(self) -> _Connection:
        """Return the open connection, or else the outcome of the next try, which starts now."""
        connection = self._next if self._connection.end_reason else self._connection
        if not connection.settled.is_set():
            self._is_needed.set()
            await connection.settled.wait()
            self._is_needed.clear()
        return connection

    async def _serve(self, connection: _Connection) -> None:
        """Connect, and return once the connection has ended."""
        config, limits = self._config, self._limits
        transport = (
            HttpTransport(config, limits)
            if config.url
            else StdioTransport(config, limits, connection.end)
        )
        try:
            async with (
                asyncio.timeout(limits.tool_start_s) as start_limit,
                Client(transport.connect(), cache=None, validate_tool_results=False) as client,
            ):
                self._note_tools(await _list_tools(client))
                start_limit.reschedule(None)
                connection.client, connection.has_answered = client, True
                connection.settled.set()
                await self._watch(connection, client)
        except Exception as error:  # whatever a server does, the gateway goes on
            if start_limit.expired():
                late = f"did not answer within {limits.tool_start_s:g} s (limit tool_start_s)"
                connection.end_reason = late
            connection.end(self._reason_for(error))
        finally:
            connection.end("was stopped with the gateway")
            connection.settled.set()
        self.problem = connection.end_reason
        if self.problem != self._logged_problem:
            # Once it has been sent arguments, its words may quote them.
            said = "" if connection.has_answered else shorten(transport.last_error(), 300)
            details = {"said": said} if said else {}
            log.warning("tool_server_down", **self._names, reason=self.problem, **details)
            self._logged_problem = self.problem

    async def _watch(self, connection: _Connection, client: Client) -> None:
        """Return once the server has gone. After a call has failed, check that it still answers."""
        while not connection.end_reason:
            await connection.needs_check.wait()
            connection.needs_check.clear()
            if connection.end_reason:
                return
            try:
                async with asyncio.timeout(connection.check_s):
                    await client.list_tools()
            except TimeoutError:
                connection.end("has stopped answering")
            except MCPError as error:
                connection.end(self._reason_for(error))

    def _reason_for(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        match error:
            case ServerDownError():
                return str(error)
            case ConnectionClosedError():
                return "cannot be reached" if self._config.url else "closed the connection"
        check = "`url` and `headers`" if self._config.url else "`command`"
        return f"does not answer as an MCP server (check its {check})"

    def _note_tools(self, offered: dict[str, Function]) -> None:
        self.functions = {name: offered[name] for name in self._config.tools if name in offered}
        self.problem = self._logged_problem = ""
        log.info("tool_server_ready", **self._names, tools=len(self.functions))
        if missing := ", ".join(name for name in self._config.tools if name not in offered):
            self.problem = f"does not have {missing} (check its `tools`)"
            has = shorten(", ".join(offered), 1000)
            log.warning("tools_missing", **self._names, missing=missing, offered=has)

    async def call(self, tool: str, arguments: dict[str, Any]) -> ToolOutput:
        try:
            try:
                return await self._call(tool, arguments)
            except SessionNotFoundError:  # a restarted server has refused the call, not run it
                return await self._call(tool, arguments)
        except MCPError as error:
            return ToolOutput.error(shorten(error.message, self._limits.tool_result_chars))
        except Exception:  # such as a result that is not valid MCP
            return ToolOutput.error(f"The server's answer cannot be read. {_MAY_HAVE_RUN}")

    async def _call(self, tool: str, arguments: dict[str, Any]) -> ToolOutput:
        connection, limits = await self._ready_connection(), self._limits
        server = f"The server {self._name!r}"
        if connection.client is None:
            return ToolOutput.error(f"{server} {connection.end_reason}. The tool was not run.")
        try:
            async with asyncio.timeout(limits.tool_call_s):
                return output_of(await connection.client.call_tool(tool, arguments), limits)
        except SessionNotFoundError:
            connection.end("has forgotten the session")
            raise
        except ConnectionClosedError as error:
            connection.check_within(min(_CHECK_S, limits.tool_start_s))
            reason = connection.end_reason or self._reason_for(error)
            return ToolOutput.error(f"{server} {reason}. {_MAY_HAVE_RUN}")
        except TimeoutError:
            connection.check_within(min(_CHECK_S, limits.tool_start_s))
            late = f"No result came within {limits.tool_call_s:g} s (limit tool_call_s)."
            return ToolOutput.error(f"{late} {_MAY_HAVE_RUN}")
        except asyncio.CancelledError:
            # The client may have left because the server hangs. Or the tool is just slow.
            connection.check_within(limits.tool_call_s)
            raise


async def _list_tools(client: Client) -> dict[str, Function]:
    functions, cursor = {}, None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            functions[tool.name] = Function.model_construct(
                name=tool.name, description=tool.description, parameters=tool.input_schema
            )
        if (cursor := page.next_cursor) is None:
            break
    return functions
