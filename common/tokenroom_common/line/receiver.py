"""Reads the messages of the compact encoding, and returns the frames that they complete."""

import struct
import time
from collections.abc import Callable

import orjson

from tokenroom_common.inbox import FrameTooLargeError, Inbox
from tokenroom_common.line import wire
from tokenroom_common.line.cache import BlockCache
from tokenroom_common.line.sender import Sender
from tokenroom_common.line.short_chunks import ChunkReader
from tokenroom_common.line.short_heartbeats import HeartbeatReader
from tokenroom_common.line.unpacker import Unpacker
from tokenroom_common.line.wire import EncodingError, Flag, Kind
from tokenroom_protocol import frames
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.limits import Limits


class Receiver(Inbox):
    """An `Inbox` for the compact encoding. It replies through the sender of its own end."""

    def __init__(
        self,
        limits: Limits,
        cache: BlockCache,
        sender: Sender,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(limits, pieces=True)
        # A frame can grow when it is encoded again. Only the relay must then hold it to
        # `frame_bytes`: at a peer, another program's frame would break the connection.
        self._short_limits = limits if sender.is_relay else Limits()
        self._cache = cache
        self._sender = sender
        self._clock = clock
        self._open: dict[int, Unpacker] = {}
        self._chunk_reader = ChunkReader()
        slots = wire.PEER_HEARTBEATS if sender.is_relay else wire.RELAY_HEARTBEATS
        self._heartbeat_reader = HeartbeatReader(slots)

    @property
    def is_mid_frame(self) -> bool:
        return bool(self._open) or super().is_mid_frame

    def expire(self) -> None:
        self._cache.expire(self._clock())

    def add_binary(self, message: bytes) -> bytes | None:
        try:
            return self._read(message)
        except (struct.error, orjson.JSONDecodeError, orjson.JSONEncodeError, BadRequestError):
            raise EncodingError("a message is malformed") from None

    def _read(self, message: bytes) -> bytes | None:
        match message[0] if message else None:
            case Kind.CHUNKS:
                frame = self._chunk_reader.read(_body(message))
                return frames.encode(frame, frame.sender, self._short_limits)
            case Kind.HEARTBEAT:
                frame = self._heartbeat_reader.read(_body(message))
                data = frames.encode(frame, frame.sender, self._short_limits)
                if len(data) > wire.HEARTBEAT_BYTES:
                    raise EncodingError("a heartbeat has grown past its limit")
                return data
            case Kind.PIECE:
                return self._take_piece(memoryview(message))
        kind, number = wire.NUMBERED.unpack_from(message)
        match kind:
            case Kind.ACK:
                self._sender.take_acknowledgement(number)
            case Kind.MISSING:
                starts = range(wire.NUMBERED.size, len(message), wire.DIGEST_BYTES)
                digests = [message[start : start + wire.DIGEST_BYTES] for start in starts]
                self._sender.take_missing(number, digests)
            case Kind.RATE:
                self.bytes_per_s = number or None
            case Kind.LOCAL:
                self._sender.is_local = True
            case Kind.ABORT if number in self._open:
                self._close_transfer(number)
            case _:
                raise EncodingError("a message is of an unknown kind or transfer")
        return None

    def _take_piece(self, piece: memoryview) -> bytes | None:
        _, number, place, flags = wire.PIECE.unpack_from(piece)
        records = piece[wire.PIECE.size :]
        if flags & Flag.FIRST:
            self._open_transfer(number, *wire.OPENING.unpack_from(records))
            records = records[wire.OPENING.size :]
        if (unpacker := self._open.get(number)) is None:
            raise EncodingError("a piece belongs to no open transfer")
        unpacker.add_piece(place, records, self._clock())
        self._sender.note_piece_received()
        if not flags & Flag.LAST:
            return None
        if missing := unpacker.ask_for_missing():
            self._sender.ask_for(number, missing)
            return None
        return self._close_transfer(number).frame()

    def _close_transfer(self, number: int) -> Unpacker:
        # Otherwise our requests would pile up without limit for a peer that does not read them.
        if self._sender.has_yet_to_ask(number):
            raise EncodingError("a transfer ends before its missing blocks were asked for")
        return self._open.pop(number)

    def _open_transfer(self, number: int, size: int, scope: bytes) -> None:
        most = self._frame_bytes
        if size > most:
            raise FrameTooLargeError(most)
        open_bytes = size + sum(unpacker.size for unpacker in self._open.values())
        if len(self._open) >= wire.OPEN_TRANSFERS or open_bytes > wire.OPEN_BYTES + most:
            raise EncodingError("too many transfers are open")
        if number in self._open:
            raise EncodingError("a transfer opens twice")
        self._open[number] = Unpacker(size, scope, self._cache)


def _body(message: bytes) -> object:
    if len(message) > wire.SHORT_BYTES:
        raise EncodingError("a message is too long for its kind")
    return orjson.loads(memoryview(message)[1:])
