"""Logs how requests end, by their id and never with their text, and limits the rate."""

import logging
import math
import time

import structlog

from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten

log = structlog.get_logger()

_MINUTE_S = 60
_FIELD_CHARS = 80


class RequestLog:
    """Logs an error's code but never its message, in which an engine may quote the prompt."""

    def __init__(self, role: str, limits: Limits) -> None:
        self.verbose = logging.getLogger("tokenroom").isEnabledFor(logging.DEBUG)
        """Whether successes are logged too. Check it before gathering their fields."""
        self._role = role
        self._per_minute = limits.failure_logs_per_minute
        self._minute_began = -math.inf
        self._written = self._skipped = 0

    def ended(self, request_id: str, outcome: str, **fields: object) -> None:
        """Log the end of a request. `outcome` is `ok` or an error code."""
        if outcome not in ("ok", "cancelled"):
            self.warn("request_failed", request_id, outcome=outcome, **fields)
        elif self.verbose:
            log.debug(
                "request_ended", **self._log_fields(request_id, {"outcome": outcome, **fields})
            )

    def warn(self, event: str, request_id: str, **fields: object) -> None:
        if (now := time.monotonic()) - self._minute_began >= _MINUTE_S:
            self._minute_began, self._written = now, 0
        if self._written >= self._per_minute and not self.verbose:
            self._skipped += 1
            return
        self._written += 1
        skipped, self._skipped = self._skipped or None, 0
        log.warning(event, **self._log_fields(request_id, fields | {"skipped_before": skipped}))
        if self._written == self._per_minute and not self.verbose:
            log.warning("request_log_paused", role=self._role, limit="failure_logs_per_minute")

    def _log_fields(self, request_id: str, fields: dict[str, object]) -> dict[str, object]:
        return {
            name: shorten(value, _FIELD_CHARS) if isinstance(value, str) else value
            for name, value in {"role": self._role, "request": request_id, **fields}.items()
            if value is not None
        }
