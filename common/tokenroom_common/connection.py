"""One open WebSocket connection between a peer and the relay. Both ends use this class."""

import asyncio
import contextlib
import logging
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import cast

from websockets import frames as websocket
from websockets.frames import CloseCode, Opcode
from websockets.protocol import Protocol, State

from tokenroom_common.inbox import FrameTooLargeError, Inbox
from tokenroom_common.line.sender import Sender
from tokenroom_common.line.wire import EncodingError
from tokenroom_common.outbox import Outbox
from tokenroom_protocol.frames import Frame
from tokenroom_protocol.interfaces import LineSpeed
from tokenroom_protocol.limits import PIECE_BYTES

RELAY_HEADER = "X-Tokenroom-Relay"
"""In the upgrade response: this relay routes by address and passes the extension types."""
RELAY_IDS_HEADER = "X-Tokenroom-Family"
"""In the upgrade response: the relay's random id, then those of the relays joined to it."""
PIECES_HEADER = "X-Tokenroom-Pieces"
"""In the upgrade request: this peer takes large frames in pieces."""
COMPACT_HEADER = "X-Tokenroom-Compact"
"""Agrees on the compact encoding. The request has a random name for the peer's cache, and the
response says whether the relay's end of that cache is `known` or `new`."""
INVITATION_HEADER = "X-Tokenroom-Invitation"
"""In the upgrade request: an invitation's secret, to be traded for that request's token."""
HUB_HEADER = "X-Tokenroom-Hub"
"""In the upgrade request: proves that this peer shares its home folder with a relay."""

SILENT_LOGGER = logging.Logger("tokenroom.websockets", logging.CRITICAL + 1)
"""For websockets, which would log the token in the URL, and at debug level the prompts."""

_CLOSE_TIMEOUT_S = 1
_CONTROL_FRAME_BYTES = 131  # the largest ping, pong or close
_TIMED_PINGS = 16
_PARTS_PER_TURN = 64  # of the event loop, so that one busy connection cannot hold up the others
_DATA_OPCODES = (Opcode.TEXT, Opcode.BINARY, Opcode.CONT)


