"""Writes and reads heartbeats as what has changed since the sender's last one.

A message is the JSON array `[slot, type, from, payload]` at first, and a member's has its
`fromMember` too. Later it is `[slot]`, or `[slot, changes]`, where each change is `[path, value]`.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import orjson

from tokenroom_common.line.slots import ReceiverSlots, SenderSlots
from tokenroom_common.line.wire import HEARTBEAT_BYTES, EncodingError, Kind
from tokenroom_protocol.frames import Frame, Payload, Role, Type, is_address

HEARTBEAT_TYPES = (Type.MODELS, Type.CLUSTER_MODELS)
"""Sent to all bridges, these are the heartbeats of a box and of a bridge."""
_KIND = bytes([Kind.HEARTBEAT])
_MOST_CHANGES = 64

_Path = tuple[str | int, ...]


class HeartbeatWriter:
    def __init__(self, senders: int) -> None:
        self._last = SenderSlots[bytes](senders)
        """Each sender's last payload, as JSON."""

    def write(self, frame: Frame, sender: str | None) -> bytes | None:
        """Return the message for a heartbeat, or None if it is too large for this form."""
        # The frame's own size is no guide: another program's 1e15 becomes 18 digits here.
        encoded = orjson.dumps(frame.payload)
        if len(encoded) > HEARTBEAT_BYTES // 2:  # the rest is room for the envelope
            return None
        slot, last = self._last.replace((frame.type, sender, frame.member), encoded)
        if last == encoded:
            return _KIND + orjson.dumps((slot,))
        member = [frame.member] if frame.member else []
        whole = orjson.dumps((slot, frame.type, sender, frame.payload, *member))
        if last is not None and list(old := orjson.loads(last)) == list(frame.payload):
            changes = list(islice(_changes((), old, frame.payload), _MOST_CHANGES + 1))
            if len(changes) <= _MOST_CHANGES:
                return _KIND + min(orjson.dumps((slot, changes)), whole, key=len)
        return _KIND + whole


class HeartbeatReader:
    def __init__(self, senders: int) -> None:
        self._last = ReceiverSlots[Frame](senders)

    def read(self, body: Any) -> Frame:
        match body:
            case [int(slot)]:
                pass
            case [int(slot), list(changes)]:
                _apply(self._last[slot].payload, changes)
            case [int(slot), kind, str() | None as sender, dict(payload), *members] if (
                kind in HEARTBEAT_TYPES and all(map(is_address, members))
            ):
                member = next(iter(members), None)
                self._last[slot] = Frame(Type(kind), payload, Role.BRIDGES, sender, member=member)
            case _:
                raise EncodingError("a heartbeat is malformed")
        return self._last[slot]


def _changes(path: _Path, old: Any, new: Any) -> Iterator[tuple[_Path, Any]]:
    """Yield each value that differs, with the keys and indexes that lead to it."""
    if orjson.dumps(old) == orjson.dumps(new):  # `==` would take true for 1
        return
    if isinstance(old, dict) and isinstance(new, dict) and list(old) == list(new):
        for key, value in new.items():
            yield from _changes((*path, key), old[key], value)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, value in enumerate(new):
            yield from _changes((*path, index), old[index], value)
    else:
        yield path, new


def _apply(payload: Payload, changes: list[Any]) -> None:
    try:
        for (*steps, last), value in changes:
            parent: Any = payload
            for step in steps:
                parent = parent[step]
            parent[last] = value
    except (LookupError, TypeError, ValueError):
        raise EncodingError("a change does not fit the last heartbeat") from None
