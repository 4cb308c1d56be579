"""One streamed POST to an engine on a local network, without TLS or a proxy.

llama-server needs a new connection for each stream. Through aiohttp that, and a task's turn for
each token, were most of what a box cost. The parser is httptools.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import httptools

Take = Callable[[bytes], bool]
"""Gets the next bytes of a stream, and says whether those were the last that matter."""


@dataclass(frozen=True)
class Whole:
    """What came instead of a stream."""

    status: int
    body: bytes


def is_stream(status: int, content_type: str) -> bool:
    return status == 200 and not content_type.lower().startswith("application/json")


class BrokenAnswerError(Exception):
    pass


class Answer(asyncio.Protocol):
    def __init__(self, request: bytes, take: Take, most_bytes: int) -> None:
        self.outcome: asyncio.Future[Whole | None] = asyncio.Future()
        self._request = request
        self._take = take
        self._most_bytes = most_bytes
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._headers: dict[bytes, bytes] = {}
        self._head_bytes = 0
        self._status = 0
        self._streams = False
        self._body = bytearray()
        self._complete = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(self._request)
        self._request = b""

    def data_received(self, data: bytes) -> None:
        if self._parser is None or self.outcome.done():
            return
        try:
            self._parser.feed_data(data)
            broken = False
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            broken = not self._complete
        if not self._status:
            self._head_bytes += len(data)
        try:
            if self._streams and self._body:
                body, self._body = bytes(self._body), bytearray()
                self._complete |= self._take(body)
        except Exception as error:
            self.outcome.set_exception(error)
            return
        if self._complete or len(self._body) > self._most_bytes:
            self._end(True)
        elif broken or self._head_bytes > self._most_bytes:
            self._end(False)

    def connection_lost(self, exc: Exception | None) -> None:
        framed = self._headers.keys() & {b"content-length", b"transfer-encoding"}
        self._end(bool(self._status) and not framed and exc is None)
        self._parser = None  # it refers back to us

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in (b"content-type", b"content-length", b"transfer-encoding"):
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._parser is not None and (status := self._parser.get_status_code()) >= 200:
            content_type = self._headers.get(b"content-type", b"").decode("latin-1")
            self._status, self._streams = status, is_stream(status, content_type)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._complete = bool(self._status)

    def _end(self, whole: bool) -> None:
        if self.outcome.done():
            return
        if whole:
            self.outcome.set_result(
                None if self._streams else Whole(self._status, bytes(self._body))
            )
        else:
            self.outcome.set_exception(BrokenAnswerError())
