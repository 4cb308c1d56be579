"""Writes and reads frames of chunks in a form that has little but their text.

A message is the JSON array `[route, chunk, ...]`:

- A route is `[slot, type, from, to]` at first, and later only its slot. A member's has its
  `fromMember` too.
- A chunk is `[slot, {...}]`, or `[slot, text]` if it simply follows the last chunk in that slot.
  One that has a checksum is `[slot, text, after]`.
"""

from typing import Any, NamedTuple

import orjson

from tokenroom_common.line.slots import ReceiverSlots, SenderSlots
from tokenroom_common.line.wire import EncodingError, Kind
from tokenroom_protocol.frames import Frame, Payload, Type, is_address

_SLOTS = 4096
_ID_CHARS = 256
_KIND = bytes([Kind.CHUNKS])
_TYPES = (Type.CHUNK, Type.CLUSTER_CHUNK)


class _Stream(NamedTuple):
    """What the last chunk of a stream says about the next."""

    request_id: str
    seq: int
    attempt: int | None
    text_field: str

    @classmethod
    def after(cls, chunk: object) -> "_Stream | None":
        """Return None for anything that is no ordinary chunk."""
        if type(chunk) is not dict:
            return None
        request_id, seq, attempt = chunk.get("requestId"), chunk.get("seq"), chunk.get("attempt")
        if type(request_id) is not str or len(request_id) > _ID_CHARS or type(seq) is not int:
            return None
        if attempt is not None and type(attempt) is not int:
            return None
        return cls(request_id, seq + 1, attempt, "content" if "content" in chunk else "reasoning")

    def chunk(self, text: object, checksum: object) -> Payload:
        chunk = {self.text_field: text, "requestId": self.request_id, "seq": self.seq}
        if checksum is not None:
            chunk["attempt"], chunk["after"] = self.attempt, checksum
        return chunk


class ChunkWriter:
    def __init__(self) -> None:
        self._routes = SenderSlots[bool](_SLOTS)
        self._streams = SenderSlots[_Stream](_SLOTS)

    def write(self, frame: Frame, sender: str | None) -> bytes | None:
        """Return the message for a frame of chunks, or None if it has an unusual form."""
        payload = frame.payload
        is_batch = len(payload) == 1 and "batch" in payload
        chunks = payload["batch"] if is_batch else [payload]
        if is_batch and (type(chunks) is not list or len(chunks) <= 1):
            return None  # the reader would unwrap a batch of one
        streams = [stream for chunk in chunks if (stream := _Stream.after(chunk))]
        if len(streams) < len(chunks):
            return None
        route = (frame.type, sender, frame.to, *([frame.member] if frame.member else ()))
        slot, is_known = self._routes.replace(route, True)
        entries = map(self._entry, chunks, streams)
        return _KIND + orjson.dumps([slot if is_known else (slot, *route), *entries])

    def end_stream(self, request_id: str) -> None:
        self._streams.release(request_id)

    def _entry(self, chunk: Payload, stream: _Stream) -> tuple[object, ...]:
        slot, last = self._streams.replace(stream.request_id, stream)
        text, checksum = chunk.get(stream.text_field), chunk.get("after")
        if last is None or type(text) is not str or last.chunk(text, checksum) != chunk:
            return slot, chunk
        return (slot, text) if checksum is None else (slot, text, checksum)


class ChunkReader:
    def __init__(self) -> None:
        self._routes = ReceiverSlots[tuple[Type, str | None, str | None, str | None]](_SLOTS)
        self._streams = ReceiverSlots[_Stream](_SLOTS)

    def read(self, body: Any) -> Frame:
        match body:
            case [int(slot), *entries]:
                pass
            case [[int(slot), kind, sender, to, *member], *entries] if kind in _TYPES and all(
                name is None or is_address(name) for name in (sender, to, *member)
            ):
                self._routes[slot] = (Type(kind), sender, to, next(iter(member), None))
            case _:
                raise EncodingError("a message of chunks has no route")
        kind, sender, to, from_member = self._routes[slot]
        chunks = [self._chunk(entry) for entry in entries]
        payload = chunks[0] if len(chunks) == 1 else {"batch": chunks}
        return Frame(kind, payload, to, sender, member=from_member)

    def _chunk(self, entry: object) -> Payload:
        match entry:
            case [int(slot), str(text)]:
                chunk = self._streams[slot].chunk(text, None)
            case [int(slot), str(text), checksum]:
                chunk = self._streams[slot].chunk(text, checksum)
            case [int(slot), dict(chunk)]:
                pass
            case _:
                raise EncodingError("a chunk is malformed")
        if (stream := _Stream.after(chunk)) is None:
            raise EncodingError("a chunk is malformed")
        self._streams[slot] = stream
        return chunk
