"""When to tell of faults, and in how many messages: `observe(boxes, now) -> alert`, without I/O."""

import math
from collections import deque
from dataclasses import dataclass

from tokenroom_gateway.monitoring.problems import UNREACHABLE, Problem, ProblemTracker
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import BoxLoad

_HOUR_S = 3600
_MOST_LINES = 20
_ORDER = ("cluster", "box", "model", "card")
_RETURNS_BEFORE_FLAPPING = 2
_CALM_GROWTH = 4


@dataclass(frozen=True)
class Alert:
    text: str
    is_recovery: bool
    """True if it holds only good news."""


class Alerts:
    """Tells the difference between what is wrong and what it has said, once that has lasted."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._faults = ProblemTracker(limits)
        self._told: set[Problem] = set()
        self._differs_since: dict[Problem, float] = {}
        self._sent: deque[tuple[float, set[Problem]]] = deque()
        """The last hour's messages, with the faults that each announced."""
        self._unreachable_at = -math.inf

    def observe(self, boxes: list[BoxLoad] | None, now: float) -> Alert | None:
        """`boxes` is None while the cluster does not answer."""
        faults = self._find(boxes, now)
        self._differs_since = {
            fault: self._differs_since.get(fault, now) for fault in faults.keys() ^ self._told
        }
        while self._sent and now - self._sent[0][0] >= _HOUR_S:
            self._sent.popleft()
        ripeness = {
            fault: (now - since) / self._patience_s(fault, now)
            for fault, since in self._differs_since.items()
        }
        if max(ripeness.values(), default=0) < 1 or len(self._sent) >= self._limits.alerts_per_hour:
            return None
        # What is nearly due goes along: it most likely has the same cause.
        news = {fault for fault in ripeness if ripeness[fault] >= 0.5}
        begun, ended = news - self._told, news & self._told
        self._told ^= news
        for fault in news:
            del self._differs_since[fault]
        self._sent.append((now, begun))
        lines = [faults[fault] for fault in sorted(begun, key=_rank)]
        lines += [self._faults.ending(fault) for fault in sorted(ended, key=_rank)]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"And {len(lines) - _MOST_LINES} more."]
        return Alert("\n".join(lines), is_recovery=not begun)

    def _find(self, boxes: list[BoxLoad] | None, now: float) -> dict[Problem, str]:
        if boxes is not None:
            return self._faults.find(boxes, self._told, now)
        self._faults.lose_sight()
        self._unreachable_at = now
        # Nothing is known of the boxes, so what was said of them stands.
        text = "The cluster is unreachable: the relay or the bridge does not answer."
        return dict.fromkeys(self._told, "") | {UNREACHABLE: text}

    def _patience_s(self, fault: Problem, now: float) -> float:
        limits = self._limits
        if fault in self._told:
            repeats = sum(fault in begun for _, begun in self._sent) - _RETURNS_BEFORE_FLAPPING
            calm_s = limits.alert_after_s * _CALM_GROWTH ** min(max(repeats, 0), 10)
            return float(min(calm_s, max(limits.alert_calm_s, limits.alert_after_s)))
        # While a relay or bridge restarts, and for a while after, everyone is redialling.
        if now - self._unreachable_at < limits.alert_after_s + limits.box_grace_s:
            return limits.alert_after_s + limits.box_grace_s
        return limits.alert_after_s


def _rank(fault: Problem) -> tuple[int, Problem]:
    return _ORDER.index(fault.kind), fault
