"""Queues the frames for one connection, and decides in which order and parts they leave."""

from collections import Counter, deque

from websockets.frames import Opcode

from tokenroom_protocol.frames import Frame
from tokenroom_protocol.limits import PIECE_BYTES

MORE_PIECES, LAST_PIECE = b"\x00", b"\x01"
"""The first byte of a piece."""
_FRAGMENT_BYTES = 2 * PIECE_BYTES

Part = tuple[Opcode, bytes, bool]
"""What WebSocket itself calls a frame: an opcode, data, and whether it ends a message."""


class Outbox:
    """Holds up to `capacity` bytes. Heartbeats go first, and each request keeps its order.

    With `pieces`, a large frame leaves as many binary messages, and other requests' frames pass
    between them. Without, it leaves as one text message in fragments, which nothing can pass.
    """

    def __init__(self, capacity: int, *, pieces: bool) -> None:
        self._capacity = capacity
        self._pieces = pieces
        self._heartbeats: deque[bytes] = deque()
        self._ordinary: deque[tuple[str, bytes]] = deque()
        self._bulk: deque[tuple[str, bytes]] = deque()  # large frames, and those that follow them
        self._ids_in_bulk: Counter[str] = Counter()
        self._bulk_offset = self._bytes_since_piece = self._fragment_offset = 0
        self.size = 0
        self.fragmenting = b""
        """The frame that is leaving in fragments, if any."""

    @property
    def has_output(self) -> bool:
        return self.size > 0

    def put(self, frame: Frame, data: bytes) -> bool:
        """Queue a frame, encoded as `data`. Return False if it does not fit."""
        if self.size + len(data) > self._capacity:
            return False
        self.size += len(data)
        if frame.is_heartbeat:
            self._heartbeats.append(data)
        else:
            request_id = frame.request_id if frame.follows is None else frame.follows
            self._ordinary.append((request_id, data))
        return True

    def pop(self) -> Part | None:
        """Remove and return the next part to send, if there is one."""
        if not self.size:
            return None
        if self.fragmenting:
            return self._pop_fragment()
        data = self._heartbeats.popleft() if self._heartbeats else self._pop_ordinary()
        if data is None:
            return Opcode.BINARY, self._pop_piece(), True
        if len(data) > _FRAGMENT_BYTES:
            self.fragmenting, self._fragment_offset = data, 0
            return self._pop_fragment()
        self.size -= len(data)
        return Opcode.TEXT, data, True

    def _pop_ordinary(self) -> bytes | None:
        """Return the next frame that leaves whole, or None if it is a piece's turn."""
        while self._ordinary and not (self._bulk and self._bytes_since_piece >= PIECE_BYTES):
            request_id, data = self._ordinary.popleft()
            if self._pieces and (len(data) > PIECE_BYTES or request_id in self._ids_in_bulk):
                self._bulk.append((request_id, data))
                self._ids_in_bulk[request_id] += 1
            else:
                self._bytes_since_piece += len(data)
                return data
        return None

    def _pop_piece(self) -> bytes:
        request_id, data = self._bulk[0]
        piece = data[self._bulk_offset : self._bulk_offset + PIECE_BYTES]
        self._bulk_offset += PIECE_BYTES
        self._bytes_since_piece = 0
        if self._bulk_offset < len(data):
            return MORE_PIECES + piece
        self._bulk.popleft()
        self._bulk_offset = 0
        self.size -= len(data)
        self._ids_in_bulk[request_id] -= 1
        if not self._ids_in_bulk[request_id]:
            del self._ids_in_bulk[request_id]
        return LAST_PIECE + piece

    def _pop_fragment(self) -> Part:
        data, start = self.fragmenting, self._fragment_offset
        self._fragment_offset = end = start + _FRAGMENT_BYTES
        if end >= len(data):
            self.fragmenting = b""
            self.size -= len(data)
        return Opcode.CONT if start else Opcode.TEXT, data[start:end], end >= len(data)
