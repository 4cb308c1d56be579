"""Streamed POSTs to an engine on a local network, without TLS or a proxy.

Through aiohttp, each request's set-up and a task's turn for each token were most of what a box
cost. The parser is httptools.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import httptools

from tokenroom_protocol.limits import Limits

Take = Callable[[bytes], bool]
"""Gets the next bytes of a stream, and says whether those were the last that matter."""

_IDLE_S = 2  # engines close an idle connection after five seconds
_FRAMING = {b"content-length", b"transfer-encoding"}


@dataclass(frozen=True)
class Whole:
    """What came instead of a stream."""

    status: int
    body: bytes


def is_stream(status: int, content_type: str) -> bool:
    return status == 200 and not content_type.lower().startswith("application/json")


class BrokenAnswerError(Exception):
    pass


class Answer:
    """Reads one response."""

    def __init__(self, take: Take, most_bytes: int) -> None:
        self.outcome: asyncio.Future[Whole | None] = asyncio.Future()
        self.head_bytes = 0
        self.leaves_connection_open = False
        self.take = take
        self._most_bytes = most_bytes
        self._parser = httptools.HttpResponseParser(self)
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
            broken, self.leaves_connection_open = True, False
        if self.outcome.done():
            self._body.clear()
            return
        enough = self._complete or (not self._streams and len(self._body) > self._most_bytes)
        try:
            if self._streams and self._body:
                body, self._body = bytes(self._body), bytearray()
                enough |= self.take(body)
        except Exception as error:
            self.outcome.set_exception(error)
        if enough or broken:
            self._end(enough)

    def feed_end(self, *, clean: bool) -> None:
        self._end(clean and bool(self._status) and not self._headers.keys() & _FRAMING)

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) == b"content-type" or name in _FRAMING:
            self._headers[name] = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            content_type = self._headers.get(b"content-type", b"").decode("latin-1")
            self._status, self._streams = status, is_stream(status, content_type)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._complete = bool(self._status)
        self.leaves_connection_open = self._complete and self._parser.should_keep_alive()

    def _end(self, whole: bool) -> None:
        if self.outcome.done():
            return
        if not whole:
            self.outcome.set_exception(BrokenAnswerError())
        else:
            self.outcome.set_result(
                None if self._streams else Whole(self._status, bytes(self._body))
            )


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport
    answer: Answer | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.answer is None or self.answer.leaves_connection_open:
            self.transport.abort()  # nobody asked
        else:
            self.answer.feed(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.answer is not None:
            self.answer.feed_end(clean=exc is None)

    @property
    def is_free(self) -> bool:
        has_answered = self.answer is not None and self.answer.leaves_connection_open
        return has_answered and not self.transport.is_closing()


class Poster:
    def __init__(self, host: str, port: int, limits: Limits) -> None:
        self._address = (host, port)
        self._limits = limits
        self._kept: dict[_Connection, asyncio.TimerHandle] = {}

    async def post(self, request: bytes, take: Take, *, reuse: bool) -> Whole | None:
        """Raises OSError if the request has not reached the engine. Cancelling stops the engine."""
        kept = next((other for other in reversed(self._kept) if other.is_free), None)
        if kept is not None:
            self._kept.pop(kept).cancel()
            try:
                return await self._ask(kept, request, take, reuse)
            except BrokenAnswerError:
                if kept.answer is None or kept.answer.head_bytes:
                    raise
        try:
            async with asyncio.timeout(self._limits.list_timeout_s):
                loop = asyncio.get_running_loop()
                _, connection = await loop.create_connection(_Connection, *self._address)
        except OSError:
            if kept is not None:  # so that one was not merely stale
                raise BrokenAnswerError from None
            raise
        return await self._ask(connection, request, take, reuse)

    def close(self) -> None:
        for connection in list(self._kept):
            self._drop(connection)

    async def _ask(
        self, connection: _Connection, request: bytes, take: Take, reuse: bool
    ) -> Whole | None:
        if connection.transport.is_closing():
            raise BrokenAnswerError
        connection.answer = answer = Answer(take, self._limits.frame_bytes)
        connection.transport.write(request)
        try:
            whole = await answer.outcome
            if reuse and whole is None:
                loop = asyncio.get_running_loop()
                self._kept[connection] = loop.call_later(_IDLE_S, self._drop, connection)
            return whole
        finally:
            answer.take = lambda _: True  # a kept connection must not keep the prompt too
            if connection not in self._kept:
                connection.transport.abort()

    def _drop(self, connection: _Connection) -> None:
        self._kept.pop(connection).cancel()
        connection.transport.abort()
