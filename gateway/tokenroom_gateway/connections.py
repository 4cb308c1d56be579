"""Tracks the open HTTP connections, and drops those whose client has stalled.

uvicorn waits without limit for a request's head, and for a client to read its answer. Either would
hold one of `http_connections` until a restart.
"""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenroom_gateway.upgrades import UpgradeFilter

# Longer than the idle time of most clients' pools, so that it is they who close a connection.
KEEP_ALIVE_S = 75
_CHECKS_PER_STALL = 4


@dataclass(eq=False)
class _Connection:
    head_deadline: float
    """When the next request's head must have arrived. It does not apply while a request runs."""
    running_requests: int = 0
    unsent_bytes: int = 0
    unsent_since: float = 0


class Connections:
    """The connections of one server. Give uvicorn its `protocol_class()` and its `run_app`."""

    def __init__(self, app: ASGIApp, stall_s: float) -> None:
        self._app = app
        self._stall_s = stall_s
        self._open: dict[_Connection, asyncio.Transport] = {}

    def protocol_class(self) -> type[asyncio.Protocol]:
        """Return uvicorn's protocol, extended to report the events of its transport to us."""
        transports, stall_s = self._open, self._stall_s

        class TrackedProtocol(HttpToolsProtocol):
            def __init__(self, *, app_state: dict[str, Any], **others: Any) -> None:
                self.__connection = _Connection(head_deadline=time.monotonic() + stall_s)
                self.__upgrades = UpgradeFilter()
                # Each request gets a copy of this state in its ASGI scope.
                super().__init__(app_state=app_state | {"connection": self.__connection}, **others)

            def connection_made(self, transport: Any) -> None:
                transports[self.__connection] = transport
                super().connection_made(transport)

            def data_received(self, data: bytes) -> None:
                connection = self.__connection
                connection.head_deadline = min(connection.head_deadline, time.monotonic() + stall_s)
                if data := self.__upgrades.feed(data):
                    super().data_received(data)

            def connection_lost(self, exc: Exception | None) -> None:
                del transports[self.__connection]
                self.__upgrades.close()
                super().connection_lost(exc)

        return TrackedProtocol

    async def run_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request to the app, and mark its connection as busy meanwhile."""
        connection: _Connection = scope["state"]["connection"]
        connection.running_requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            connection.running_requests -= 1
            connection.head_deadline = time.monotonic() + KEEP_ALIVE_S + self._stall_s

    async def drop_stalled(self) -> None:
        """Abort each connection that stalls, until cancelled."""
        while True:
            await asyncio.sleep(self._stall_s / _CHECKS_PER_STALL)
            now = time.monotonic()
            for connection, transport in list(self._open.items()):
                if (unsent := transport.get_write_buffer_size()) != connection.unsent_bytes:
                    connection.unsent_bytes, connection.unsent_since = unsent, now
                if unsent:
                    is_stalled = now - connection.unsent_since >= self._stall_s
                else:
                    is_stalled = not connection.running_requests and now >= connection.head_deadline
                if is_stalled:
                    transport.abort()

    def abort_all(self) -> None:
        """Abort every connection. Each request sees its client leave, and cancels its job."""
        for transport in list(self._open.values()):
            transport.abort()
