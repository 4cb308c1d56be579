"""Judges a relay's silence on one connection: when to ping, and when to look for another."""

from tokenroom_common.delays import Delays
from tokenroom_protocol.limits import Limits

# In units of `link_reply_s`:
_LEAST_PATIENCE = 1 / 4
_QUICK_PING_AFTER, _PING_AFTER = 1 / 12, 1 / 2
_QUICK_STEP, _STEP = 1 / 24, 1 / 6
_REDIAL_AFTER = 3  # TCP's backoff turns a stall of 4 s into one of 9
# In units of `link_silence_s`:
_IDLE_PING_AFTER = 2 / 3
_REDIAL_AT_THE_LATEST = 4 / 5

_TIME_EVERY_S = 30


class RelayWatch:
    """Does no I/O. Its owner calls `step` every `step_s`, and pings when it is told to.

    A `quick` watch pings sooner and looks more often. That is worth its traffic and wake-ups only
    if something can be done about a silent relay at once.
    """

    def __init__(self, limits: Limits, delays: Delays, now: float, *, quick: bool) -> None:
        reply_s = limits.link_reply_s
        self.step_s = min(reply_s * (_QUICK_STEP if quick else _STEP), limits.link_silence_s / 6)
        self._ping_after_s = reply_s * (_QUICK_PING_AFTER if quick else _PING_AFTER)
        self._limits, self._delays = limits, delays
        self._stepped_at = self._received_at = self._timed_at = now
        self._pinged_at: float | None = None
        self._silent_s = self._unanswered_s = 0.0
        self._patience_s = self._redial_after_s = reply_s

    @property
    def is_late(self) -> bool:
        """Whether a ping's answer takes so long that other peers' silence means nothing."""
        return self._unanswered_s >= self._patience_s / 2

    @property
    def is_suspect(self) -> bool:
        """Whether another relay should be tried."""
        return self._unanswered_s >= self._patience_s

    @property
    def is_overdue(self) -> bool:
        """Whether no stall explains the silence, so that even the same relay should be dialled."""
        return self._unanswered_s >= self._redial_after_s

    @property
    def is_dead(self) -> bool:
        return self._silent_s >= self._limits.link_silence_s

    def ping_is_due(self, now: float, received_at: float) -> bool:
        """Return whether a link that is in use should ping now. If so, the ping is noted."""
        self._take_received(now, received_at)
        is_quiet = now - self._received_at >= self._ping_after_s
        # A line that is never quiet needs its round trip measured too.
        is_due = self._pinged_at is None and (is_quiet or now - self._timed_at >= _TIME_EVERY_S)
        if is_due:
            self._pinged_at = self._timed_at = now
        return is_due

    def step(
        self, now: float, received_at: float, round_trip_s: float, *, is_uploading: bool
    ) -> bool:
        """Let time pass, and return whether even an idle link should ping now."""
        limits = self._limits
        self._take_received(now, received_at)
        # A longer step means that we stood still ourselves, perhaps with the answer still unread.
        since = max(self._stepped_at, now - self.step_s, self._received_at)
        self._stepped_at = now
        self._silent_s += now - since
        if self._pinged_at is not None:
            self._unanswered_s += now - max(since, self._pinged_at)
            self._follow_delays(now, round_trip_s)
        if is_uploading:  # the relay is reading, and our ping waits behind the upload
            self._silent_s = self._unanswered_s = 0.0
        is_idle = self._silent_s >= limits.link_silence_s * _IDLE_PING_AFTER
        is_due = is_idle and self._pinged_at is None
        if is_due:
            self._pinged_at = now
        return is_due

    def _take_received(self, now: float, received_at: float) -> None:
        if received_at > self._received_at:
            if self._unanswered_s:
                self._delays.add(self._unanswered_s, now)
            self._received_at, self._pinged_at = received_at, None
            self._silent_s = self._unanswered_s = 0.0

    def _follow_delays(self, now: float, round_trip_s: float) -> None:
        reply_s, delays = self._limits.link_reply_s, self._delays
        self._patience_s = delays.patience_s(now, reply_s * _LEAST_PATIENCE + round_trip_s, reply_s)
        self._redial_after_s = min(
            max(reply_s * _REDIAL_AFTER, 2 * delays.longest_s(now)),
            self._limits.link_silence_s * _REDIAL_AT_THE_LATEST,
        )
