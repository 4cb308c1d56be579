"""Keeps what was sent for a request, so that it can be sent again after a lost connection."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import orjson

from tokenroom_protocol.frames import Payload
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.messages import Chunk
from tokenroom_protocol.payloads import RawOutcome
from tokenroom_protocol.work.base import Delta, TokenLogprob

# Roughly what Python spends on a transcript beyond its text.
_OVERHEAD_BYTES = 1024


class Transcript:
    """The chunks of one request so far, and at the end its outcome."""

    __slots__ = ("_lines", "first_seq", "next_seq", "outcome", "outcome_bytes", "request_id")

    def __init__(self, request_id: str, first_seq: int = 0) -> None:
        self.request_id = request_id
        self.first_seq = self.next_seq = first_seq
        self.outcome: RawOutcome | None = None
        self.outcome_bytes = 0
        # One line of JSON for each chunk. Objects would take far more memory and time.
        self._lines = bytearray()

    @property
    def size(self) -> int:
        return len(self._lines) + self.outcome_bytes + _OVERHEAD_BYTES

    def add(
        self,
        delta: Delta,
        attempt: int | None = None,
        checksum: int | None = None,
        written_by: Payload | None = None,
    ) -> Chunk:
        """Keep the delta, and return it as the next chunk."""
        row = (
            attempt,
            checksum,
            written_by,
            delta.logprobs and [entry.to_payload() for entry in delta.logprobs],
            delta.content,
            delta.reasoning,
            delta.model,
            delta.node,
            delta.gpu,
            delta.hosted or "",
        )
        self._lines += orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
        self.next_seq += 1
        return Chunk(self.request_id, self.next_seq - 1, delta, attempt, checksum, written_by)

    def finish(self, outcome: RawOutcome) -> None:
        self.outcome, self.outcome_bytes = outcome, outcome.size()

    def chunks(self, from_seq: int = 0) -> list[Chunk]:
        from_seq = max(from_seq, self.first_seq)
        rows = map(orjson.loads, self._lines.splitlines()[from_seq - self.first_seq :])
        return [
            Chunk(self.request_id, seq, _delta(texts, logprobs), attempt, checksum, written_by)
            for seq, (attempt, checksum, written_by, logprobs, *texts) in enumerate(rows, from_seq)
        ]


def _delta(texts: list[str], logprobs: list[dict[str, Any]]) -> Delta:
    content, reasoning, model, node, gpu, hosted = texts
    entries = tuple(map(TokenLogprob.from_payload, logprobs))
    return Delta(content, reasoning, model, node, gpu, entries, hosted or None)


class FinishedTranscripts:
    """The transcripts of finished requests, bounded by age and by size. The oldest go first."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._kept: OrderedDict[Hashable, tuple[Transcript, float]] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable) -> Transcript | None:
        entry = self._kept.get(key)
        return entry[0] if entry else None

    def keep(self, key: Hashable, transcript: Transcript, now: float) -> None:
        self.forget(key)
        self._kept[key] = (transcript, now + self._limits.resume_s)
        self._bytes += transcript.size
        self.expire(now)

    def forget(self, key: Hashable) -> None:
        if entry := self._kept.pop(key, None):
            self._bytes -= entry[0].size

    def expire(self, now: float) -> None:
        while self._kept:
            key, (_, until) = next(iter(self._kept.items()))
            if until > now and self._bytes <= self._limits.resume_bytes:
                return
            self.forget(key)
