"""Rebuilds whole frames from the WebSocket fragments and pieces that an outbox sent."""

from websockets.frames import Opcode

from tokenroom_common.outbox import LAST_PIECE
from tokenroom_protocol.limits import Limits


class FrameTooLargeError(ValueError):
    """The pieces of a frame add up to more than a frame may hold."""

    def __init__(self, frame_bytes: int) -> None:
        super().__init__(f"frame too large (limit frame_bytes: {frame_bytes})")


class Inbox:
    def __init__(self, limits: Limits, *, pieces: bool) -> None:
        self.bytes_per_s: float | None = None
        """The rate at which the other end can send, if it has said."""
        self._frame_bytes = limits.frame_bytes
        self._takes_pieces = pieces
        self._is_text = False
        self._fragments = bytearray()  # websockets limits their sum
        self._pieces = bytearray()

    @property
    def is_mid_frame(self) -> bool:
        return bool(self._fragments or self._pieces)

    def expire(self) -> None:
        """Forget old content. Only the compact encoding keeps any."""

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
        return self.add_binary(data) if self._takes_pieces else None

    def add_binary(self, message: bytes) -> bytes | None:
        """Add a whole binary message, which here is a piece."""
        self._pieces += memoryview(message)[1:]
        if len(self._pieces) > self._frame_bytes:
            raise FrameTooLargeError(self._frame_bytes)
        if not message.startswith(LAST_PIECE):
            return None
        data, self._pieces = bytes(self._pieces), bytearray()
        return data
