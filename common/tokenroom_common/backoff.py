"""The one policy for trying again: links reconnect by it and engines restart by it."""

import random


class Backoff:
    def __init__(self, *, first_s: float, longest_s: float, healthy_s: float) -> None:
        self._first_s = first_s
        self._longest_s = longest_s
        self._healthy_s = healthy_s
        self._next_s = first_s

    def after(self, lasted_s: float) -> float:
        """The pause after a try that worked for `lasted_s`. Only a healthy spell resets it."""
        if lasted_s >= self._healthy_s:
            self._next_s = self._first_s
        pause = self._next_s * random.uniform(0.5, 1)
        self._next_s = min(self._next_s * 2, self._longest_s)
        return pause
