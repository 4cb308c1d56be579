"""The words that a hub and its forwarder exchange, and the connection that carries them."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Self

TLS_HANDSHAKE, CONTROL, PICK_UP = b"\x16", b"H", b"T"
"""The first byte of a connection to a forwarder."""
TICKET_BYTES = 16
_LINE_BYTES = 256

_Connect = Callable[
    [Callable[[], asyncio.Protocol]], Awaitable[tuple[asyncio.Transport, asyncio.Protocol]]
]


class Word(StrEnum):
    # From the hub
    ATTACH = "attach"  # SECRET
    CHECK = "check"  # SECRET: gets the same answer, but does not attach
    PONG = "pong"
    # From the forwarder
    OK = "ok"
    REFUSED = "refused"
    TAKEN = "taken"  # a hub is attached
    OPEN = "open"  # TICKET IP_ADDRESS
    PING = "ping"


class Control:
    """A TLS connection with one short line of words for each message."""

    def __init__(self, transport: asyncio.Transport, reader: asyncio.StreamReader) -> None:
        self._transport, self._reader = transport, reader
        self.peer_address: tuple[str, int] = transport.get_extra_info("peername")[:2]

    @classmethod
    async def open(cls, connect: _Connect) -> Self:
        reader = asyncio.StreamReader(_LINE_BYTES)
        transport, _ = await connect(lambda: asyncio.StreamReaderProtocol(reader))
        return cls(transport, reader)

    def send(self, *words: str) -> None:
        if self._transport.get_write_buffer_size() > 4096 * _LINE_BYTES:  # it has stopped reading
            self._transport.abort()
        if not self._transport.is_closing():
            self._transport.write(" ".join(words).encode() + b"\n")

    async def receive(self, timeout_s: float) -> list[str]:
        """Return the next message's words. Raise an OSError if none comes in time."""
        try:
            async with asyncio.timeout(timeout_s):
                return (await self._reader.readuntil()).decode(errors="replace").split()
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            raise ConnectionResetError("the connection closed") from None

    def close(self) -> None:
        self._transport.abort()


def tune(connection: socket.socket) -> None:
    """Make a socket send small writes at once, and keep little unsent."""
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if option := getattr(socket, "TCP_NOTSENT_LOWAT", None):
        connection.setsockopt(socket.IPPROTO_TCP, option, 32 * 1024)
