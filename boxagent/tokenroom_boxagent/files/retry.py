"""Decides when a failed request to Hugging Face is tried again, and when to give up."""

import contextlib
import re
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime

from tokenroom_common.backoff import Backoff
from tokenroom_protocol.errors import SetupError

GIVE_UP_AFTER_S = 600.0
"""How long we go on trying without a new byte. The hub's rate limits last five minutes."""
FIRST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 30
_REPORT_EVERY_S = 0.2


class TemporaryError(SetupError):
    """A request failed in a way that may pass. `status` is None if no answer came."""

    def __init__(self, message: str, status: int | None = None, wait_s: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.wait_s = wait_s


class Retries:
    """Spaces out the tries in one series of failures."""

    def __init__(self) -> None:
        self._backoff = Backoff(first_s=FIRST_PAUSE_S, longest_s=_LONGEST_PAUSE_S, healthy_s=1)
        self._give_up_at: float | None = None

    def wait(self, error: TemporaryError, report: Callable[[], None]) -> None:
        """Sleep until the next try, or raise the error if that would be too late.

        It calls `report` often, because a thread can be cancelled only at a progress report.
        """
        now = time.monotonic()
        self._give_up_at = self._give_up_at or now + GIVE_UP_AFTER_S
        try_at = now + max(error.wait_s, self._backoff.next_delay(0))
        if try_at > self._give_up_at:
            raise error
        report()
        while (left_s := try_at - time.monotonic()) > 0:
            time.sleep(min(left_s, _REPORT_EVERY_S))
            report()


def asked_wait_s(headers: Mapping[str, str]) -> float:
    """Return the wait that a server asks for in `Retry-After` or `RateLimit`, or else 0."""
    asked = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
        return float(asked)
    with contextlib.suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(asked).timestamp() - time.time(), 0)
    used_up = re.search(r"\br=0;\s*t=([0-9]+)", headers.get("RateLimit", ""))
    return float(used_up[1]) if used_up else 0
