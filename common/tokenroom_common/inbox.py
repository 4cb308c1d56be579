"""Rebuilds whole frames from the WebSocket fragments and pieces that an outbox sent."""

from websockets.frames import Opcode

from tokenroom_common.outbox import LAST_PIECE
from tokenroom_protocol.limits import Limits


class FrameTooLargeError(ValueError):
    """The pieces of a frame add up to more than a frame may hold."""


class Inbox:
    def __init__(self, limits: Limits, *, pieces: bool) -> None:
        self._frame_bytes = limits.frame_bytes
        self._takes_pieces = pieces
        self._is_text = False
        self._fragments = bytearray()  # websockets limits their sum
        self._pieces = bytearray()

    def add(self, opcode: Opcode, data: bytes, ends_message: bool) -> bytes | None:
        """Add a part, and return the encoded frame that it completes, if any."""
        if opcode is not Opcode.CONT:
            self._is_text = opcode is Opcode.TEXT
        if not ends_message:
            self._fragments += data
            return None
        if self._fragments:
            self._fragments += data
            data, self._fragments = bytes(self._fragments), bytearray()
        if self._is_text:
            return data
        return self._add_piece(data) if self._takes_pieces else None

    def _add_piece(self, piece: bytes) -> bytes | None:
        self._pieces += memoryview(piece)[1:]
        if len(self._pieces) > self._frame_bytes:
            raise FrameTooLargeError(f"frame too large (limit frame_bytes: {self._frame_bytes})")
        if not piece.startswith(LAST_PIECE):
            return None
        data, self._pieces = bytes(self._pieces), bytearray()
        return data
