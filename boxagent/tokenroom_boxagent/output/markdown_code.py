"""Tracks whether an answer is inside Markdown code, where a marker is only being shown."""

import re

_PIECES = re.compile(r"`+|[^`]+")
_FENCE = 3


class CodeTracker:
    def __init__(self, prefix: str) -> None:
        self._opened_by = self._run = 0  # backticks: that opened the code, and in a row just now
        self.feed(prefix)

    @property
    def is_stable(self) -> bool:
        """Whether text without a backtick would change nothing."""
        return not self._run and not 0 < self._opened_by < _FENCE

    def feed(self, text: str) -> None:
        for piece in _PIECES.findall(text):
            if piece[0] == "`":
                self._run += len(piece)
                continue
            self._end_run()
            if self._opened_by < _FENCE and "\n" in piece:
                self._opened_by = 0  # a stray backtick must not hide the rest of the answer

    def is_in_code(self) -> bool:
        """Return whether a marker that follows the text so far is inside code."""
        self._end_run()
        return self._opened_by > 0

    def _end_run(self) -> None:
        run, self._run = self._run, 0
        if not self._opened_by:
            self._opened_by = run
        elif run == self._opened_by or run > self._opened_by >= _FENCE:
            self._opened_by = 0
