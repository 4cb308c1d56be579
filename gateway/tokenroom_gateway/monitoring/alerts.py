"""Decides when to announce problems and recoveries, and groups them into alerts. No I/O."""

import math
from collections import deque
from dataclasses import dataclass

from tokenroom_gateway.monitoring.problems import UNREACHABLE, Problem, ProblemTracker
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import BoxLoad

_HOUR_S = 3600
_MAX_LINES = 20
_ORDER = ("cluster", "box", "wake", "model", "card")
_RETURNS_BEFORE_FLAPPING = 2
_FLAPPING_BACKOFF = 4


@dataclass(frozen=True)
class Alert:
    text: str
    is_recovery: bool
    """True if it holds only recoveries."""


class Alerts:
    """Announces that a problem has begun or ended, once that change has lasted long enough."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tracker = ProblemTracker(limits)
        self._announced: set[Problem] = set()
        self._changed_at: dict[Problem, float] = {}
        self._sent: deque[tuple[float, set[Problem]]] = deque()
        """The last hour's messages, with the problems that each announced."""
        self._unreachable_at = -math.inf

    def observe(self, boxes: list[BoxLoad] | None, now: float) -> Alert | None:
        """Return the alert that is due, if any. `boxes` is None while the cluster is silent."""
        problems = self._find(boxes, now)
        self._changed_at = {
            problem: self._changed_at.get(problem, now)
            for problem in problems.keys() ^ self._announced
        }
        while self._sent and now - self._sent[0][0] >= _HOUR_S:
            self._sent.popleft()
        progress = {
            problem: (now - since) / self._delay_s(problem, now)
            for problem, since in self._changed_at.items()
        }
        if max(progress.values(), default=0) < 1 or len(self._sent) >= self._limits.alerts_per_hour:
            return None
        # Changes that are nearly due join the message: they most likely have the same cause.
        changes = {problem for problem in progress if progress[problem] >= 0.5}
        begun, ended = changes - self._announced, changes & self._announced
        self._announced ^= changes
        for problem in changes:
            del self._changed_at[problem]
        self._sent.append((now, begun))
        lines = [problems[problem] for problem in sorted(begun, key=_rank)]
        lines += [self._tracker.recovery_text(problem) for problem in sorted(ended, key=_rank)]
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES:] = [f"And {len(lines) - _MAX_LINES} more."]
        return Alert("\n".join(lines), is_recovery=not begun)

    def _find(self, boxes: list[BoxLoad] | None, now: float) -> dict[Problem, str]:
        if boxes is not None:
            return self._tracker.find(boxes, self._announced, now)
        self._tracker.mark_all_offline()
        self._unreachable_at = now
        # We know nothing of the boxes, so their announced problems still stand.
        text = "The cluster is unreachable: the relay or the bridge does not answer."
        return dict.fromkeys(self._announced, "") | {UNREACHABLE: text}

    def _delay_s(self, problem: Problem, now: float) -> float:
        """Return how long a change must last. It is longer for the end of a recurring problem."""
        limits = self._limits
        if problem in self._announced:
            repeats = sum(problem in begun for _, begun in self._sent) - _RETURNS_BEFORE_FLAPPING
            calm_s = limits.alert_after_s * _FLAPPING_BACKOFF ** min(max(repeats, 0), 10)
            return float(min(calm_s, max(limits.alert_calm_s, limits.alert_after_s)))
        # While a relay or bridge restarts, and for a while after, everyone is reconnecting.
        if now - self._unreachable_at < limits.alert_after_s + limits.box_grace_s:
            return limits.alert_after_s + limits.box_grace_s
        return limits.alert_after_s


def _rank(problem: Problem) -> tuple[int, Problem]:
    return _ORDER.index(problem.kind), problem
