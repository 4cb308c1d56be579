"""Output that is kept for a while, because recovery is resending."""

from collections import OrderedDict
from collections.abc import Hashable

import orjson

from tokenroom_protocol.frames import Frame, Payload, Type
from tokenroom_protocol.limits import Limits

# Roughly what Python spends on a kept job beyond its text.
_JOB_BYTES = 1024


class Transcript:
    """What was sent for one job so far."""

    __slots__ = ("first_seq", "lines", "next_seq", "response", "response_bytes")

    def __init__(self, first_seq: int = 0) -> None:
        self.first_seq = self.next_seq = first_seq
        self.lines = bytearray()
        """The chunks as JSON. Keeping each as an object would cost more than passing it on."""
        self.response: Frame | None = None
        self.response_bytes = 0
        """Known once it is kept as finished."""

    def add(self, chunk: Payload, request_id: str) -> None:
        """Keeps the chunk, and then completes it for sending."""
        self.lines += orjson.dumps(chunk, option=orjson.OPT_APPEND_NEWLINE)
        chunk["requestId"], chunk["seq"] = request_id, self.next_seq
        self.next_seq += 1

    def chunks(self, seq: int = 0) -> list[Payload]:
        seq = max(seq, self.first_seq)
        lines = self.lines.splitlines()[seq - self.first_seq :]
        return [orjson.loads(line) | {"seq": number} for number, line in enumerate(lines, seq)]

    def since(self, seq: int, kind: Type, request_id: str, to: str | None) -> list[Frame]:
        frames = [Frame(kind, chunk | {"requestId": request_id}, to) for chunk in self.chunks(seq)]
        if self.response:
            frames.append(Frame(self.response.type, self.response.payload, to))
        return frames


class FinishedJobs:
    """Transcripts of finished jobs, bounded by age and by size. The oldest go first."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._kept: OrderedDict[Hashable, tuple[Transcript, float, int]] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable) -> Transcript | None:
        entry = self._kept.get(key)
        return entry[0] if entry else None

    def keep(self, key: Hashable, transcript: Transcript, now: float) -> None:
        self.forget(key)
        text_bytes = len(orjson.dumps(transcript.response.payload)) if transcript.response else 0
        transcript.response_bytes = text_bytes
        size = text_bytes + len(transcript.lines) + _JOB_BYTES
        self._kept[key] = (transcript, now + self._limits.resume_s, size)
        self._bytes += size
        self.expire(now)

    def forget(self, key: Hashable) -> None:
        if entry := self._kept.pop(key, None):
            self._bytes -= entry[2]

    def expire(self, now: float) -> None:
        while self._kept:
            key, (_, until, _) = next(iter(self._kept.items()))
            if until > now and self._bytes <= self._limits.resume_bytes:
                return
            self.forget(key)
