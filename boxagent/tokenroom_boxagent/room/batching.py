"""Holds chunks for a moment, so that the streams' tokens cross every hop together."""

import asyncio

from tokenroom_protocol import batch
from tokenroom_protocol.frames import Frame
from tokenroom_protocol.interfaces import Link
from tokenroom_protocol.limits import PIECE_BYTES

# A batch must never be large enough to go in pieces, or a response could overtake it.
_MOST_BYTES = PIECE_BYTES // 2
_BYTES_PER_CHAR = 6
_CHUNK_BYTES = 160


class Batcher:
    def __init__(self, link: Link, wait_s: float) -> None:
        self._link = link
        self._wait_s = wait_s
        self._held: list[Frame] = []
        self._bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    def hold(self, chunk: Frame, chars: int) -> None:
        size = _CHUNK_BYTES + _BYTES_PER_CHAR * chars
        if self._held and (self._bytes + size > _MOST_BYTES or self._held[0].to != chunk.to):
            self.flush()
        self._held.append(chunk)
        self._bytes += size
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._wait_s, self.flush)

    def send(self, frame: Frame) -> None:
        """At once, after what is held."""
        self.flush()
        self._link.send(frame)

    def flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            held, self._held, self._bytes, self._timer = self._held, [], 0, None
            self._link.send(batch.pack(held))
