"""Sends the chunks and the response of a request back through the room."""

import asyncio

from tokenroom_common.transcript import Transcript
from tokenroom_protocol.interfaces import Link
from tokenroom_protocol.limits import PIECE_BYTES
from tokenroom_protocol.messages import (
    BoxChunks,
    BoxProgress,
    BoxRequest,
    BoxResponse,
    Chunk,
    Message,
)
from tokenroom_protocol.payloads import RawOutcome
from tokenroom_protocol.work.base import Delta

# A batch must never be large enough to travel in pieces, or a response could overtake it.
_MOST_BYTES = PIECE_BYTES // 2
_BYTES_PER_CHAR = 6
_CHUNK_BYTES = 160
_LOGPROB_BYTES = 256


class Batcher:
    """Holds chunks for a few milliseconds, so that the tokens of all streams share one frame."""

    def __init__(self, link: Link, wait_s: float) -> None:
        self._link = link
        self._wait_s = wait_s
        self._held: tuple[BoxChunks, asyncio.TimerHandle] | None = None
        self._bytes = 0

    def hold(self, chunk: Chunk, to: str | None) -> None:
        size = _CHUNK_BYTES + _BYTES_PER_CHAR * len(chunk.delta.content + chunk.delta.reasoning)
        if logprobs := chunk.delta.logprobs:
            size += _LOGPROB_BYTES * sum(len(entry.top_logprobs) + 1 for entry in logprobs)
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


class Output:
    """Sends one request's output to whoever asked for it last, and records it."""

    def __init__(self, batcher: Batcher, transcript: Transcript, asked: BoxRequest) -> None:
        self.transcript = transcript
        self._batcher = batcher
        self.redirect(asked)

    def redirect(self, asked: BoxRequest) -> None:
        self._to = asked.sender
        self._takes_batches, self._takes_progress = asked.takes_batches, asked.takes_progress

    def send_delta(self, delta: Delta) -> None:
        chunk = self.transcript.add(delta)
        if self._takes_batches and chunk.seq > self.transcript.first_seq:
            self._batcher.hold(chunk, self._to)
        else:  # a first token never waits
            self._batcher.send(BoxChunks(to=self._to, chunks=[chunk]))

    def send_progress(self) -> None:
        if self._takes_progress:
            self._batcher.send(BoxProgress(request_id=self.transcript.request_id, to=self._to))

    def finish(self, outcome: RawOutcome) -> None:
        self.transcript.finish(outcome)
        self._respond()

    def repeat(self, from_seq: int) -> None:
        for chunk in self.transcript.chunks(from_seq):
            self._batcher.send(BoxChunks(to=self._to, chunks=[chunk]))
        self._respond()

    def _respond(self) -> None:
        request_id, outcome = self.transcript.request_id, self.transcript.outcome
        if outcome is not None:
            self._batcher.send(BoxResponse(request_id=request_id, to=self._to, outcome=outcome))
