"""Saves the request counters to the usage file, in batches and off the event loop."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import structlog

from tokenroom_gateway.monitoring.counters import DAY_S, RecentRows, RequestCounters
from tokenroom_gateway.monitoring.sqlite_file import FILE_ERRORS, LaterFormatError, reason_of
from tokenroom_gateway.monitoring.usage_file import COUNTS, RowKey, UsageFile, UsageRows
from tokenroom_protocol.limits import Limits

log = structlog.get_logger()


def add_to(rows: UsageRows, row_key: RowKey, counts: list[int]) -> None:
    earlier = rows.get(row_key, [0] * len(COUNTS))
    rows[row_key] = [a + b for a, b in zip(earlier, counts, strict=True)]


class UsageRecorder:
    def __init__(self, home: Path, counters: RequestCounters, limits: Limits) -> None:
        self.fault: str | None = None
        """Why the last write failed, if it did."""
        self._file = UsageFile(home, limits.usage_lock_s)
        self._counters = counters
        self._limits = limits
        self._batches: deque[RecentRows] = deque()
        self._thread = ThreadPoolExecutor(1, "usage")
        self._unsaved: UsageRows = {}  # only that thread touches it
        try:
            counters.add_models(model for _, model, _ in self._file.read("", None, by_model=True))
        except LaterFormatError:
            raise
        except FILE_ERRORS as error:
            self._note_fault(error)

    async def run(self) -> None:
        """Save regularly until cancelled, and then once more."""
        try:
            while True:
                await asyncio.sleep(self._limits.usage_save_s)
                self._take_batch()
                if self._batches or self._unsaved:
                    await asyncio.get_running_loop().run_in_executor(self._thread, self._save)
        finally:
            self._thread.shutdown(cancel_futures=True)
            self._take_batch()
            self._save()

    async def read(
        self, since: str, key: str | None, *, by_model: bool = False
    ) -> tuple[UsageRows, str | None]:
        """Return the usage up to this moment, and a warning if the file has a fault."""
        self._take_batch()
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._read, since, key, by_model)

    def _take_batch(self) -> None:
        if recent := self._counters.take_recent():
            self._batches.append(recent)

    def _read(self, since: str, key: str | None, by_model: bool) -> tuple[UsageRows, str | None]:
        self._merge_batches()
        warning = self.fault and f"Usage is not being saved: {self.fault}"
        try:
            rows = self._file.read(since, key, by_model=by_model)
        except FILE_ERRORS as error:
            rows, warning = {}, f"Earlier usage cannot be read: {reason_of(error)}"
        for (day, model, name), counts in self._unsaved.items():
            if day >= since and key in (None, name):
                add_to(rows, (day, model, name), counts)
        return rows, warning

    def _merge_batches(self) -> None:
        while self._batches:
            for (day, model, key), counts in self._batches.popleft().items():
                date = datetime.fromtimestamp(day * DAY_S, UTC).date().isoformat()
                add_to(self._unsaved, (date, model, key), counts)

    def _save(self) -> None:
        self._merge_batches()
        if not self._unsaved:
            return
        try:
            self._file.add(self._unsaved)
        except FILE_ERRORS as error:
            self._note_fault(error)
            for oldest in sorted(self._unsaved)[: -self._limits.usage_unsaved_rows]:
                del self._unsaved[oldest]
            return
        if self.fault:
            log.info("usage_saved_again")
        self._unsaved, self.fault = {}, None

    def _note_fault(self, error: Exception) -> None:
        earlier, self.fault = self.fault, reason_of(error)
        if earlier is None:
            log.warning(
                "usage_not_saved",
                file=str(self._file.path),
                reason=self.fault,
                fix="Free the disk, or mend the file or move it away. Counting goes on in memory.",
            )
