"""A small HTTP client for streamed POSTs to an engine on a local network, without TLS or a proxy.

It exists because aiohttp misses two targets of the benchmark. As shares of LiteLLM's figures, the
added latency is 0.24 with aiohttp and 0.19 with this (target 0.2), and the CPU per token of
`tokenroom up` is 0.127 and 0.115 (target 0.125).
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, cast
from urllib.parse import quote, urlsplit

import httptools

from tokenroom_protocol.limits import Limits

OnData = Callable[[bytes], bool]
"""Takes the next bytes of a stream, and returns whether it has all that it needs."""

_IDLE_S = 2  # engines close an idle connection after five seconds
_LENGTH_HEADERS = {b"content-length", b"transfer-encoding"}


class Response(NamedTuple):
    """A response that was read whole, because it is not a stream."""

    status: int
    body: bytes


class BrokenResponseError(Exception):
    """The response was not HTTP, or the connection ended before it did."""


def is_stream(status: int, content_type: str) -> bool:
    return status == 200 and not content_type.lower().startswith("application/json")


class ResponseReader:
    """Parses one response. `outcome` is None for a stream, whose body goes to `on_data`."""

    def __init__(self, on_data: OnData, most_bytes: int) -> None:
        self.outcome: asyncio.Future[Response | None] = asyncio.Future()
        self.head_bytes = 0
        self.keeps_alive = False  # the response is complete, and another request may follow
        self.on_data = on_data
        self._most_bytes = most_bytes
        self._parser = httptools.HttpResponseParser(self)  # which calls the last four methods
        self._headers: dict[bytes, bytes] = {}
        self._status = 0
        self._streams = self._complete = False
        self._body = bytearray()

    def feed(self, data: bytes) -> None:
        self.head_bytes += 0 if self._status else len(data)
        try:
            self._parser.feed_data(data)
            broken = not self._status and self.head_bytes > self._most_bytes
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            broken, self.keeps_alive = True, False
        if self.outcome.done():
            self._body.clear()
            return
        enough = self._complete or (not self._streams and len(self._body) > self._most_bytes)
        try:
            if self._streams and self._body:
                body, self._body = bytes(self._body), bytearray()
                enough |= self.on_data(body)
        except Exception as error:
            self.outcome.set_exception(error)
        if enough or broken:
            self._finish(ok=enough)

    def feed_eof(self, *, clean: bool) -> None:
        # Only a response that states no length may end by closing the connection.
        self._finish(ok=clean and bool(self._status) and not self._headers.keys() & _LENGTH_HEADERS)

    def _finish(self, *, ok: bool) -> None:
        if self.outcome.done():
            return
        if ok:
            response = None if self._streams else Response(self._status, bytes(self._body))
            self.outcome.set_result(response)
        else:
            self.outcome.set_exception(BrokenResponseError())

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) == b"content-type" or name in _LENGTH_HEADERS:
            self._headers[name] = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # skip "100 Continue"
            content_type = self._headers.get(b"content-type", b"").decode("latin-1")
            self._status, self._streams = status, is_stream(status, content_type)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._complete = bool(self._status)
        self.keeps_alive = self._complete and self._parser.should_keep_alive()


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport
    reader: ResponseReader | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.reader is None or self.reader.keeps_alive:
            self.transport.abort()  # no request is waiting for these bytes
        else:
            self.reader.feed(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.reader is not None:
            self.reader.feed_eof(clean=exc is None)

    @property
    def is_reusable(self) -> bool:
        return bool(self.reader and self.reader.keeps_alive) and not self.transport.is_closing()


class LocalClient:
    """Sends requests to one address, and keeps their connections open for a moment."""

    def __init__(self, url: str, limits: Limits) -> None:
        self._url = urlsplit(url)
        self._prefix = quote(self._url.path, safe="/%:@")
        self._host = f"Host: {self._url.netloc.rpartition('@')[2]}"
        self._limits = limits
        self._idle: dict[_Connection, float] = {}
        """When each idle connection is to be closed. The earliest comes first."""
        self._timer: asyncio.TimerHandle | None = None

    def encode(self, path: str, json: bytes, headers: dict[str, str]) -> bytes:
        lines = [
            f"POST {self._prefix}{path} HTTP/1.1",
            self._host,
            "Content-Type: application/json",
        ]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "\r\n".join([*lines, f"Content-Length: {len(json)}", "", ""]).encode() + json

    async def post(self, request: bytes, on_data: OnData, *, reuse: bool) -> Response | None:
        """Send an encoded request. OSError means that it has not reached the engine."""
        reused = next((other for other in reversed(self._idle) if other.is_reusable), None)
        if reused is not None:
            del self._idle[reused]
            try:
                return await self._send(reused, request, on_data, reuse)
            except BrokenResponseError:  # with no byte of a response, it may have been stale
                if reused.reader is None or reused.reader.head_bytes:
                    raise
        try:
            async with asyncio.timeout(self._limits.list_timeout_s):
                _, connection = await asyncio.get_running_loop().create_connection(
                    _Connection, self._url.hostname or "", self._url.port or 80
                )
        except OSError:
            if reused is not None:  # it was not stale: the engine died with our request
                raise BrokenResponseError from None
            raise
        return await self._send(connection, request, on_data, reuse)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        while self._idle:
            self._idle.popitem()[0].transport.abort()

    async def _send(
        self, connection: _Connection, request: bytes, on_data: OnData, reuse: bool
    ) -> Response | None:
        if connection.transport.is_closing():
            raise BrokenResponseError
        connection.reader = reader = ResponseReader(on_data, self._limits.frame_bytes)
        connection.transport.write(request)
        try:
            response = await reader.outcome
            if reuse and response is None:
                self._idle[connection] = asyncio.get_running_loop().time() + _IDLE_S
                if self._timer is None:
                    self._close_expired()
            return response
        finally:
            reader.on_data = lambda _: True  # an idle connection must not keep the prompt alive
            if connection not in self._idle:
                connection.transport.abort()

    def _close_expired(self) -> None:
        """Close the connections that have been idle for too long. One timer serves them all."""
        loop, self._timer = asyncio.get_running_loop(), None
        for connection, closes_at in list(self._idle.items()):
            if closes_at > loop.time():
                self._timer = loop.call_at(closes_at, self._close_expired)
                return
            del self._idle[connection]
            connection.transport.abort()
