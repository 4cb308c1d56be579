"""Declines requests to upgrade a connection, so that they are answered over HTTP/1.1.

Java's HttpClient and `curl --http2` offer `Upgrade: h2c` on ordinary requests. A server may ignore
the offer, but uvicorn's parser takes all that follows such a head for the new protocol, and so
loses the body. This filter renames the header before uvicorn sees it.
"""

import re

import httptools

_UPGRADE = re.compile(rb"\nupgrade:", re.IGNORECASE)
_RENAMED = b"\nx-declined-upgrade:"
_FRAMING = (b"content-length", b"transfer-encoding")
_MOST_HELD_BYTES = 1024 * 1024  # one read from the socket, and a head


class UpgradeFilter:
    """Filters the bytes that one connection receives. It parses them only to find the heads."""

    def __init__(self) -> None:
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._headers: list[tuple[bytes, bytes]] = []
        self._in_head = False
        self._held = bytearray()
        """Bytes that end in an unfinished head, which may yet ask for an upgrade."""

    def feed(self, data: bytes) -> bytes:
        """Return the bytes to pass on now."""
        ready = []
        while self._parser is not None:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                head_end = upgrade.args[0]
                ready.append(self._decline(self._release(data[:head_end])))
                data = data[head_end:]
            except httptools.HttpParserError:
                self._parser = None  # uvicorn refuses the same bytes
        if self._parser and self._in_head and len(self._held) < _MOST_HELD_BYTES:
            self._held += data
        else:
            ready.append(self._release(data))
        return b"".join(ready)

    def close(self) -> None:
        """Free the parser at once. It refers back to this filter."""
        self._parser = None

    def _release(self, data: bytes) -> bytes:
        if self._held:
            data, self._held = bytes(self._held) + data, bytearray()
        return data

    def _decline(self, data: bytes) -> bytes:
        """Rename the Upgrade headers of the head that ends `data`, and go on to parse its body."""
        headers = [(name.lower(), value) for name, value in self._headers]
        framing = b"".join(b"%b: %b\r\n" % header for header in headers if header[0] in _FRAMING)
        self._parser = httptools.HttpRequestParser(self)
        try:
            self._parser.feed_data(b"POST / HTTP/1.1\r\n%b\r\n" % framing)
        except httptools.HttpParserError:
            self._parser = None
        # An earlier request's body may come before the head, and must stay as it is.
        count = sum(name == b"upgrade" for name, _ in headers)
        found = list(_UPGRADE.finditer(data))[-count:] if count else []
        start = found[0].start() if found else len(data)
        return data[:start] + _UPGRADE.sub(_RENAMED, data[start:])

    # The parser calls these.

    def on_message_begin(self) -> None:
        self._in_head, self._headers = True, []

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        self._in_head = False
