"""Remembers the loads and fetches that failed, and when each may be tried again."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import structlog

from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.library import CAUSE_CHARS, Entry, Failure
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
    def __init__(self, limits: Limits, is_current: Callable[[Entry], bool]) -> None:
        self._is_current = is_current
        self._limits = limits
        self._records: dict[tuple[str, str | None], _Record] = {}
        """By model and card. No card means the whole box."""

    @contextlib.contextmanager
    def recording(self, entry: Entry, gpu: str | None) -> Iterator[None]:
        """Record an error that the block raises, and suppress it."""
        try:
            yield
        except TokenroomError as error:
            self.add(entry, gpu, error.message)
        except Exception:  # one model's trouble must not end the others
            log.exception("library_step_failed", model=entry.model)
            self.add(entry, gpu, "The box agent failed; its log says where.")

    def add(self, entry: Entry, gpu: str | None, cause: str) -> None:
        model = entry.model
        log.warning("library_failure", model=model, gpu=gpu, reason=cause)
        if not self._is_current(entry):  # its replacement is not to blame
            return
        count = earlier.count + 1 if (earlier := self._records.get((model, gpu))) else 0
        wait_s = self._limits.load_retry_s * 2 ** min(count, _MOST_DOUBLINGS)
        cause = shorten(cause.rstrip("."), CAUSE_CHARS - 2) + "."
        self._records[model, gpu] = _Record(cause, count, time.monotonic() + wait_s)

    def clear(self, model: str, gpu: str | None) -> None:
        self._records.pop((model, gpu), None)

    def clear_everywhere(self, models: set[str]) -> None:
        self._records = {key: r for key, r in self._records.items() if key[0] not in models}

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
