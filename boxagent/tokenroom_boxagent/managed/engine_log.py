"""Keeps the latest lines of a card's engine, without any text of a request."""

import re
from collections import deque

from tokenroom_protocol.text import printable, shorten

_KEPT_LINES = 300
_LINE_CHARS = 300
_START_LINES = 2000

_NUMBER = r"-?[\d.]+"
_HEAD = re.compile(
    r"\d+\.\d\d\.\d{3}\.\d{3} ([DIWE]) (?:(?:srv|slot|cmn|que|res) +[\w()]{1,12}: )?"
)
_TASK = rf"id +\d+ \| task +{_NUMBER} \| "
# An engine logs parts of requests, such as a bad grammar. So only lines of these forms are kept.
_SAFE_LINE = re.compile(
    "|".join(
        (
            rf"({_TASK})? *(prompt eval|eval|total) time ="
            r"([-\d. /(),]|ms|per|tokens?|second)+",
            rf"{_TASK}(processing task|stop processing|prompt processing|selected slot by "
            rf"(LRU|LCP similarity))([:,] [a-z_]+ = +{_NUMBER}( \(> {_NUMBER} thold\))?)*",
            rf"({_TASK})?draft acceptance( rate)? ="
            r"([-\d. /(),=]|accepted|generated|mean|len)+",
            r"(cancel task|cleaning up before exit\.\.\.|Context size has been exceeded\.)"
            rf"(,? [a-z_]+ = {_NUMBER})*",
            r"operator\(\): processing 'audio\.wav' \(\d+ samples, [\d.]+ sec\), \d+ threads, "
            r"\d+ processors, lang = [a-z]{2,4}, task = [a-z]+, timestamps = \d \.\.\.",
            r"client disconnected, aborted processing",
            r"(CUDA|ROCm) error: [a-z ]{1,80}",
            r"[\w/.-]+\.(c|cpp|cu|cuh|h|m):\d+: (GGML_ASSERT\(.*\) failed|fatal error|\w+ error)",
            r"(what\(\): +)?vk::[\w:]+: Error\w+",
        )
    )
)
_LEFT_OUT = "[left out, as it may hold a request's text]"


class EngineLog:
    def __init__(self) -> None:
        self.lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self.start_lines: deque[str] = deque(maxlen=_START_LINES)
        """All that the latest engine wrote before it took requests."""
        self._serves = False

    def engine_starts(self, model: str, build: str) -> None:
        self._serves = False
        self.start_lines.clear()
        self._keep(f"[tokenroom starts {model} on {build}]")

    def engine_serves(self) -> None:
        self._serves = True

    def engine_ends(self, reason: str) -> None:
        self._keep(f"[{reason}]")

    def add(self, line: str) -> None:
        if not self._serves:
            self.start_lines.append(line)
            self._keep(line)
            return
        head = _HEAD.match(line)
        if _SAFE_LINE.fullmatch(line[head.end() if head else 0 :].strip()):
            self._keep(line)
        elif head and head[1] in "WE":
            self._keep(head[0] + _LEFT_OUT)

    def _keep(self, line: str) -> None:
        if line.strip():
            self.lines.append(shorten(printable(line.rstrip()), _LINE_CHARS))
