"""Decides from a card's recent speed whether it is degraded."""

from tokenroom_protocol.limits import Limits


class SpeedMonitor:
    """Judges a card's speed after each `slow_after_s` of generating, across its requests."""

    def __init__(self, limits: Limits) -> None:
        self.degraded = False
        self.tokens_per_s = 0.0
        self._limits = limits
        self._seconds = 0.0
        self._tokens = 0

    def add(self, seconds: float, tokens: int) -> bool:
        """Add a period in which the card only generated. Return whether `degraded` has changed."""
        self._seconds += seconds
        self._tokens += tokens
        if self._seconds < self._limits.slow_after_s:
            return False
        self.tokens_per_s = self._tokens / self._seconds
        self._seconds, self._tokens = 0.0, 0
        was, self.degraded = self.degraded, self.tokens_per_s < self._limits.slow_tokens_per_s
        return was != self.degraded
