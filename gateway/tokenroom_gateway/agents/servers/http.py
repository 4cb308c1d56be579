"""Reaches an MCP server over streamable HTTP, with a bound on what it may send."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client

from tokenroom_gateway.agents.config import ServerConfig
from tokenroom_gateway.agents.servers.faults import too_large
from tokenroom_protocol.limits import Limits


class HttpTransport:
    def __init__(self, config: ServerConfig, limits: Limits) -> None:
        self._config = config
        self._limits = limits
        self._status: int | None = None

    def last_error(self) -> str:
        return f"HTTP status {self._status}" if self._status else ""

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Any]:
        assert self._config.url is not None
        client = httpx2.AsyncClient(
            # A compressed body could grow past any bound.
            headers={"Accept-Encoding": "identity"} | self._config.headers,
            timeout=httpx2.Timeout(None, connect=self._limits.tool_start_s),
            trust_env=False,
            event_hooks={"response": [self._bound_body]},
        )
        transport = streamable_http_client(
            self._config.url,
            http_client=client,
            max_sse_event_size=self._limits.tool_message_bytes,
            terminate_on_close=False,  # that request would wait for ever on a server that hangs
            keep_open_on_network_error=True,
        )
        async with client, transport as streams:
            yield streams

    async def _bound_body(self, response: httpx2.Response) -> None:
        """The SDK bounds each event of a stream, but reads any other body whole."""
        self._status = response.status_code
        is_events = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        if not (is_events and response.is_success):
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _BoundedBody(response.stream, self._limits)


class _BoundedBody(httpx2.AsyncByteStream):
    def __init__(self, body: httpx2.AsyncByteStream, limits: Limits) -> None:
        self._body = body
        self._limits = limits

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for data in self._body:
            if (size := size + len(data)) > self._limits.tool_message_bytes:
                raise httpx2.StreamError(f"the server {too_large(self._limits)}")
            yield data

    async def aclose(self) -> None:
        await self._body.aclose()
