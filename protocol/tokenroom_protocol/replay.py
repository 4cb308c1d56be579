"""Output that is kept for a while, because recovery is resending."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

import orjson

from tokenroom_protocol.frames import Frame
from tokenroom_protocol.limits import Limits

# Roughly what Python spends on a kept frame beyond its text.
_FRAME_BYTES = 400


@dataclass(slots=True)
class Transcript:
    """The frames sent for one job so far."""

    first_seq: int = 0
    chunks: list[Frame] = field(default_factory=list)
    response: Frame | None = None
    response_bytes: int = 0
    """Known once it is kept as finished."""

    @property
    def next_seq(self) -> int:
        return self.first_seq + len(self.chunks)

    def since(self, seq: int) -> list[Frame]:
        frames = self.chunks[max(seq - self.first_seq, 0) :]
        return [*frames, self.response] if self.response else frames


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
        size = 2 * text_bytes + _FRAME_BYTES * (len(transcript.chunks) + 1)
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
