"""Remembers the loads and fetches that failed, and when each may be tried again."""

import time
from dataclasses import dataclass

import structlog

from tokenroom_protocol.library import CAUSE_CHARS, Failure
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten

log = structlog.get_logger()

_MOST_DOUBLINGS = 5


@dataclass(frozen=True)
class _Record:
    cause: str
    count: int
    retry_at: float


class Failures:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._records: dict[tuple[str, str | None], _Record] = {}
        """By model and card. No card means the whole box."""

    def add(self, model: str, gpu: str | None, cause: str) -> None:
        log.warning("library_failure", model=model, gpu=gpu, reason=cause)
        count = earlier.count + 1 if (earlier := self._records.get((model, gpu))) else 0
        wait_s = self._limits.load_retry_s * 2 ** min(count, _MOST_DOUBLINGS)
        cause = shorten(cause.rstrip("."), CAUSE_CHARS - 2) + "."
        self._records[model, gpu] = _Record(cause, count, time.monotonic() + wait_s)

    def clear(self, model: str, gpu: str | None) -> None:
        self._records.pop((model, gpu), None)

    def keep_only(self, models: set[str]) -> None:
        self._records = {key: record for key, record in self._records.items() if key[0] in models}

    def current(self) -> list[Failure]:
        now = time.monotonic()
        return [
            Failure(model=model, gpu=gpu, cause=record.cause)
            for (model, gpu), record in self._records.items()
            if record.retry_at > now
        ]

    def blocks(self, model: str, gpu: str | None) -> bool:
        return any(f.model == model and f.gpu in (None, gpu) for f in self.current())
