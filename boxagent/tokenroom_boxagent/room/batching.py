"""Holds chunks for a few milliseconds, so that the tokens of all streams share one frame."""

import asyncio

from tokenroom_protocol.interfaces import Link
from tokenroom_protocol.limits import PIECE_BYTES
from tokenroom_protocol.messages import BoxChunks, Chunk, Message

# A batch must never be large enough to travel in pieces, or a response could overtake it.
_MOST_BYTES = PIECE_BYTES // 2
_BYTES_PER_CHAR = 6
_CHUNK_BYTES = 160


class Batcher:
    def __init__(self, link: Link, wait_s: float) -> None:
        self._link = link
        self._wait_s = wait_s
        self._held: tuple[BoxChunks, asyncio.TimerHandle] | None = None
        self._bytes = 0

    def hold(self, chunk: Chunk, to: str | None) -> None:
        size = _CHUNK_BYTES + _BYTES_PER_CHAR * len(chunk.delta.content + chunk.delta.reasoning)
        if self._held and (self._bytes + size > _MOST_BYTES or self._held[0].to != to):
            self._flush()
        if self._held is None:
            timer = asyncio.get_running_loop().call_later(self._wait_s, self._flush)
            self._held = (BoxChunks(to=to, chunks=[]), timer)
        self._held[0].chunks.append(chunk)
        self._bytes += size

    def send(self, message: Message) -> None:
        """Send a message at once, after the chunks that are held."""
        self._flush()
        self._link.send(message)

    def _flush(self) -> None:
        if self._held is not None:
            (batch, timer), self._held, self._bytes = self._held, None, 0
            timer.cancel()
            self._link.send(batch)