class Connection(asyncio.Protocol):
    """Takes over a socket after the opening handshake, and carries frames both ways.

    It runs no task, which keeps the cost per token low: frames are handled in the socket's
    callback, and those sent in one turn of the event loop leave in one write. Replies to the
    frames of one read leave right after that read.
    """

    def __init__(
        self,
        transport: asyncio.Transport,
        protocol: Protocol,
        outbox: Outbox | Sender,
        inbox: Inbox,
    ) -> None:
        self._transport = transport
        self._protocol = protocol
        self._inbox = inbox
        self._loop = asyncio.get_running_loop()
        self._on_frame: Callable[[bytes], None] | None = None
        self._on_too_large: Callable[[str], None] = self.abort
        self._is_paused = self._flush_is_due = self._closes_when_sent = False
        self._unread: deque[websocket.Frame] = deque()
        self._reads_again: asyncio.Handle | None = None
        """Set while reading is paused."""
        self._is_broken = self._is_receiving = False
        self.on_partial_frame: Callable[[], None] | None = None
        """Called when bytes have arrived that leave a frame incomplete."""
        self.outbox = outbox
        self.closed: asyncio.Future[str] = self._loop.create_future()
        """Its result says why the connection ended."""
        self.parts_sent = 0
        """Keeps growing while the other end reads, however slowly."""
        self.received_at = 0.0
        """When bytes last arrived. A whole frame may take minutes."""
        self.is_mid_message = False
        self.round_trip_s: float | None = None
        """How long the last answered ping took."""
        self._pings: deque[tuple[bytes, float]] = deque(maxlen=_TIMED_PINGS)
        self._ping_count = 0
        self._round_trips: deque[float] = deque(maxlen=_TIMED_PINGS)
        transport.set_protocol(self)
        # Unsent bytes belong in the outbox, where a heartbeat can pass them, not in buffers.
        transport.set_write_buffer_limits(PIECE_BYTES)
        with contextlib.suppress(OSError, AttributeError):  # not every system has the option
            option = socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT
            transport.get_extra_info("socket").setsockopt(*option, PIECE_BYTES)

    @property
    def has_backlog(self) -> bool:
        return self._is_paused or self.outbox.size > 0

    @property
    def line_speed(self) -> LineSpeed:
        round_trip_s = min(self._round_trips, default=None)
        return LineSpeed(round_trip_s, self._inbox.bytes_per_s, not isinstance(self.outbox, Sender))

    def listen(
        self, on_frame: Callable[[bytes], None], on_too_large: Callable[[str], None]
    ) -> None:
        """Pass each encoded frame to `on_frame`, starting with those that have already arrived."""
        self._on_frame, self._on_too_large = on_frame, on_too_large
        self._deliver()

    def send(self, frame: Frame, data: bytes) -> bool:
        """Queue a frame, encoded as `data`. Return False if the outbox is full."""
        self._flush_soon()
        return self.outbox.put(frame, data)

    def pause_reading(self, seconds: float) -> None:
        """Hand over no frame for this long. TCP then makes the other end wait."""
        if self._reads_again is None and not self._transport.is_closing():
            self._transport.pause_reading()
            self._reads_again = self._loop.call_later(seconds, self._read_again)

    def ping(self) -> None:
        self._ping_count += 1
        number = bytes([self._ping_count % 256])
        self._pings.append((number, time.monotonic()))
        self._send_control(self._protocol.send_ping, number)

    def pong(self) -> None:
        self._send_control(self._protocol.send_pong, b"")

    def close(self, code: int, reason: str = "") -> None:
        """Send what the socket takes at once, then a close frame. Abort if that takes too long."""
        self._flush()
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(code, reason)
            self._write()

    async def finish(self) -> None:
        """Send all that is queued, then close. Abort if that takes too long."""
        self._closes_when_sent = True
        self._flush()
        try:
            await asyncio.wait([self.closed], timeout=_CLOSE_TIMEOUT_S)
        finally:
            self.abort()

    def abort(self, reason: str = "the connection closed") -> None:
        """End the connection at once, without a close frame."""
        if not self.closed.done():
            self.closed.set_result(reason)
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self.received_at = time.monotonic()
        self.is_mid_message |= len(data) > _CONTROL_FRAME_BYTES
        self._protocol.receive_data(data)
        self._write()  # websockets answers pings and close frames by itself
        self._is_receiving = True
        try:
            self._deliver()
        finally:
            self._is_receiving = False
            if self._flush_is_due:
                self._flush()
        if self.on_partial_frame and (self.is_mid_message or self._inbox.is_mid_frame):
            self.on_partial_frame()

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._flush_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deliver(to_the_end=True)  # a program may send a burst and leave at once
        self._protocol.receive_eof()
        close = self._protocol.close_exc.rcvd or self._protocol.close_exc.sent
        if not self.closed.done():
            self.closed.set_result((close and close.reason) or "the connection closed")

    def _deliver(self, *, to_the_end: bool = False) -> None:
        if self._on_frame is None:
            return
        self._unread.extend(cast(list[websocket.Frame], self._protocol.events_received()))
        parts = 0
        while self._unread and (to_the_end or self._reads_again is None):
            self._take_part(self._unread.popleft(), self._on_frame)
            if (parts := parts + 1) == _PARTS_PER_TURN and self._unread:
                self.pause_reading(0)
        if self.outbox.has_output:  # an acknowledgement is due, or has made room
            self._flush_soon()

    def _take_part(self, part: websocket.Frame, on_frame: Callable[[bytes], None]) -> None:
        if part.opcode is Opcode.PONG:
            self._time_ping(bytes(part.data))
            self._inbox.expire()  # even an idle peer gets a pong every few seconds
        if part.opcode not in _DATA_OPCODES or self.closed.done() or self._is_broken:
            return
        self.is_mid_message = not part.fin
        try:
            data = self._inbox.add(part.opcode, bytes(part.data), part.fin)
        except FrameTooLargeError as error:
            self._is_broken = True
            self._on_too_large(str(error))
        except EncodingError as error:
            self._is_broken = True
            self.close(CloseCode.PROTOCOL_ERROR, str(error))
        else:
            if data:
                on_frame(data)

    def _read_again(self) -> None:
        self._reads_again = None
        self._deliver()
        if self._reads_again is None and not self._transport.is_closing():
            self._transport.resume_reading()

    def _time_ping(self, number: bytes) -> None:
        if sent_at := dict(self._pings).get(number):
            self.round_trip_s = self.received_at - sent_at
            self._round_trips.append(self.round_trip_s)
            if isinstance(self.outbox, Sender):
                self.outbox.note_round_trip(self.round_trip_s)

    def _send_control(self, send: Callable[[bytes], None], data: bytes) -> None:
        if self._protocol.state is State.OPEN:
            send(data)
            self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._flush_is_due:
            self._flush_is_due = True
            if not self._is_receiving:
                self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        """Move parts from the outbox to the socket, until one is empty or the other is full."""
        self._flush_is_due = False
        protocol, outbox, unwritten_bytes = self._protocol, self.outbox, 0
        if protocol.state is not State.OPEN:
            return
        while not self._is_paused and outbox.has_output and (part := outbox.pop()):
            opcode, data, ends_message = part
            if opcode is Opcode.TEXT:
                protocol.send_text(data, ends_message)
            elif opcode is Opcode.BINARY:
                protocol.send_binary(data, ends_message)
            else:
                protocol.send_continuation(data, ends_message)
            self.parts_sent += 1
            unwritten_bytes += len(data)
            if unwritten_bytes >= PIECE_BYTES:  # only a write shows whether the socket is full
                unwritten_bytes = 0
                self._write()
        if self._closes_when_sent and not outbox.size:
            protocol.send_close(CloseCode.NORMAL_CLOSURE)
        self._write()

    def _write(self) -> None:
        if write_output(self._protocol, self._transport) and self._protocol.close_expected():
            # A close frame never reaches an end that has stopped reading.
            self._loop.call_later(_CLOSE_TIMEOUT_S, self._close_timed_out)

    def _close_timed_out(self) -> None:
        if not self.closed.done():
            self._transport.abort()  # `connection_lost` then reports the close frame's reason


def write_output(protocol: Protocol, transport: asyncio.Transport) -> bool:
    """Write what websockets has to send, in one call. Return whether there was anything."""
    output = protocol.data_to_send()
    if output and not transport.is_closing():
        transport.write(b"".join(output))
        if not output[-1]:  # websockets asks us to end the stream
            with contextlib.suppress(OSError):  # the other end may be gone already
                transport.write_eof() if transport.can_write_eof() else transport.close()
    return bool(output)
