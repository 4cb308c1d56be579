"""How frames cross one connection between a peer and the relay. Both ends use this."""

import logging
import socket
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

from tokenroom_protocol.frames import Frame
from tokenroom_protocol.limits import PIECE_BYTES, Limits

RELAY_HEADER = "X-Tokenroom-Relay"
"""In the upgrade response: this relay routes by address and passes the extension types."""
FAMILY_HEADER = "X-Tokenroom-Family"
"""In the upgrade response: the relay's random id, then those of the relays joined to it."""
PIECES_HEADER = "X-Tokenroom-Pieces"
"""In the upgrade request: this peer takes large frames in pieces."""

CLOSE_TIMEOUT_S = 1
_MORE, _LAST = b"\x00", b"\x01"
_CONTINUATION, _TEXT, _BINARY = 0, 1, 2  # WebSocket opcodes

# Unsent bytes belong in the Outbox, where a heartbeat can pass them, not in the kernel.
SOCKET_OPTIONS = (
    [(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, PIECE_BYTES)]
    if hasattr(socket, "TCP_NOTSENT_LOWAT")
    else []
)


def websocket_options(limits: Limits) -> dict[str, Any]:
    # The library would log the URL, which holds the token, and at debug level the prompts.
    silent = logging.Logger("tokenroom.websockets", logging.CRITICAL + 1)
    return {
        "max_size": limits.frame_bytes,
        "write_limit": PIECE_BYTES,
        "compression": None,
        "open_timeout": limits.list_timeout_s,
        "close_timeout": CLOSE_TIMEOUT_S,
        # Its keepalive takes a peer that is busy sending for dead, so each end has its own.
        "ping_interval": None,
        "ping_timeout": None,
        "logger": silent,
    }


class Outbox:
    """The frames waiting for one connection, bounded in bytes.

    Heartbeats go first. With `pieces`, a large frame goes out as binary messages, and the frames
    of other requests pass between them. The frames of one request always keep their order.
    """

    def __init__(self, capacity: int, *, pieces: bool) -> None:
        self._capacity = capacity
        self._pieces = pieces
        self._heartbeats: deque[bytes] = deque()
        self._ordinary: deque[tuple[str, bytes]] = deque()
        self._bulk: deque[tuple[str, bytes]] = deque()
        self._ids_in_bulk: Counter[str] = Counter()
        self._bulk_offset = 0
        self.size = 0
        self.writes = 0
        """Grows with every write that the connection takes, which tells slow from stuck."""
        self.fragmenting = False
        """Whether one large frame holds up all the others just now."""

    def put(self, frame: Frame, data: bytes) -> bool:
        """Queues the encoded frame, unless it does not fit."""
        if self.size + len(data) > self._capacity:
            return False
        self.size += len(data)
        if frame.is_heartbeat:
            self._heartbeats.append(data)
        else:
            request_id = frame.request_id if frame.follows is None else frame.follows
            self._ordinary.append((request_id, data))
        return True

    def write_at_once(self, connection: Any, *, ping: bool = False) -> bool:
        """Sends all that waits in one write, unless it is much or the line is full.

        `connection` is one of the websockets library, whose `send` would write once per frame.
        """
        protocol = connection.protocol
        held_up = self._bulk or self.fragmenting or connection.paused
        if held_up or self.size > PIECE_BYTES or protocol.state.name != "OPEN":
            return False
        while self._heartbeats or self._ordinary:
            data = self._heartbeats.popleft() if self._heartbeats else self._ordinary.popleft()[1]
            protocol.send_text(data)
            self.size -= len(data)
            self.writes += 1
        if ping:
            protocol.send_ping(b"")
        if not connection.transport.is_closing():
            connection.transport.write(b"".join(protocol.data_to_send()))
        return True

    def drain(self) -> Iterator[tuple[bytes | Iterator[bytes], bool]]:
        """Each WebSocket message to send, whole or in fragments, and whether it is text."""
        turn_bytes = 0
        while self._heartbeats or self._ordinary or self._bulk:
            if self._heartbeats:
                data = self._heartbeats.popleft()
            elif self._bulk and (turn_bytes >= PIECE_BYTES or not self._ordinary):
                turn_bytes = 0
                yield self._next_piece(), False
                self.writes += 1
                continue
            else:
                request_id, data = self._ordinary.popleft()
                if self._pieces and (len(data) > PIECE_BYTES or request_id in self._ids_in_bulk):
                    self._bulk.append((request_id, data))
                    self._ids_in_bulk[request_id] += 1
                    continue
                turn_bytes += len(data)
            yield (self._fragments(data) if len(data) > 2 * PIECE_BYTES else data), True
            self.size -= len(data)
            self.writes += 1

    def _next_piece(self) -> bytes:
        request_id, data = self._bulk[0]
        piece = data[self._bulk_offset : self._bulk_offset + PIECE_BYTES]
        self._bulk_offset += PIECE_BYTES
        if self._bulk_offset < len(data):
            return _MORE + piece
        self._bulk.popleft()
        self._bulk_offset = 0
        self.size -= len(data)
        self._ids_in_bulk[request_id] -= 1
        if not self._ids_in_bulk[request_id]:
            del self._ids_in_bulk[request_id]
        return _LAST + piece

    def _fragments(self, data: bytes) -> Iterator[bytes]:
        self.fragmenting = True
        for start in range(0, len(data), 2 * PIECE_BYTES):
            yield data[start : start + 2 * PIECE_BYTES]
            self.writes += 1
        self.fragmenting = False


class FrameTooLargeError(ValueError):
    pass


class Tap:
    """Mixed into a connection of the websockets library: messages come without a task's turn."""

    _listener: Callable[[bytes, bool], None] | None = None
    _early: list[Any] | None = None
    _fragments: bytearray | None = None
    _is_text = False

    def listen(self, listener: Callable[[bytes, bool], None]) -> None:
        """It gets each message, and whether it is text, from the first one on."""
        self._listener, early, self._early = listener, self._early, None
        for event in early or ():
            self.process_event(event)

    def process_event(self, event: Any) -> None:
        opcode = getattr(event, "opcode", None)
        if opcode not in (_TEXT, _BINARY, _CONTINUATION):
            super().process_event(event)  # type: ignore[misc]
            return
        if self._listener is None:  # for the few turns of the loop after the handshake
            self._early = self._early or []
            self._early.append(event)
            return
        data = event.data
        if opcode != _CONTINUATION:
            self._is_text, self._fragments = opcode == _TEXT, None if event.fin else bytearray()
        if self._fragments is not None:  # the library bounds their sum
            self._fragments += data
            data = self._fragments
        if event.fin:
            self._fragments = None
            self._listener(bytes(data), self._is_text)


class Inbox:
    """Joins the pieces of large frames again."""

    def __init__(self, limits: Limits, *, pieces: bool) -> None:
        self._frame_bytes = limits.frame_bytes
        self._pieces = pieces
        self._partial = bytearray()

    def take(self, message: bytes, is_text: bool) -> bytes | None:
        """The frame that this WebSocket message completes, if it does."""
        if is_text:
            return message
        if not self._pieces:
            return None
        self._partial += memoryview(message)[1:]
        if len(self._partial) > self._frame_bytes:
            raise FrameTooLargeError(f"frame too large (limit frame_bytes: {self._frame_bytes})")
        if not message.startswith(_LAST):
            return None
        data, self._partial = bytes(self._partial), bytearray()
        return data
