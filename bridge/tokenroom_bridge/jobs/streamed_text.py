"""The part of a streamed answer that the client has been sent so far."""

from enum import Enum, auto

from tokenroom_common.transcript import Transcript
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.jobs import Continuation, ReceivedText, TextChecksum, begins_with
from tokenroom_protocol.messages import Chunk
from tokenroom_protocol.work.base import Delta

_NO_TEXT = Continuation()


class Agreement(Enum):
    """How the bridge's text of a stream compares with its client's."""

    COVERS = auto()
    """It has all that the client has, and can send the chunks that follow."""
    LAGS = auto()
    """It is only the start of the client's."""
    DIFFERS = auto()
    """The client could not use its chunks."""


class StreamedText:
    """Kept so that a client can ask for chunks again, and another card can continue the text."""

    def __init__(
        self,
        request_id: str,
        first_seq: int = 0,
        before: Continuation | None = None,
        written_by: ModelIdentity | None = None,
    ) -> None:
        """An adopted job may start at `first_seq`, after the text `before`."""
        self.transcript = Transcript(request_id, first_seq)
        self.written_by = written_by
        self.first_chunk_at: float | None = None
        self._before = before or _NO_TEXT
        self.has_reasoning = bool(self._before.reasoning)
        self._checksum = TextChecksum()
        if before:
            self._checksum.add(before)
        self._unsent_writer: ModelIdentity | None = None

    @property
    def next_seq(self) -> int:
        return self.transcript.next_seq

    def add(self, delta: Delta, attempt: int, now: float) -> Chunk:
        """Keep a delta, and return the chunk to send to the client."""
        writer, self._unsent_writer = self._unsent_writer, None
        chunk = self.transcript.add(
            delta, attempt, self._checksum.value, writer.to_payload() if writer else None
        )
        self._checksum.add(delta)
        if delta.reasoning:
            self.has_reasoning = True
        if not chunk.seq:
            self.first_chunk_at = now
        return chunk

    def so_far(self) -> Continuation | None:
        return self._text_before(self.next_seq) if self.next_seq else None

    def compare(self, received: ReceivedText) -> Agreement:
        if received.chunks < self.transcript.first_seq:
            return Agreement.DIFFERS
        ours = self._text_before(received.chunks)
        if received.chunks > self.next_seq:
            return Agreement.LAGS if begins_with(received, ours) else Agreement.DIFFERS
        is_same = (ours.content, ours.reasoning) == (received.content, received.reasoning)
        return Agreement.COVERS if is_same else Agreement.DIFFERS

    def _text_before(self, seq: int) -> Continuation:
        deltas = [chunk.delta for chunk in self.transcript.chunks() if chunk.seq < seq]
        logprobs = [entry for delta in deltas for entry in delta.logprobs]
        return Continuation(
            content=self._before.content + "".join(delta.content for delta in deltas),
            reasoning=self._before.reasoning + "".join(delta.reasoning for delta in deltas),
            logprobs=(self._before.logprobs or []) + logprobs or None,
        )

    def note_writer(self, identity: ModelIdentity | None) -> None:
        """Record the model that is about to write."""
        earlier = self.written_by if self.next_seq else None
        both = earlier and identity and earlier.completed_by(identity)
        self.written_by = self._unsent_writer = both or earlier or identity

    def is_by_another_model(self, identity: ModelIdentity | None) -> bool:
        writer = self.written_by if self.next_seq else None
        return bool(writer and identity and writer.differs_from(identity))
