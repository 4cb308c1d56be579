"""Queues the frames for one connection in the compact encoding, and decides what leaves next."""

import time
from collections import deque
from collections.abc import Callable

from websockets.frames import Opcode

from tokenroom_common.line import wire
from tokenroom_common.line.cache import BlockCache
from tokenroom_common.line.lanes import Lanes, Queued
from tokenroom_common.line.short_chunks import ChunkWriter
from tokenroom_common.line.short_heartbeats import HEARTBEAT_TYPES, HeartbeatWriter
from tokenroom_common.line.transfers import Transfers
from tokenroom_common.line.turns import Transfer
from tokenroom_common.line.wire import Kind
from tokenroom_common.outbox import Part
from tokenroom_protocol.frames import WHOLE_FRAME_BYTES, Frame, Role, Type
from tokenroom_protocol.limits import PIECE_BYTES

_RATE_CHANGE = 1.25
_LOCAL_ROUND_TRIP_S = 0.002
_MANY_CHUNKS = 4
_RESPONSES = (Type.RESPONSE, Type.CLUSTER_RESPONSE)


class Sender:
    """An `Outbox` for the compact encoding. Heartbeats go first, then small frames, then pieces.

    `address` is the peer's own, or None at the relay's end.
    """

    fragmenting = b""

    def __init__(
        self,
        capacity: int,
        cache: BlockCache,
        address: str | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.size = 0
        self.is_relay = address is None
        self.is_local = False
        """Whether the line stays within one machine or LAN. CPU time then counts, not bytes."""
        self._capacity = capacity
        self._address = address
        self._clock = clock
        self._notices: deque[bytes] = deque()
        self._missing: dict[int, list[bytes]] = {}
        """For transfers of the other end, by number: the blocks that we have yet to ask for."""
        self._heartbeats: deque[tuple[Frame, bytes]] = deque()
        self._others: deque[tuple[Frame, bytes]] = deque()
        self._lanes = Lanes()
        self._transfers = Transfers(cache, address, self._transfer_done)
        self._chunk_writer = ChunkWriter()
        slots = wire.RELAY_HEARTBEATS if self.is_relay else wire.PEER_HEARTBEATS
        self._heartbeat_writer = HeartbeatWriter(slots)
        self._bytes_since_piece = 0
        self._pieces_received = self._pieces_acknowledged = 0
        self._told_rate = 0.0

    @property
    def has_output(self) -> bool:
        """Whether `pop` may have something."""
        return bool(self.size or self._missing or self._notices or self._owes_acknowledgement)

    def put(self, frame: Frame, data: bytes) -> bool:
        """Queue a frame, encoded as `data`. Return False if it does not fit."""
        if self.size + len(data) > self._capacity:
            return False
        self.size += len(data)
        (self._heartbeats if frame.is_heartbeat else self._others).append((frame, data))
        return True

    def pop(self) -> Part | None:
        """Remove and return the next message, or None if there is none that may leave now."""
        if self._missing:
            number, digests = self._missing.popitem()
            return Opcode.BINARY, wire.NUMBERED.pack(Kind.MISSING, number) + b"".join(digests), True
        if self._notices:
            return Opcode.BINARY, self._notices.popleft(), True
        if self._owes_acknowledgement:
            self._pieces_acknowledged = self._pieces_received
            return Opcode.BINARY, wire.NUMBERED.pack(Kind.ACK, self._pieces_received), True
        if self._heartbeats:
            return self._whole(*self._heartbeats.popleft())
        if self._bytes_since_piece >= PIECE_BYTES and (piece := self._piece()):
            return piece
        return self._next_in_order() or self._piece()

    def note_round_trip(self, seconds: float) -> None:
        """Only a peer pings, so it tells the relay if the line is local."""
        if seconds < _LOCAL_ROUND_TRIP_S and not self.is_local:
            self.is_local = True
            self._notices.append(wire.NUMBERED.pack(Kind.LOCAL, 0))

    def note_piece_received(self) -> None:
        self._pieces_received = (self._pieces_received + 1) % wire.NUMBERS

    def ask_for(self, number: int, digests: list[bytes]) -> None:
        """Ask the other end for the blocks that one of its frames still lacks."""
        self._missing[number] = digests

    def has_yet_to_ask(self, number: int) -> bool:
        """Whether the request for a transfer's missing blocks is still queued."""
        return number in self._missing

    def take_missing(self, number: int, digests: list[bytes]) -> None:
        self._transfers.take_missing(number, digests)

    def take_acknowledgement(self, pieces: int) -> None:
        self._transfers.take_acknowledgement(pieces, self._clock())
        rate = self._transfers.window.bytes_per_s
        if self.is_relay and rate and not 1 / _RATE_CHANGE < self._told_rate / rate < _RATE_CHANGE:
            self._told_rate = rate
            notice = wire.NUMBERED.pack(Kind.RATE, min(int(rate), wire.NUMBERS - 1))
            self._notices.append(notice)

    @property
    def _owes_acknowledgement(self) -> bool:
        return self._pieces_received != self._pieces_acknowledged

    def _next_in_order(self) -> Part | None:
        """Go through the queued frames, until one gives a message to send."""
        ready, part = self._lanes.ready, None
        while part is None and (ready or self._others):
            if not ready:
                frame, data = self._others.popleft()
                if len(data) <= WHOLE_FRAME_BYTES and self._lanes.are_free:
                    return self._whole(frame, data)
                queued = Queued.of(frame, data, frame.sender or self._address or "")
                part = self._abandon_if_cancelled(queued)
                self._lanes.add(queued)
            elif ready[0].is_large:
                self._transfers.add(ready.popleft())
                part = self._piece()  # before later frames, so on a free line most keep their order
            else:
                frame, data, _ = ready.popleft()
                part = self._whole(frame, data)
        return part

    def _piece(self) -> Part | None:
        self._bytes_since_piece = 0
        piece = self._transfers.next_piece(self._clock())
        return (Opcode.BINARY, piece, True) if piece else None

    def _whole(self, frame: Frame, data: bytes) -> Part:
        self.size -= len(data)
        self._bytes_since_piece += len(data)
        sender, short = frame.sender or self._address, None
        if frame.is_chunks:
            batch = frame.payload.get("batch")
            if not (self.is_local and type(batch) is list and len(batch) >= _MANY_CHUNKS):
                short = self._chunk_writer.write(frame, sender)
        elif frame.type in _RESPONSES:
            self._chunk_writer.end_stream(frame.request_id)
        elif frame.to == Role.BRIDGES and frame.type in HEARTBEAT_TYPES:
            short = self._heartbeat_writer.write(frame, sender)
        return (Opcode.BINARY, short, True) if short else (Opcode.TEXT, data, True)

    def _transfer_done(self, transfer: Transfer) -> None:
        self.size -= len(transfer.data)
        if transfer.frame.type in _RESPONSES:
            self._chunk_writer.end_stream(transfer.frame.request_id)
        self._lanes.advance(transfer.lane)

    def _abandon_if_cancelled(self, queued: Queued) -> Part | None:
        """Stop sending the request that a frame cancels. Return the message that says so."""
        frame = queued.frame
        # Another program's cancel must bring a response, so its request has to arrive.
        is_own_cancel = frame.type is Type.CLUSTER_CANCEL and not self.is_relay
        is_box_cancel = frame.type is Type.RESPONSE and "cancel" in frame.payload
        if not (is_own_cancel or (is_box_cancel and frame.follows is None)):
            return None
        transfer = self._transfers.sending_in(queued.lane)
        if transfer is None or not transfer.frame.is_request or transfer.frame.to != frame.to:
            return None
        repeats = self._lanes.take_requests(queued.lane, frame.to)
        self.size -= sum(len(request.data) for request in repeats)
        self._transfers.abandon(transfer)
        if transfer.packer is None:
            return None
        return Opcode.BINARY, wire.NUMBERED.pack(Kind.ABORT, transfer.packer.number), True
