"""Tracks the open HTTP connections, and keeps their number within the server's capacity.

uvicorn waits without limit for a request's head, and for a client to read its answer. Such
connections are dropped here. When the server is full, so are those that only sit idle.
"""

import asyncio
import contextlib
import itertools
import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import structlog
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenroom_gateway.capacity import Capacity
from tokenroom_gateway.dialects.errors import error_response
from tokenroom_gateway.http_errors import HttpError
from tokenroom_gateway.reply import add_headers
from tokenroom_gateway.upgrades import UpgradeFilter

log = structlog.get_logger()

# Longer than the idle time of most clients' pools, so that it is they who close a connection.
KEEP_ALIVE_S = 75
_CHECKS_PER_STALL = 4
_GRACE_S = 1
"""How long a full server waits for a connection's request, and for the body of a refused one."""
_FULL_POLL_S = 0.01
_LOG_EVERY_S = 60
_CLOSE = {"connection": "close"}
_TOO_LATE = (
    b"HTTP/1.1 503 Service Unavailable\r\n"
    b"retry-after: 1\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
)


@dataclass(eq=False)
class _Connection:
    head_deadline: float
    """When the next request's head must have arrived. It does not apply while a request runs."""
    running_requests: int = 0
    unsent_bytes: int = 0
    unsent_since: float = 0


class Connections:
    """The connections of one server. Give uvicorn its `protocol_class()` and its `run_app`."""

    def __init__(self, app: ASGIApp, capacity: Capacity, stall_s: float) -> None:
        self._app = app
        self._capacity = capacity
        self._stall_s = stall_s
        self._open: dict[_Connection, asyncio.Transport] = {}
        self._unused: dict[_Connection, float] = {}
        """The connections that have not sent a request yet, and since when. Oldest first."""
        self._idle: dict[_Connection, float] = {}
        """The same for those that are between two requests."""
        self._running_requests = 0
        self._unlogged = Counter[str]()
        self._logged_at: dict[str, float] = {}

    def protocol_class(self) -> type[HttpToolsProtocol]:
        """Return uvicorn's protocol, extended to report the events of its transport to us."""
        transports, unused, idle, stall_s = self._open, self._unused, self._idle, self._stall_s

        class TrackedProtocol(HttpToolsProtocol):
            def __init__(self, *, app_state: dict[str, Any], **others: Any) -> None:
                self.__connection = _Connection(head_deadline=time.monotonic() + stall_s)
                self.__upgrades = UpgradeFilter()
                # Each request gets a copy of this state in its ASGI scope.
                super().__init__(app_state=app_state | {"connection": self.__connection}, **others)

            def connection_made(self, transport: Any) -> None:
                transports[self.__connection] = transport
                unused[self.__connection] = time.monotonic()
                super().connection_made(transport)

            def data_received(self, data: bytes) -> None:
                connection = self.__connection
                connection.head_deadline = min(connection.head_deadline, time.monotonic() + stall_s)
                if data := self.__upgrades.feed(data):
                    super().data_received(data)

            def connection_lost(self, exc: Exception | None) -> None:
                del transports[self.__connection]
                unused.pop(self.__connection, None)
                idle.pop(self.__connection, None)
                self.__upgrades.close()
                super().connection_lost(exc)

        return TrackedProtocol

    async def run_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request to the app, or refuse it if too many run. Its connection is then busy."""
        connection: _Connection = scope["state"]["connection"]
        self._unused.pop(connection, None)
        self._idle.pop(connection, None)
        if len(self._open) > self._capacity.requests:
            send = add_headers(send, _CLOSE)  # or busy clients would keep the spare connections
        is_admitted = self._running_requests < self._capacity.requests
        connection.running_requests += 1
        self._running_requests += is_admitted
        try:
            await (self._app if is_admitted else self._refuse)(scope, receive, send)
        finally:
            self._running_requests -= is_admitted
            connection.running_requests -= 1
            now = time.monotonic()
            connection.head_deadline = now + KEEP_ALIVE_S + self._stall_s
            if not connection.running_requests and connection in self._open:
                self._idle[connection] = now

    async def _refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._log("http_requests_refused")
        # Closing on an unread body would reset the connection, and the client would miss the 503.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(_GRACE_S, self._stall_s)):
                while (await receive()).get("more_body"):
                    pass
        message = f"The server is full (limit {self._capacity.limit}). Retry soon."
        response = error_response(Request(scope), HttpError(503, "overloaded", message))
        await response(scope, receive, send)

    async def wait_for_room(self) -> int:
        """Wait until more connections may be opened, and return how many."""
        while (room := self._capacity.connections - len(self._open)) <= 0:
            # Read the clock first: a request that has already arrived is taken during the sleep.
            idle_before = time.monotonic() - _GRACE_S
            await asyncio.sleep(_FULL_POLL_S)
            if len(self._open) >= self._capacity.connections:
                self._close_idle(idle_before)
        return room

    def _close_idle(self, idle_before: float) -> None:
        """Close some of the connections that have been idle since that time, unused ones first."""
        # Clients' pools are spared while there are enough unused connections.
        has_unused = len(self._unused) >= self._capacity.spare
        closable = (
            connection
            for idle in ([self._unused] if has_unused else [self._unused, self._idle])
            for connection, _ in itertools.takewhile(lambda c: c[1] <= idle_before, idle.items())
            if not self._open[connection].get_write_buffer_size()
        )
        for connection in list(itertools.islice(closable, self._capacity.spare)):
            transport = self._open[connection]
            if not transport.is_closing():
                if connection in self._unused:  # its request may be on the way
                    transport.write(_TOO_LATE)
                transport.close()
                self._log("idle_connections_closed")

    def _log(self, event: str, count: int = 1) -> None:
        """Count an event, and log its count at most once a minute."""
        self._unlogged[event] += count
        if (now := time.monotonic()) - self._logged_at.get(event, -math.inf) >= _LOG_EVERY_S:
            self._logged_at[event] = now
            count, limit = self._unlogged.pop(event), self._capacity.limit
            log.warning(event, count=count, open=len(self._open), limit=limit)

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
            for event in list(self._unlogged):  # the rest of a flood that has ended
                self._log(event, count=0)

    def abort_all(self) -> None:
        """Abort every connection. Each request sees its client leave, and cancels its job."""
        for transport in list(self._open.values()):
            transport.abort()
