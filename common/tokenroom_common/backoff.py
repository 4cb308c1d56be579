"""Exponential backoff with jitter, for reconnecting links and restarting engines."""

import random


class Backoff:
    def __init__(self, *, first_s: float, longest_s: float, healthy_s: float) -> None:
        self._first_s = first_s
        self._longest_s = longest_s
        self._healthy_s = healthy_s
        self._next_s = first_s

    def next_delay(self, lasted_s: float) -> float:
        """Return how long to wait after a try that worked for `lasted_s` seconds.

        The delay doubles each time, until a try has worked for `healthy_s`.
        """
        if lasted_s >= self._healthy_s:
            self._next_s = self._first_s
        delay = self._next_s * random.uniform(0.5, 1)
        self._next_s = min(self._next_s * 2, self._longest_s)
        return delay
