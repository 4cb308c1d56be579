"""Notices a card that has become very slow. It only reports; it never stops a request."""

from tokenroom_protocol.limits import Limits


class SpeedMonitor:
    """Judges a card after each `slow_after_s` of generating, across its requests."""

    def __init__(self, limits: Limits) -> None:
        self.degraded = False
        self.tokens_per_s = 0.0
        self._limits = limits
        self._seconds = 0.0
        self._tokens = 0

    def add(self, seconds: float, tokens: int) -> bool:
        """Takes a spell of pure generating. True if the verdict has just changed."""
        self._seconds += seconds
        self._tokens += tokens
        if self._seconds < self._limits.slow_after_s:
            return False
        self.tokens_per_s = self._tokens / self._seconds
        self._seconds, self._tokens = 0.0, 0
        was, self.degraded = self.degraded, self.tokens_per_s < self._limits.slow_tokens_per_s
        return was != self.degraded
